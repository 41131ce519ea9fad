"""The console of a server with several models and a keys file."""

import json
import re
import shlex

import numpy as np
import pytest
from playwright.sync_api import expect
from transformers import AutoModel, AutoModelForSequenceClassification

from tests.http.console.using import (
    KEY,
    ask,
    broken_words,
    choose,
    fits_a_phone,
    last_reply,
    pick,
    press,
    unlock,
)
from tests.multi_model.conftest import report, serve
from tests.multimodal.files import audio_file
from tests.speech.making import babble, make_whisper
from tests.tiny import make_checkpoint, make_scripted

ADMIN = {"headers": {"x-api-key": KEY}}
TEAM = '<u>a "team"\\'
EMBEDDER = "<b>e5</b>'$(x)"
TEXTS = ["<i>one</i>", "two", "three"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    make_scripted(folder / "chat", ["Yes", "!"])
    make_checkpoint(folder / "base", max_position_embeddings=128)
    (folder / "base/chat_template.jinja").unlink()
    make_checkpoint(folder / "embedder", "mistral", AutoModel)
    make_checkpoint(folder / "reranker", kind=AutoModelForSequenceClassification, num_labels=1)
    make_whisper(folder / "whisper")
    return folder


@pytest.fixture(scope="module")
def server(browser, folder):
    keys = [
        {"name": "ops", "key": KEY, "admin": True},
        {"name": TEAM, "key": "team", "models": ["chat"]},
        {"name": "nobody", "key": "none", "models": ["other"]},
    ]
    (folder / "keys.yaml").write_text(json.dumps({"keys": keys}))
    on_demand = {"on-demand": True}
    models = {
        "chat": folder / "chat",
        EMBEDDER: folder / "embedder",
        "reranker": folder / "reranker",
        "whisper": folder / "whisper",
        "base": (folder / "base", on_demand | {"sleep-idle-seconds": 0.05}),
        "untouched": (folder / "chat", on_demand),
        "missing": ("/no/such/folder", on_demand),
    }
    with serve(folder, models, **{"keys-file": str(folder / "keys.yaml")}) as server:
        yield server.ready()


def row_of(page, name):
    return page.locator("#models li", has=page.get_by_role("button", name=name, exact=True))


def run(page, texts):
    page.get_by_label("Texts").fill("\n\n".join(texts))
    press(page, "Run")
    expect(last_reply(page)).to_have_attribute("aria-busy", "false")
    rows = last_reply(page).locator("li")
    scores = map(float, rows.locator("b").all_text_contents())
    return dict(zip(rows.locator(".text").all_text_contents(), scores, strict=True))


def test_looking_at_models_and_choosing_one_wakes_nothing(page, server):
    unlock(page, server.url)
    expect(row_of(page, "chat")).to_contain_text(re.compile("ready.*weights.*cache"))
    expect(row_of(page, "missing")).to_contain_text(re.compile("failed.*/no/such/folder"))
    press(page, "untouched")
    expect(page.locator("#model")).to_have_value("untouched")
    with page.expect_request_finished(lambda request: request.url.endswith("/console.json")):
        expect(row_of(page, "untouched")).to_contain_text("loads at its first request")
    state = report(server, "untouched", **ADMIN)
    assert (state["status"], state["loads"]) == ("unloaded", 0)
    expect(page.locator("#models").locator("b, u")).to_have_count(0)
    assert fits_a_phone(page)
    assert broken_words(page) == []
    assert not re.search("console.json.* 200", server.log)


def test_a_base_model_with_a_short_context_loads_and_takes_the_default_limit(page, server):
    page.foreseen.append("400")  # the page learns only by the load that there is no chat template
    unlock(page, server.url)
    choose(page, "base")
    page.get_by_label("Message").fill("Once")
    page.keyboard.press("Enter")
    expect(last_reply(page).locator("footer")).to_contain_text(re.compile("tokens? in"))
    expect(page.locator("#chat-log .problem")).to_have_count(0)
    expect(page.get_by_label("Max tokens")).to_have_attribute("placeholder", "128")
    expect(row_of(page, "base")).to_contain_text("sleeping")
    expect(page.locator("#tiers")).to_be_hidden()


def test_an_embedder_compares_texts_and_the_conversation_waits(page, server):
    unlock(page, server.url)
    ask(page, "Hello")
    choose(page, EMBEDDER)
    expect(page.get_by_label("Message")).to_be_hidden()
    _, url, *_, body = shlex.split(page.locator("#example").text_content())
    assert server.call(url.removeprefix(server.url), body.encode(), **ADMIN)[1]["model"] == EMBEDDER

    reply = server.call("/v1/embeddings", {"model": EMBEDDER, "input": TEXTS}, **ADMIN)[1]
    vectors = np.array([each["embedding"] for each in reply["data"]])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    expected = dict(zip(TEXTS, vectors @ vectors[0], strict=True))
    assert run(page, TEXTS) == pytest.approx(expected, abs=2e-3)
    assert fits_a_phone(page)
    choose(page, "chat")
    assert len(ask(page, "More")[0]["messages"]) == 3


def test_a_reranker_ranks_and_classifies(page, server):
    unlock(page, server.url)
    choose(page, "reranker")
    page.get_by_label("Query").fill("which")
    body = {"model": "reranker", "query": "which", "documents": TEXTS}
    results = server.call("/v1/rerank", body, **ADMIN)[1]["results"]
    expected = {each["document"]["text"]: each["relevance_score"] for each in results}
    shown = run(page, TEXTS)
    assert shown == pytest.approx(expected, abs=2e-3)
    assert [*shown.values()] == sorted(shown.values(), reverse=True)

    page.locator("#task").select_option("classify")
    assert [*run(page, TEXTS)] == TEXTS
    expect(last_reply(page)).to_contain_text("LABEL_0")


def test_a_file_is_transcribed(page, server):
    page.foreseen.append("400")
    unlock(page, server.url)
    choose(page, "whisper")
    page.get_by_label("Language").fill("en")
    with page.expect_response("**/transcriptions") as answered:
        pick(page, "Upload", {"<b>.wav": ("audio/wav", audio_file(babble(1.5)))})
    expect(last_reply(page).locator("footer")).to_contain_text("1.5 s of audio")
    texts = last_reply(page).locator(".segments span").all_text_contents()
    assert texts and len(texts) == len(answered.value.json()["segments"])
    expect(page.locator("#speech-log .asked")).to_have_text("<b>.wav")

    with page.expect_response("**/transcriptions") as answered:
        pick(page, "Upload", {"a.mp3": ("audio/mpeg", b"no sound")})
    expect(last_reply(page)).to_contain_text(answered.value.json()["error"]["message"])
    assert fits_a_phone(page)


WATCH_MICROPHONE = """() => {
    const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
    navigator.mediaDevices.getUserMedia = async (kind) => (window.microphone = await open(kind));
}"""


def test_a_recording_is_transcribed_and_the_microphone_is_let_go(page, server):
    unlock(page, server.url)
    choose(page, "whisper")
    page.evaluate(WATCH_MICROPHONE)
    press(page, "Record")
    expect(page.locator("#recorded")).to_have_text(re.compile("[1-9]"))
    press(page, "Transcribe")
    expect(last_reply(page).locator("footer")).to_contain_text("s of audio")
    assert not page.evaluate("microphone.active")

    for leave in lambda: page.keyboard.press("Escape"), lambda: choose(page, "chat"):
        press(page, "Record")
        expect(page.locator("#recording")).to_be_visible()
        leave()
        expect(page.locator("#speech .primary")).to_have_text("Record")
        assert not page.evaluate("microphone.active")
    expect(page.locator("#speech-log .reply")).to_have_count(1)


def test_a_key_sees_its_own_models_and_usage_and_an_administrator_all(page, server):
    unlock(page, server.url, "team")
    expect(page.locator("#model option")).to_have_text(["chat"])
    expect(page.locator("#models-card").get_by_role("button")).to_have_text(["chat"])
    ask(page, "Hello")
    usage = [re.compile("^1$"), re.compile("[1-9]"), "0", "3"]
    expect(page.locator("#keys td")).to_have_text(usage)
    expect(page.locator("#keys th")).to_have_text([TEAM])

    page.evaluate("sessionStorage.clear()")
    unlock(page, server.url)
    expect(page.locator("#keys th")).to_have_text(["ops", TEAM, "nobody"])
    expect(page.locator("#keys tr").nth(1).locator("td")).to_have_text(usage)

    page.evaluate("sessionStorage.clear()")
    page.reload()
    page.get_by_label("API key").fill("none")
    page.keyboard.press("Enter")
    expect(page.get_by_text("There is no model for you to use")).to_be_visible()


def test_an_administrator_loads_and_removes_a_model(page, server, folder):
    page.foreseen.append("400")
    name = "new/<i>?#%"
    unlock(page, server.url)
    press(page, "Load a model")
    page.get_by_label("Name on the Hub").fill(str(folder / "chat"))
    page.get_by_label("Serve it as").fill(name)
    for flags, problem in ("[1", "a JSON object"), ('{"port": 1}', "only when the server starts"):
        page.get_by_label("More flags").fill(flags)
        press(page, "Load")
        expect(page.locator("#load-problem")).to_contain_text(problem)
    page.get_by_label("More flags").fill('{"max-model-len": 64}')
    press(page, "Load")
    expect(page.locator("#model")).to_have_value(name)
    expect(ask(page, "Hello")[1]).to_contain_text(f"Yes!{name}")

    press(page, f"Remove {name}")
    expect(row_of(page, name)).to_have_count(0)
    expect(page.locator("#model")).to_have_value("chat")
