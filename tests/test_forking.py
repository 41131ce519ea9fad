"""A forked command must find the world that a fresh one finds."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.forking import FRESH
from tests.servers import is_gone, wait_for

REPORT = """
import json, os, signal, sys, psutil

if "tests.report" in sys.orig_argv:
    me = psutil.Process()
    os.write(int(sys.argv[1]), b"through the pipe")
    seen = {
        "parent": os.getppid(),
        "children": len(me.children()),
        "leads a session": os.getsid(0) == os.getpid(),
        "command": [word for word in me.cmdline() if word],
        "argv": sys.orig_argv,
        "cwd": os.getcwd(),
        "variable": os.environ["VARIABLE"],
        "input": sys.stdin.read(),
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "ignores": signal.getsignal(signal.SIGUSR2) == signal.SIG_IGN,
        "descriptors": [fd for fd in range(200) if os.path.exists(f"/proc/self/fd/{fd}")],
    }
    print(json.dumps(["torch" in sys.modules, seen]), flush=True)
    os._exit(3)
"""


def test_a_forked_command_sees_what_a_fresh_one_sees(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(REPORT)
    reading, writing = os.pipe()

    def report(**variables):
        env = {"PYTHONPATH": str(tmp_path), "VARIABLE": "a=b", "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(
            [sys.executable, "-m", "tests.report", str(writing), "two words"],
            input=b"typed",
            capture_output=True,
            cwd=tmp_path,
            env=os.environ | env | variables,
            pass_fds=[writing],
            start_new_session=True,
        )
        assert done.returncode == 3, done.stderr
        assert os.read(reading, 100) == b"through the pipe"
        return json.loads(done.stdout)

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    handler = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    try:
        is_preloaded, seen = report()
        assert is_preloaded
        assert report(**FRESH) == report(OMP_NUM_THREADS="2") == [False, seen]
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        signal.signal(signal.SIGUSR2, handler)
        os.close(writing)
    with os.fdopen(reading) as pipe:
        assert pipe.read() == ""  # no fork server has kept the other end


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_fork_server_ends_with_its_command(tmp_path, number):
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(600)")
    env = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen([sys.executable, "-m", "aioinfer"], env=env) as command:
        children = [x for x in psutil.process_iter(["ppid"]) if x.info["ppid"] == command.pid]
        command.send_signal(number)
        assert command.wait() == -number
    [fork_server] = children
    wait_for(lambda: is_gone(fork_server))
