"""The shipped nginx file in front of servers that hold different models."""

import json
import urllib.error
import urllib.request

import pytest

from tests.lifecycle.nginx import PROGRAM, Nginx
from tests.servers import Server


@pytest.mark.skipif(not PROGRAM, reason="nginx is not installed")
def test_every_chat_reaches_the_server_that_has_its_model(known):
    def chat(name, text):
        body = {"model": name, "messages": [{"role": "user", "content": text}], "max_tokens": 1}
        url = f"{nginx.url}/v1/chat/completions"
        with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
            return json.load(reply)["model"]

    with (
        Server(known[0].folder, "--served-model-name", "a") as a,
        Server(known[1].folder, "--served-model-name", "b") as b,
        Nginx([a.ready().port, b.ready().port]) as nginx,
    ):
        assert [chat(name, f"Chat {n}") for n in range(10) for name in "ab"] == ["a", "b"] * 10
        with pytest.raises(urllib.error.HTTPError) as refusal:
            chat("c", "Hello")
        assert json.load(refusal.value)["error"]["code"] == "model_not_found"
        assert [each.metric("vllm:request_success_total") for each in (a, b)] == [10, 10]
