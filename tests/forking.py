"""Makes `subprocess` fork our own commands from a process that has imported torch already.

Importing torch and transformers is most of a tiny server's start, and of each worker's. After
`install()`, a command such as `python -m aioinfer` is forked by `tests/fork_server.py` instead. The
result is a true child of the caller, with the descriptors, environment, signals and command line
that exec would have given it, and it forks its own workers in the same way.

A command starts afresh, and so do its workers, if it has `FRESH` in its environment, a launcher or
a `preexec_fn`, if it may see a GPU, or if it changes a variable that libraries read at import.
`python -m tests.forking MODULE ...` runs a program with a fork server of its own, which takes such
variables from that program's environment.
"""

import ctypes
import json
import os
import re
import resource
import runpy
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

FRESH = {"TESTS_START_AFRESH": "1"}
FORK_SERVER_NAME = "fork-server"
MAX_COMMAND_BYTES = 4096

_OUR_COMMAND = re.compile(r"(-P )?-m (aioinfer|bench|tests)\b")
_READ_AT_IMPORT = re.compile(
    r"PYTHON(?!PATH)|G?OMP_|MKL_|MALLOC_|LD_|LC_|LANG|HOME|XDG_|HF_|TRANSFORMERS_|TRITON_INTERPRET"
)
_PR_SET_CHILD_SUBREAPER = 36


@dataclass
class Request:
    """What a new process gets from its parent. A pipe for its pid comes before its descriptors."""

    argv: list[str]
    environment: dict[str, str]
    cwd: str
    fds: list[int]
    new_session: bool
    blocked_signals: list[int]
    ignored_signals: list[int]
    cpus: list[int]
    max_open_files: tuple[int, int]


def install(has_gpu=False, connection=None):
    """Without a `connection` to a fork server, the first command that needs one starts it."""
    subprocess._USE_POSIX_SPAWN = False
    subprocess._fork_exec = _Spawner(has_gpu, connection).fork_exec
    _hide_fork_servers()


class _Spawner:
    def __init__(self, has_gpu, connection):
        self._has_gpu = has_gpu
        self._connection = connection
        self._environment = dict(os.environ)
        self._fork_exec = subprocess._fork_exec
        self._lock = threading.Lock()

    def fork_exec(self, *arguments):
        """Stands in for `_posixsubprocess.fork_exec`, and returns the child's pid."""
        argv, _, close_fds, kept_fds, cwd, variables = arguments[:6]
        stdin, _, _, stdout, _, stderr, _, error_pipe, _, new_session = arguments[6:16]
        process_group, gid, groups, uid, umask, preexec_fn = arguments[16:22]
        argv = [os.fsdecode(word) for word in argv]
        environment = dict(os.environ)
        if variables is not None:
            environment = dict(os.fsdecode(each).split("=", 1) for each in variables)
        is_plain = (process_group, umask) == (-1, -1) and {gid, uid, preexec_fn} == {None}
        if not (is_plain and close_fds and not groups and self._can_fork(argv, environment)):
            return self._fork_exec(*arguments)

        sources = {fd: fd for fd in (0, 1, 2, *kept_fds) if fd != error_pipe}
        sources |= {target: fd for target, fd in enumerate([stdin, stdout, stderr]) if fd != -1}
        request = Request(
            argv=argv,
            environment=environment,
            cwd=str(Path(cwd or ".").absolute()),
            fds=list(sources),
            new_session=new_session,
            blocked_signals=list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
            ignored_signals=[n for n in signal.Signals if signal.getsignal(n) == signal.SIG_IGN],
            cpus=list(os.sched_getaffinity(0)),
            max_open_files=resource.getrlimit(resource.RLIMIT_NOFILE),
        )
        return self._fork(request, sources.values())

    def _can_fork(self, argv, environment):
        changed = {name for name, _ in environment.items() ^ self._environment.items()}
        return (
            argv[0] == sys.executable
            and _OUR_COMMAND.match(" ".join(argv[1:]))
            and not FRESH.items() <= environment.items()
            and not any(map(_READ_AT_IMPORT.match, changed))
            and (not self._has_gpu or environment.get("CUDA_VISIBLE_DEVICES") == "")
        )

    def _fork(self, request, fds):
        reading, writing = os.pipe()
        with self._lock, _adopting_orphans(), os.fdopen(reading, "rb", 0) as answer:
            self._connection = self._connection or self._start_fork_server()
            message = json.dumps(asdict(request)).encode()
            socket.send_fds(self._connection, [message], [writing, *fds])
            os.close(writing)
            pid = answer.read(20)
        assert pid, f"the fork server could not start {request.argv}"
        return int(pid)

    def _start_fork_server(self):
        """The fork server ends when this process does."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            subprocess.Popen(
                [sys.executable, "-m", "tests.fork_server", " " * MAX_COMMAND_BYTES],
                stdin=theirs,
                cwd=Path(__file__).parent.parent,
                env=self._environment | FRESH | {"CUDA_VISIBLE_DEVICES": ""},
            )
        return ours


@contextmanager
def _adopting_orphans():
    """The fork server makes an orphan among our descendants, which thereby becomes our child."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0)


def _hide_fork_servers():
    """Code that counts or kills a process's children must find only those that it started."""
    children = psutil.Process.children

    def is_fork_server(process):
        with suppress(psutil.NoSuchProcess):
            return process.name() == FORK_SERVER_NAME
        return False

    def started_children(self, recursive=False):
        return [child for child in children(self, recursive) if not is_fork_server(child)]

    psutil.Process.children = started_children


if __name__ == "__main__":
    install()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
