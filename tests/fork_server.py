"""Imports what a server imports, and then forks a process for each request of `tests/forking.py`.

Linux hands an orphan only to an ancestor. So every forked process first forks a fork server of its
own, while it is still clean, and asks that one for its workers.
"""

import ctypes
import fcntl
import gc
import importlib
import json
import os
import resource
import runpy
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests import forking

_NAME = Path("/proc/self/comm")
_FIRST_PRIVATE_FD = 200  # our own descriptor must not take a number that a command expects to get


def main():
    _NAME.write_text(forking.FORK_SERVER_NAME)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    # When a thread of gloo's wakes, it preempts the holder of a lock and then spins on that lock.
    # Under this policy a waking thread waits, which halves two ranks' time on busy cores.
    with suppress(OSError):  # a sandbox's kernel may lack it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    _preload()
    connection = socket.socket(fileno=os.dup(0))
    while True:
        request, fds = _await_request(connection)
        if request.new_session:
            os.setsid()
        ours, connection = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            connection.close()
            break
        _close([ours.detach(), *fds])

    resource.setrlimit(resource.RLIMIT_NOFILE, request.max_open_files)
    answer, *inherited, own = _move_above(max(request.fds), [*fds, ours.detach()])
    for target, fd in zip(request.fds, inherited, strict=True):
        os.dup2(fd, target)
    _close(inherited)
    _take_identity(request)
    forking.install(connection=socket.socket(fileno=own))
    os.write(answer, str(os.getpid()).encode())
    os.close(answer)
    _set_command_line(request.argv)  # last, since a test may stop the process once it can find it
    _run_module(request.argv)


def _preload():
    gc.disable()
    from transformers import AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast  # noqa: F401

    import aioinfer.cli.main
    import aioinfer.cli.serve
    import aioinfer.runner.startup  # noqa: F401

    gc.freeze()
    gc.enable()


def _await_request(connection):
    """Returns only in a new process, once the requester has adopted it."""
    while True:
        message, fds, _, _ = socket.recv_fds(connection, 1 << 20, 250)
        if not message:
            os._exit(0)
        if not (intermediate := os.fork()):
            break
        _close(fds)
        os.waitpid(intermediate, 0)
    intermediate = os.getpid()
    if os.fork():
        os._exit(0)
    connection.close()
    while os.getppid() == intermediate:
        time.sleep(0.001)
    return forking.Request(**json.loads(message)), fds


def _close(fds):
    for fd in fds:
        os.close(fd)


def _move_above(highest, fds):
    lowest = max(highest + 1, _FIRST_PRIVATE_FD)
    moved = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, lowest) for fd in fds]
    _close(fds)
    return moved


def _take_identity(request):
    os.chdir(request.cwd)
    os.environ.clear()
    os.environ.update(request.environment)
    tempfile.tempdir = None
    os.sched_setaffinity(0, request.cpus)
    _NAME.write_text(Path(sys.executable).name)
    # Ranks that shared their random numbers would hide a missing broadcast.
    sys.modules["torch"].default_generator.seed()
    importlib.import_module("numpy.random").seed()
    for number in request.ignored_signals:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, request.blocked_signals)


def _set_command_line(argv):
    """Overwrites the memory behind /proc/self/cmdline, which a long argument has made roomy."""
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    start, end = int(fields[45]), int(fields[46])  # arg_start and arg_end in proc_pid_stat(5)
    line = b"\0".join(map(os.fsencode, argv))[: forking.MAX_COMMAND_BYTES]
    ctypes.memmove(start, line.ljust(end - start, b"\0"), end - start)


def _run_module(argv):
    """Does what Python does for `[-P] -m MODULE ...`."""
    position = argv.index("-m") + 1
    sys.orig_argv = argv
    sys.argv = argv[position:]
    paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = [Path(path).absolute() for path in paths]
    sys.path[:1] = map(str, folders)
    if any((folder / "sitecustomize.py").exists() for folder in folders):
        # A fault may replace a function before our other modules import that function by name.
        for name in list(sys.modules):
            if name.partition(".")[0] in ("aioinfer", "sitecustomize"):
                del sys.modules[name]
        importlib.import_module("sitecustomize")
    if "-P" not in argv[:position]:
        sys.path.insert(0, str(Path.cwd()))
    runpy.run_module(argv[position], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
