"""Faults put into real server processes from outside, by a `sitecustomize` on their path."""

import os
from contextlib import contextmanager
from textwrap import dedent

_PRELUDE = """
import os, sys, time
argv = sys.orig_argv
RANK = int(argv[argv.index("aioinfer.cli.worker") + 1]) if "aioinfer.cli.worker" in argv else 0

def before(owner, name):
    def patch(hook):
        original = getattr(owner, name)
        def patched(*args, **options):
            hook(*args)
            return original(*args, **options)
        setattr(owner, name, patched)
    return patch

def say(line):
    os.write(1, f"{line}\\n".encode())  # print writes in pieces, between which the log can fall

def hang():
    time.sleep(1000)

def pose_as_nccl():
    import torch.distributed as dist
    from aioinfer.machine.device import Device
    Device.backend = "nccl"
    def over_gloo(store, rank, size, options):
        return dist.ProcessGroupGloo(store, rank, size, options._timeout)
    over_gloo.Options = type("Options", (), {})
    dist.ProcessGroupNCCL = over_gloo

def nccl_warns(text, place="misc/shmutils.cc:72"):
    with open(os.environ["NCCL_DEBUG_FILE"], "w") as log:
        print(f"\\nhost:1:2 [0] {place} NCCL WARN {text}", file=log)
"""


def inject(folder, code):
    """Return the environment in which every rank first runs `code`."""
    (folder / "sitecustomize.py").write_text(_PRELUDE + dedent(code))
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", ".")])}


class _Gate:
    """`code` makes the ranks call `wait` at some point, which returns once the gate is open."""

    def __init__(self, folder, code):
        self._file = folder / "gate"
        wait = f"def wait(*_):\n    while os.path.exists({str(self._file)!r}): time.sleep(0.01)\n"
        self.env = inject(folder, wait + dedent(code))

    @contextmanager
    def closed(self):
        self._file.touch()
        try:
            yield
        finally:
            self._file.unlink()


class StartGate(_Gate):
    """Holds new workers back at their start, so that a test can look at a server that recovers."""

    def __init__(self, folder):
        super().__init__(folder, "if RANK: wait()")


class StepGate(_Gate):
    """Holds steps back, so that no request ends while a test looks."""

    def __init__(self, folder):
        code = """
            from aioinfer.runner.model_runner import ModelRunner
            before(ModelRunner, "forward")(wait)
        """
        super().__init__(folder, code)
