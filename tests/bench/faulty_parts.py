"""Parts that go wrong in each way that a part on a GPU can."""

import os
import signal
import subprocess
import sys
import time

from bench.report import Row


def raises(options):
    yield Row("before", {"value": 1})
    raise RuntimeError("an illegal memory access")


def dies(options):
    yield Row("before", {"value": 2})
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(options):
    sleeper = [sys.executable, "-c", "import time; time.sleep(60)"]
    child = subprocess.Popen(sleeper, start_new_session=True)
    yield Row("before", {"pid": child.pid})
    time.sleep(60)


def slow(options):
    """The second row comes only in a command that need not make the first."""
    if "first" not in options.done:
        yield Row("first", {"pid": os.getpid()})
        time.sleep(60)
    yield Row("second", {"pid": os.getpid()})


def works(options):
    yield Row("ranks", {"tp": options.tensor_parallel_size, "pp": options.pipeline_parallel_size})
