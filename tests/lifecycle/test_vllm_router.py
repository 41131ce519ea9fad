"""The manual's recipe for vllm-router, over two real servers."""

import json
import re
import shlex
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests import reference
from tests.lifecycle.test_replicas import Replica
from tests.servers import ROOT, free_port, wait_for

PROGRAM = Path(sys.executable).with_name("vllm-router")

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PROGRAM.exists(), reason="no vllm-router")]


@pytest.fixture(scope="module")
def fleet(tiny):
    with ExitStack() as stack:
        replicas = [Replica(stack, tiny, activated=False) for _ in range(2)]
        urls = [replica.server.ready().url for replica in replicas]
        recipe = re.search(
            r"^vllm-router (.*?)\n```", (ROOT / "docs/deployment.md").read_text(), re.M | re.S
        )
        flags = shlex.split(
            re.sub(
                r"http://host(\d):8000", lambda x: urls[int(x[1])], recipe[1].replace("\\\n", "")
            )
        )
        port = free_port()
        router = subprocess.Popen(
            [PROGRAM, *flags, f"--port={port}", f"--prometheus-port={free_port()}"]
        )
        stack.callback(router.wait)
        stack.callback(router.kill)

        def post(path, body=None):
            data, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
            request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)
            with urllib.request.urlopen(request, timeout=120) as response:
                return response.read()

        def is_up():
            with suppress(OSError):
                return post("/v1/completions", {"model": "tiny", "prompt": "a", "max_tokens": 1})

        wait_for(is_up)
        yield post, replicas


def test_conversations_keep_their_server_and_both_are_used(fleet):
    post, replicas = fleet

    def converse(letter):
        messages, known = [], 0
        for turn in range(3):
            messages.append({"role": "user", "content": f"{letter * 400} {turn}"})
            body = {"model": "tiny", "messages": messages, "max_tokens": 40, "ignore_eos": True}
            usage = json.loads(post("/v1/chat/completions", body))["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] >= known - 16
            messages.append({"role": "assistant", "content": "Yes."})
            known = usage["prompt_tokens"]

    with ThreadPoolExecutor(8) as clients:
        list(clients.map(converse, "abcdefghijklmnop"))
    assert all(each.server.metric("vllm:generation_tokens_total") >= 120 for each in replicas)


def test_a_rolling_restart_loses_no_request(fleet, tiny):
    (post, replicas), done = fleet, threading.Event()

    def ask(letter):
        right, answered = reference.greedy(tiny, [256, *(letter * 40).encode()], 30), 0
        body = {"model": "tiny", "prompt": letter * 40, "max_tokens": 30, "temperature": 0}
        while not done.is_set():
            reply = post("/v1/completions", body | {"ignore_eos": True, "return_token_ids": True})
            assert json.loads(reply)["choices"][0]["token_ids"] == right
            answered += 1
        return answered

    with ThreadPoolExecutor(4) as clients:
        asking = [clients.submit(ask, letter) for letter in "wxyz"]
        try:
            wait_for(lambda: any(x.server.metric("vllm:num_requests_running") for x in replicas))
            for replica in replicas:
                url = replica.server.url
                post(f"/remove_worker?url={url}")
                replica.restart()
                post(f"/add_worker?url={url}")
            wait_for(lambda: replicas[0].server.metric("vllm:generation_tokens_total"))
        finally:
            done.set()
        assert all(each.result() for each in asking)
