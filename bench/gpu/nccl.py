"""Real NCCL: its probe, timed collectives, and several ranks' tokens against one rank's."""

import os
from collections.abc import Iterator

from bench.gpu.parts import Options
from bench.gpu.suite import NCCL_TESTS, run_tests
from bench.report import Row


def run(options: Options) -> Iterator[Row]:
    env = os.environ | {"AIOINFER_TEST_OVER_GLOO": "1" if options.toy else ""}
    if options.toy:
        yield Row("NCCL", note="NCCL not run: at toy size the ranks use gloo")
    yield from run_tests(NCCL_TESTS, done=options.done, env=env, tell_skips=True)
