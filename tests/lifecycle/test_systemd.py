"""Under systemd's own tools, and with the test in systemd's place where no tool can stand in."""

import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from aioinfer.config.server import Config
from tests import reference
from tests.servers import ROOT, Server, free_port, wait_for

DEPLOY = ROOT / "deploy"
PROMPT = [1, 2, 3]


def tool(name):
    if shutil.which(name) is None:
        pytest.skip(f"{name} is not installed")
    return name


def settings(unit):
    return re.findall(r"^(\w+)=(.*)$", (DEPLOY / unit).read_text(), re.MULTILINE)


def complete(connection, tokens, stream=False):
    body = {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "stream": stream}
    body |= {"ignore_eos": True, "return_token_ids": True}
    connection.request("POST", "/v1/completions", json.dumps(body))
    response = connection.getresponse()
    text = response.read()
    assert response.status == 200, text
    if not stream:
        return json.loads(text)["choices"][0]["token_ids"]
    *events, last = re.findall(rb"data: (.*)\n\n", text)
    assert last == b"[DONE]"
    return [token for event in events for token in json.loads(event)["choices"][0]["token_ids"]]


def test_the_units_are_valid(tmp_path):
    for unit in [*DEPLOY.glob("*.service"), *DEPLOY.glob("*.socket")]:
        text = unit.read_text().replace("/opt/aioinfer/.venv/bin/python", sys.executable)
        (tmp_path / unit.name).write_text(text)
    names = [f"aioinfer{at}.{kind}" for at in ("", "@3") for kind in ("service", "socket")]
    command = [tool("systemd-analyze"), "verify", *(tmp_path / name for name in names)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "aioinfer" not in done.stdout + done.stderr  # a bad directive is only a warning


def test_the_units_agree_with_the_server_and_with_each_other():
    plain, template = settings("aioinfer.service"), settings("aioinfer@.service")
    assert {name for name, _ in set(plain) - set(template)} == {"Description", "ExecStart"}
    assert float(dict(plain)["WatchdogSec"]) > Config().step_timeout + 5
    assert float(dict(plain)["TimeoutStopSec"]) > Config().shutdown_timeout
    assert int(dict(plain)["RestartPreventExitStatus"]) == os.EX_CONFIG
    port = dict(settings("aioinfer@.socket"))["ListenStream"].partition(":")[2]
    assert f"--port {port} " in dict(template)["ExecStart"]


def test_the_user_can_be_made(tmp_path):
    (tmp_path / "etc").mkdir()
    command = [tool("systemd-sysusers"), f"--root={tmp_path}", "--dry-run", "-"]
    text = (DEPLOY / "aioinfer.sysusers").read_text()
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=True)
    assert f"Creating user '{dict(settings('aioinfer.service'))['User']}'" in done.stderr


class Notifications:
    """What a service manager's socket hears, with who said it."""

    def __init__(self):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.socket.bind("")  # an abstract address of the kernel's choosing
        self.address = "@" + self.socket.getsockname()[1:].decode()
        self.heard, self.senders = [], set()
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def _listen(self):
        while (message := self.socket.recvmsg(4096, 64))[0]:
            self.senders.add(int.from_bytes(message[1][0][2][:4], sys.byteorder))
            self.heard += [tuple(line.split("=", 1)) for line in message[0].decode().split("\n")]

    def values(self, name):
        return [value for key, value in self.heard if key == name]

    def during(self, seconds):
        start = len(self.heard)
        time.sleep(seconds)
        return {name for name, _ in self.heard[start:]}

    def close(self):
        self.socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self.socket.close()


def test_notifications_tell_the_truth_and_every_log_line_is_json(tiny):
    flags = ["-tp", 2, "--step-timeout", 12, "--startup-timeout", 60, "--log-format", "json"]
    with closing(Notifications()) as systemd:
        env = {"NOTIFY_SOCKET": systemd.address, "WATCHDOG_USEC": "400000"}
        with Server(tiny.folder, *flags, "--log-level", "debug", env=env, fresh=True) as server:
            worker = server.worker(1)
            worker.suspend()
            wait_for(lambda: any("opening the device" in s for s in systemd.values("STATUS")))
            wait_for(lambda: not systemd.during(2), 20, "a start without progress to fall silent")
            extensions = len(systemd.values("EXTEND_TIMEOUT_USEC"))
            assert extensions and not systemd.values("WATCHDOG") + systemd.values("READY")
            worker.resume()

            wait_for(lambda: systemd.values("READY"))
            assert server.call("/health")[0] == 200
            assert len(systemd.values("EXTEND_TIMEOUT_USEC")) > extensions
            assert min(map(int, systemd.values("EXTEND_TIMEOUT_USEC"))) > 60e6
            wait_for(lambda: systemd.during(0.5) == {"WATCHDOG"})

            worker.suspend()
            wait_for(lambda: "rank 1" in systemd.values("STATUS")[-1])
            assert "WATCHDOG" not in systemd.during(0.7)
            worker.resume()
            wait_for(lambda: "WATCHDOG" in systemd.during(0.3))
            wait_for(lambda: systemd.values("STATUS")[-1] == "ready")

            server.process.terminate()
            assert server.wait() == 0
            wait_for(lambda: systemd.values("STATUS")[-1] == "draining")
            lines = [json.loads(line) for line in server.log.splitlines()]
    assert all({"time", "level", "rank", "message"} <= line.keys() for line in lines)
    assert lines[-1]["message"] == "Stopped"
    assert systemd.values("READY") == systemd.values("STOPPING") == ["1"]
    assert any("importing torch" in status for status in systemd.values("STATUS"))
    assert systemd.senders == {server.pid}


