"""The tests that a GPU adds something to: those marked `offline` only stand in for one."""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import msgspec

from aioinfer.machine.cpus import usable_cores
from bench import ROOT
from bench.gpu.parts import Options
from bench.report import Row

NCCL_TESTS = "tests/gpu/test_nccl.py"
SKIPPED = "skipped: "
"""Starts the `detail` of a skipped test's row."""

_MEMORY_TESTS = "tests/gpu/test_memory.py"  # they count the whole card's memory, so they run alone
_MAX_WORKERS = 12  # each takes a CUDA context, and most of their time goes into compiling
_TEST_SECONDS = 150
_NONE_SELECTED = 5


def run(options: Options) -> Iterator[Row]:
    workers = 2 if options.toy else min(usable_cores(), _MAX_WORKERS)
    selection = ["tests/gpu", "tests/kernels", "-m", "not offline"]
    if options.toy:
        selection = ["tests/kernels/test_pointwise.py", "-k", "depends_on_eps and triton"]
    selection += [f"--ignore={NCCL_TESTS}", f"--ignore={_MEMORY_TESTS}"]
    return run_tests(*selection, workers=workers, done=options.done)


def run_memory_tests(options: Options) -> Iterator[Row]:
    return run_tests(_MEMORY_TESTS, done=options.done, tell_skips=options.toy)


def run_tests(
    *selection: str,
    workers: int = 0,
    done: Collection[str] = (),
    env: Mapping[str, str] | None = None,
    tell_skips: bool = False,
) -> Iterator[Row]:
    """A row for each test as it ends, with what it gave `record_property`, and then the counts.

    Tests that are `done` are left out. Skips fail only if all do, untold.
    """
    counts = Counter(passed=0, failed=0, skipped=0)
    skips: dict[str, None] = {}
    reading, writing = os.pipe()
    with tempfile.TemporaryDirectory() as folder, os.fdopen(reading, "rb") as rows:
        Path(folder, "done").write_bytes(msgspec.json.encode(list(done)))
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        command += ["-p", "bench.gpu.recorder", f"--rows-fd={writing}", f"--done={folder}/done"]
        command += ["--continue-on-collection-errors", f"--numprocesses={workers}", *selection]
        if workers:  # a kernel that hangs takes its worker along, and another is started
            command += [f"--timeout={_TEST_SECONDS}", "--timeout-method=thread"]
            command += ["--max-worker-restart=100"]
        pytest = subprocess.Popen(command, cwd=ROOT, stdout=sys.stderr, env=env, pass_fds=[writing])
        os.close(writing)
        for line in rows:
            row = msgspec.json.decode(line, type=Row)
            if is_skip := (row.detail or "").startswith(SKIPPED):
                skips[str(row.detail).removeprefix(SKIPPED)] = None
            counts["failed" if row.problem else "skipped" if is_skip else "passed"] += 1
            yield row
        status = pytest.wait()
    if tell_skips:
        yield from (Row("skipped", note=reason) for reason in skips)
    problem = None
    if status and not (done and status == _NONE_SELECTED):
        problem = f"it ended with status {status}; its output is above"
    elif not (counts["passed"] or done or tell_skips):
        problem = "every test was skipped"
    earlier = {"done_earlier": sum("::" in name for name in done)} if done else {}
    yield Row("pytest", {**counts, **earlier}, problem)
