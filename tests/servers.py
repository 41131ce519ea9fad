"""Real server processes, which are ended by their pid."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

from tests.forking import FRESH

ROOT = Path(__file__).parent.parent
# Each pytest worker has its own run of ports, below those that the kernel gives out for port 0.
_PORTS = count(10_000 + os.getpid() % 190 * 100)


def free_port():
    """A port that no other test can take before its server has bound it."""
    while True:
        port = next(_PORTS)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_for(condition, within=60, what="the condition"):
    deadline = time.monotonic() + within
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {within} s for {what}"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(
        self, *arguments, env=None, launcher=(), port=0, fresh=False, emulate=None, **options
    ):
        """A tiny model's server and its workers are forked, unless `fresh`: see `forking.py`.

        With a compute capability as `emulate`, Triton's kernels run as compiled for that GPU.
        """
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._seen = []
        is_tiny = any(isinstance(argument, Path) for argument in arguments)
        arguments = [*map(str, arguments), "--port", str(port)]
        environment = {"CUDA_VISIBLE_DEVICES": "", **os.environ}
        if not is_tiny:
            environment.pop("OMP_NUM_THREADS", None)
        environment |= env or {}
        if fresh:
            environment |= FRESH
        command = ["tests.kernels.emulator.serving", str(emulate)] if emulate else ["aioinfer"]
        self.process = subprocess.Popen(
            [*launcher, sys.executable, "-m", *command, *arguments],
            stdout=self._log,
            stderr=self._log,
            env=environment,
            start_new_session=True,
            cwd=ROOT,
            **options,
        )
        self.pid = self.process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self._seen, *self.descendants()]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.kill()
        self.process.wait()
        print(self.log)  # pytest shows it if the test failed
        self._log.close()

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    @property
    def url(self):
        """The latest, if a launcher has started it again."""
        return self.await_log(r"\A(?s:.*)Listening on (https?://[^\s\",]+)")[1]

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    def await_log(self, pattern, within=120):
        def look():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, f"ended without logging {pattern!r}:\n{self.log}"
            return match

        return wait_for(look, within, f"{pattern!r} in the log")

    def ready(self):
        self.await_log("Ready at", within=360)  # Triton's interpreter takes minutes on an old core
        return self

    def wait(self, within=60):
        return self.process.wait(within)

    def descendants(self):
        found = []
        with suppress(psutil.NoSuchProcess):  # it may end at any moment
            found = psutil.Process(self.pid).children(True) if self.process.poll() is None else []
        self._seen += found
        return found

    def worker(self, rank):
        def find():
            for child in self.descendants():
                with suppress(psutil.NoSuchProcess):
                    if f"aioinfer.cli.worker {rank} " in " ".join(child.cmdline()):
                        return child
            return None

        return wait_for(find, what=f"rank {rank}")

    def client(self, kind=None, **options):
        import openai  # late: the GPU tests run where no SDK is installed

        kind = kind or openai.OpenAI
        return kind(base_url=f"{self.url}/v1", **{"api_key": "none", "max_retries": 0, **options})

    def open(self, path, body=None, headers=None, method=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers or {}, method=method)
        try:
            return urllib.request.urlopen(request, timeout=120)
        except urllib.error.HTTPError as error:
            return error

    def call(self, path, body=None, **options):
        """Return the status and the JSON."""
        with self.open(path, body, **options) as response:
            return response.status, json.load(response)

    def complete(self, prompt, **fields):
        body = {"prompt": prompt, "temperature": 0, "return_token_ids": True, **fields}
        status, reply = self.call("/v1/completions", body)
        assert status == 200, reply
        return reply

    def tokens(self, prompt, **fields):
        reply = self.complete(prompt, **{"ignore_eos": True, **fields})
        return [choice["token_ids"] for choice in reply["choices"]]

    def metric(self, name, **labels):
        """The sum of the samples of that name and with those labels."""
        from prometheus_client.parser import text_string_to_metric_families

        with self.open("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        found = [s for family in families for s in family.samples if s.name == name]
        assert found, name
        return sum(sample.value for sample in found if labels.items() <= sample.labels.items())

    def await_idle(self):
        """Until nothing runs or waits, and every block is back."""
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        wait_for(lambda: not any(self.metric(f"vllm:{name}") for name in gauges), 30, "idleness")

    def stream(self, path="/v1/completions", **body):
        """Yield each event's JSON, and check that the stream ends as it should."""
        with self.open(path, {**body, "stream": True}) as response:
            assert response.status == 200, response.read()
            for line in response:
                if line == b"data: [DONE]\n":
                    assert response.read() == b"\n"
                    return
                if line.strip():
                    yield json.loads(line.removeprefix(b"data: "))
        raise AssertionError("the stream was cut off")
