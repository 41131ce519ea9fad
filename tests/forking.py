"""Starts a server by forking a process that has imported torch and transformers already.

Those imports are most of a tiny server's start. The fork is a real process that runs the real
`main`, and it starts its other ranks as ever.
"""

import functools
import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, log, env, cwd, emulate=None):
        ours, theirs = socket.socketpair()
        with theirs:
            request = json.dumps([arguments, env, emulate]).encode()
            socket.send_fds(_parent(cwd), [request], [theirs.fileno(), log.fileno()])
        self._news = ours
        self.pid = self._receive()
        self.returncode = None

    def poll(self, within=0):
        if self.returncode is None and select.select([self._news], [], [], within)[0]:
            self.returncode = self._receive()
            self._news.close()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired("aioinfer", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _receive(self):
        number = self._news.recv(4, socket.MSG_WAITALL)
        assert number, "the process that forks servers has ended"
        return int.from_bytes(number, signed=True)


@functools.cache
def _parent(cwd):
    """It ends when this process does."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        subprocess.Popen([sys.executable, "-m", __name__], stdin=theirs, cwd=cwd, env=env)
    return ours


def _fork_on_request(requests):
    import aioinfer.runner.startup  # noqa: F401, I001
    from transformers import AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast  # noqa: F401
    from aioinfer.cli import main, serve  # noqa: F401

    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no reporter stays as a zombie
    while (request := socket.recv_fds(requests, 1 << 20, 2))[0]:
        (arguments, env, emulate), (news, log) = json.loads(request[0]), request[1]
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if server := os.fork():
                _report(server, news)
            os.close(news)
            _become_server(arguments, env, log)
            if emulate:
                from tests.kernels.emulator import serving

                serving.serve(emulate)
            else:
                main.main()
        os.close(news)
        os.close(log)


def _report(server, news):
    with suppress(OSError):
        os.write(news, server.to_bytes(4, signed=True))
        code = os.waitstatus_to_exitcode(os.waitpid(server, 0)[1])
        os.write(news, code.to_bytes(4, signed=True))
    os._exit(0)


def _become_server(arguments, env, log):
    os.setsid()
    nothing = os.open(os.devnull, os.O_RDONLY)
    for target, source in enumerate([nothing, log, log]):
        os.dup2(source, target)
    os.close(nothing)
    os.close(log)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["aioinfer", *arguments]


if __name__ == "__main__":
    _fork_on_request(socket.socket(fileno=0))
