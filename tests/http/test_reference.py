"""/docs, held against the server that it describes."""

import html
import json
import os
import re
import subprocess

import pytest
from transformers import AutoModelForSequenceClassification

from tests.models.lora.making import make_adapter
from tests.multi_model.conftest import serve
from tests.multimodal.files import audio_file, footage, tone, video_file
from tests.multimodal.making import picture, saved
from tests.multimodal.watching import WatchingModel
from tests.servers import Server
from tests.speech.making import make_whisper
from tests.tiny import make_checkpoint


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


def page_of(server):
    with server.ready().open("/docs") as response:
        return response.read().decode()


def routes_of(page):
    return set(re.findall(r"<h3 id='[a-z]+/[^>]*>(.*)</h3>", page))


def run_examples(server, folder, **variables):
    """Run every command as it is shown, and return each one with its reply."""
    replies = {}
    stored = ""
    for command in map(html.unescape, re.findall("<pre>(.*?)</pre>", page_of(server), re.DOTALL)):
        if "-X PUT" in command:  # the example's model is on the Hub
            command = re.sub(r'HuggingFaceTB/[^"]*', str(folder), command)
        script = command.replace("/path/to", str(folder)).replace(
            "curl", "curl -sm 300 --fail-with-body --noproxy '*'", 1
        )
        env = os.environ | {"URL": server.url} | variables
        if "/v1/responses/" in command:
            env["ID"] = stored
        done = subprocess.run(["sh", "-c", script], env=env, cwd=folder, capture_output=True)
        assert done.returncode == 0 and not done.stderr, (command, done.stdout, done.stderr)
        if '/v1/responses"' in command:
            stored = json.loads(done.stdout)["id"]
        replies[command] = done.stdout
    return replies


def test_a_chat_model_lists_only_its_routes_and_each_example_works(documented):
    server, page, folder = documented
    assert len(run_examples(server, folder, KEY="key", ID=str(folder))) == len(routes_of(page))
    assert {"POST /v1/load_lora_adapter", "POST /reset_prefix_cache"} <= routes_of(page)
    assert not re.search("/v1/rerank|/classify|/v1/audio|PUT /|image/jpeg", page)


def test_a_scorer_lists_no_route_that_generates(tmp_path):
    make_checkpoint(tmp_path, kind=AutoModelForSequenceClassification, num_labels=1)
    with Server(tmp_path) as server:
        routes = " ".join(routes_of(page_of(server)))
        assert "/v1/rerank" in routes and "/invocations" in routes
        assert not re.search("completions|responses|messages|embeddings|lora|reset", routes)
        run_examples(server, tmp_path, ID=str(tmp_path))


def test_several_models_have_every_route_and_an_example_for_each_kind_of_media(tmp_path):
    make_checkpoint(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    make_checkpoint(tmp_path / "scorer", kind=AutoModelForSequenceClassification, num_labels=1)
    make_whisper(tmp_path / "whisper")
    watching = WatchingModel(tmp_path / "watching", "gemma4-small")
    (tmp_path / "photo.jpg").write_bytes(saved(picture(400, 400), "JPEG"))
    (tmp_path / "clip.mp4").write_bytes(video_file(footage(4, 40, 22)))
    (tmp_path / "speech.mp3").write_bytes(audio_file(tone(0.5)))
    name = "<b>it's $(exit 1) `x` \"é\\"
    models = {
        "base": tmp_path,
        name: (watching.folder, {"on-demand": True}),
        "scorer": tmp_path / "scorer",
        "@whisper": tmp_path / "whisper",
    }
    with serve(tmp_path, models, **{"allow-runtime-models": True}) as server:
        page = page_of(server)
        assert html.escape(name) in page and "<b>it" not in page
        assert server.metric("aioinfer:model_loads_total", model_name=name) == 0
        listed = {
            f"{method.upper()} {path}"
            for path, operations in server.call("/openapi.json")[1]["paths"].items()
            for method, operation in operations.items()
            if operation["summary"] and not re.search("lora|reset", path)
        }
        assert routes_of(page) == listed

        replies = run_examples(server, tmp_path, ID="scorer")
        with_media = [
            json.loads(reply) for command, reply in replies.items() if "base64" in command
        ]
        assert [reply["model"] for reply in with_media] == [name] * 3
        assert "/v1/rerank" not in page_of(server)  # the examples have removed the scorer