@pytest.mark.parametrize("connected", [True, False])
def test_the_journal_gets_priorities_and_no_times(tmp_path, connected):
    """JOURNAL_STREAM is inherited by programs whose stderr goes elsewhere."""
    with (tmp_path / "journal").open("w+") as journal:
        status = os.fstat(journal.fileno())
        env = os.environ | {"JOURNAL_STREAM": f"{status.st_dev}:{status.st_ino + (not connected)}"}
        with socket.create_server(("127.0.0.1", 0)) as taken:
            command = [sys.executable, "-m", "aioinfer", f"--port={taken.getsockname()[1]}"]
            assert subprocess.run(command, cwd=ROOT, env=env, stderr=journal).returncode == 75
    (line,) = (tmp_path / "journal").read_text().splitlines()
    assert re.match("<3>Port " if connected else r"[\d :-]+ ERROR Port ", line)


def test_activation_holds_requests_until_ready_and_leaves_a_unix_sockets_path(tiny, tmp_path):
    path = tmp_path / "s"
    port = free_port()
    launcher = [tool("systemd-socket-activate"), "-l", path, "-l", f"127.0.0.1:{port}"]
    launcher += ["-E", "CUDA_VISIBLE_DEVICES="]
    with Server(tiny.folder, "--dtype", "float32", launcher=launcher) as server:
        server.await_log("as 4")
        over_tcp = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        over_unix = http.client.HTTPConnection("localhost")
        over_unix.sock = socket.socket(socket.AF_UNIX)
        assert "aioinfer" not in server.log
        over_unix.sock.connect(str(path))
        with closing(over_tcp), closing(over_unix), ThreadPoolExecutor() as threads:
            early = threads.submit(complete, over_unix, 8, stream=True)
            over_tcp.request("GET", "/health")  # which is never held
            assert json.load(over_tcp.getresponse())["status"] == "starting"
            assert complete(over_tcp, 8) == early.result() == reference.greedy(tiny, PROMPT, 8)
        server.await_log(re.escape(f"Ready at unix:{path} "))
        server.process.terminate()
        assert server.wait() == 0 and "Traceback" not in server.log
    assert path.is_socket()


def test_a_restart_under_load_loses_no_request(tiny):
    expected, answered, done = reference.greedy(tiny, PROMPT, 40), Counter(), threading.Event()

    def client(stream, keep_alive):
        """It never retries, and reuses its connection unless a reply's header forbids that."""
        with closing(http.client.HTTPConnection(*address, timeout=120)) as connection:
            while not done.is_set():
                assert complete(connection, 40, stream) == expected
                answered[stream, keep_alive] += 1
                if not keep_alive:
                    connection.close()

    def start():
        as_systemd = ["sh", "-c", 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null', "sh"]
        env = {"OMP_NUM_THREADS": "1"}  # torch's threads would spin against the clients'
        return Server(tiny.folder, "--dtype=float32", env=env, launcher=as_systemd, stdin=listener)

    def await_answers():
        before = answered.copy()
        wait_for(lambda: any(c.done() for c in clients) or len(answered - before) == 4)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(16) as threads:
        address = listener.getsockname()
        clients = [threads.submit(client, bool(n & 1), bool(n & 2)) for n in range(16)]
        try:
            with start() as first:
                await_answers()
                first.process.terminate()
                assert first.wait(20) == 0  # well before --shutdown-timeout
            with start() as second:
                second.ready()
                await_answers()
                done.set()
                assert [each.exception() for each in clients] == [None] * 16
        finally:
            done.set()
            listener.shutdown(socket.SHUT_RDWR)
