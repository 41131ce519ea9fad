"""Settings of the interpreter and the process, which only a program of our own may change."""

import gc
import os
import resource
import sys
from contextlib import suppress


def before_start() -> None:
    gc.disable()  # imports make no garbage, and collections would add a tenth to their time
    sys.setswitchinterval(1e-4)  # the device's thread retakes the GIL after every torch call
    # By default OpenMP spins for milliseconds, which is ruinous once another program wants a core.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # Each stream is a descriptor, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def once_ready() -> None:
    gc.freeze()  # torch's million objects would make each full collection a visible pause
    gc.enable()
