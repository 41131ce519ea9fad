"""/docs, held against the server that it describes."""

import html
import json
import os
import re
import subprocess

import pytest
from transformers import AutoModelForSequenceClassification

from tests.models.lora.making import make_adapter
from tests.servers import Server
from tests.tiny import make_checkpoint

SCORING = ("/classify", "/v1/score", "/v1/rerank")


@pytest.fixture(scope="module")
def documented(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documented")
    make_adapter(make_checkpoint(folder), folder / "adapter")
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "do_sample": true}')
    flags = "--api-key key --max-model-len 200 --max-logprobs 7 --allow-reset-prefix-cache"
    lora = "--enable-lora", "--allow-runtime-lora", "--lora-root", folder
    with Server(folder, *flags.split(), *lora) as server, server.ready().open("/docs") as response:
        yield server, response.read().decode(), folder


def rows_of(page, anchor):
    table = page.partition(f"id='{anchor}'")[2].partition("</table>")[0]
    return dict(re.findall(r"<tr><td>(\w+)<td>(.*)", table))


def test_it_shows_what_this_server_takes(documented):
    server, page, _ = documented
    chat = rows_of(page, "post/v1/chat/completions")
    assert next(iter(chat)) == "messages" and "required" in chat["messages"]
    assert "default: 0.6" in chat["temperature"] and "up to 200" in chat["max_tokens"]
    assert "from 0 up to 7" in chat["top_logprobs"]
    assert next(iter(rows_of(page, "post/v1/embeddings"))) == "input"
    assert "background" not in rows_of(page, "post/v1/responses")
    assert "Bearer" in page and not re.search(r"best_of|\de\+\d|2,147|9,223", page)
    for count, status in (7, 200), (8, 400):
        body = {
            "messages": [{"role": "user", "content": ""}],
            "logprobs": True,
            "top_logprobs": count,
        }
        assert server.call("/v1/chat/completions", body, headers={"x-api-key": "key"})[0] == status


def test_every_example_works_as_it_is_shown(documented, tmp_path):
    server, page, folder = documented
    commands = [html.unescape(each) for each in re.findall("<pre>(.*)</pre>", page)]
    paths = server.call("/openapi.json")[1]["paths"]
    assert len(commands) == sum(
        bool(x["summary"]) for path in paths.values() for x in path.values()
    )
    make_checkpoint(tmp_path, kind=AutoModelForSequenceClassification, num_labels=1)
    stored = None
    with Server(tmp_path) as scorer:
        for command in commands:
            if "/v1/audio/" in command:  # tests/speech runs these, on a model that transcribes
                continue
            url = scorer.ready().url if any(x in command for x in SCORING) else server.url
            id = server.call("/v1/models", headers={"x-api-key": "key"})[1]["data"][0]["id"]
            values = {"URL": url, "KEY": "key", "ID": stored if "responses" in command else id}
            script = (
                command.replace("/path/to", str(folder)) + " -sm 60 --fail-with-body --noproxy '*'"
            )
            env = os.environ | {name: value or "" for name, value in values.items()}
            done = subprocess.run(["sh", "-c", script], env=env, capture_output=True, text=True)
            assert done.returncode == 0, (command, done.stdout)
            if '/v1/responses"' in command:
                stored = json.loads(done.stdout)["id"]
