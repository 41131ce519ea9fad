"""The console of a server with one model: its chat, its ranks and its plots."""

import json
import re

import pytest
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM

from tests.http.console.using import KEY, ask, broken_words, fits_a_phone, send, unlock, visit
from tests.lifecycle.faults import StartGate, StepGate
from tests.models.lora.making import make_adapter
from tests.servers import Server
from tests.tiny import CHAT_TEMPLATE, make_checkpoint, make_scripted

NAME = "<i>scripted</i>"
THOUGHT = "<u>Hm</u>"
PROSE = ["<img src=x onerror=alert(1)>", "<script>alert(2)</script> &amp; é"]
CODE = "<b>x</b>"
SCRIPT = ["<think>", THOUGHT, "</think>", *PROSE, "\n```html\n", CODE, "\n```"]
ANSWER = "".join(SCRIPT[3:])
SOMETHING = re.compile(r"[1-9]")


@pytest.fixture(scope="module")
def scripted(browser, tmp_path_factory):
    folder, adapter = tmp_path_factory.mktemp("scripted"), tmp_path_factory.mktemp("adapter")
    make_scripted(folder, SCRIPT, ["<think>", "</think>"], CHAT_TEMPLATE + "{# <think> #}")
    make_adapter(AutoModelForCausalLM.from_pretrained(folder), adapter, lora_alpha=256)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1 << 16}))
    flags = "--served-model-name", NAME, "--api-key", KEY, "--root-path", "/llm"
    with Server(folder, *flags, "--lora-modules", f"tuned={adapter}") as server:
        yield server.ready()


def test_the_key_is_asked_for_and_a_keyboard_is_enough(page, scripted):
    page.foreseen.append("401")
    page.goto(scripted.url)
    expect(page.get_by_label("API key")).to_be_focused()
    expect(page.locator("#ranks")).to_contain_text("serving")
    page.keyboard.type("wröng ключ\n")
    expect(page.get_by_text("The server refused that key.")).to_be_visible()
    page.keyboard.type(f"{KEY}\n")
    expect(page.get_by_label("Message")).to_be_focused()
    page.reload()
    expect(page.get_by_label("Message")).to_be_focused()
    for key in "a", "Shift+Enter", "b", "Enter":
        page.keyboard.press(key)
    assert page.locator(".asked").text_content() == "a\nb"
    assert scripted.call("/console.json")[0] == 401


def test_a_conversation_stays_text(page, scripted):
    unlock(page, f"{scripted.url}/llm")
    page.get_by_label("System prompt").fill("Be brief.")
    _, reply = ask(page, "<h1>Hello</h1>")
    expect(reply.locator(".thought")).to_have_text(THOUGHT)
    expect(reply.locator(".answer")).to_have_text("".join(PROSE) + CODE)
    expect(reply.locator("pre")).to_have_text(CODE)
    expect(reply.locator("footer")).to_contain_text(f"{NAME} · {len(SCRIPT) + 1} tokens in")

    body, _ = ask(page, "More")
    assert body["temperature"] == 0
    assert [(message["role"], message["content"]) for message in body["messages"]] == [
        ("system", "Be brief."),
        ("user", "<h1>Hello</h1>"),
        ("assistant", ANSWER),
        ("user", "More"),
    ]

    page.foreseen.append("404")
    gone = {"model": "<b>gone</b>", "messages": body["messages"]}
    page.route("**/completions", lambda route: route.continue_(post_data=gone))
    _, reply = ask(page, "Again")
    expect(reply.locator(".problem")).to_contain_text("<b>gone</b>")
    expect(page.get_by_label("Message")).to_have_value("Again")
    expect(page.locator("#bench, #models").locator("img, script, b, i, u, h1")).to_have_count(0)
    assert fits_a_phone(page)

    page.unroute("**/completions")
    page.get_by_role("button", name="Clear").click()
    expect(page.get_by_text("Say hello")).to_be_visible()
    assert len(ask(page, "Anew")[0]["messages"]) == 2


def test_an_adapter_answers_behind_a_proxy_that_strips_its_prefix(page, scripted):
    prefix = f"{scripted.url}/some/proxy/"
    page.route("**", lambda route: route.abort())
    page.route(
        f"{prefix}**",
        lambda route: route.continue_(url=route.request.url.replace("/some/proxy", "")),
    )
    unlock(page, prefix)
    page.locator("#model").select_option(label="tuned (adapter)")
    page.get_by_label("Max tokens").fill("12")
    body, reply = ask(page, "Hello")

    body = {"model": "tuned", "messages": body["messages"], "temperature": 0, "max_tokens": 12}
    _, direct = scripted.call("/v1/chat/completions", body, headers={"x-api-key": KEY})
    expected = direct["choices"][0]["message"]["content"].lstrip()
    assert expected and expected != ANSWER
    assert reply.locator(".answer").text_content() == expected
    expect(page.get_by_role("link", name="API")).to_have_attribute("href", f"{prefix}docs")


def test_a_reply_streams_and_moves_the_plots_until_it_is_stopped(page, scripted):
    def endless(route):
        route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

    def aborts():
        scripted.await_idle()
        return scripted.metric("vllm:request_success_total", finished_reason="abort")

    earlier = aborts()  # other tests close their pages in the middle of a reply
    page.route("**/completions", endless)
    unlock(page, f"{scripted.url}/llm/")
    expect(page.locator("#plot-tokens .value")).to_have_text("0")
    expect(page.locator("#plot-first-token .value")).to_have_text("\N{EN DASH}")
    _, reply = send(page, "Go on")
    expect(reply.locator(".answer")).to_contain_text(PROSE[0])
    for name in "tokens", "first-token", "queue", "cache":
        expect(page.locator(f"#plot-{name} .value")).to_have_text(SOMETHING)
        heights = re.findall(r",([\d.]+)", page.locator(f"#plot-{name} .first").get_attribute("d"))
        assert min(map(float, heights)) < 100  # which is the axis
    expect(page.locator("#ranks")).to_contain_text("steps/s")

    page.get_by_role("button", name="Stop").click()
    expect(reply.locator("footer")).to_contain_text("stopped")
    assert aborts() == earlier + 1
    expect(page.locator("#plot-queue .value")).to_have_text("0")


HIDE = """() => {
    const counts = Object.assign(document.body.dataset, {looks: 0, fetches: 0});
    const { fetch } = window;
    window.fetch = (...operands) => (+counts.looks && counts.fetches++, fetch(...operands));
    const get = () => ++counts.looks > 0;
    Object.defineProperty(document, "hidden", {get, configurable: true});
}"""


def test_a_hidden_tab_asks_for_nothing(page, scripted):
    unlock(page, scripted.url)
    page.evaluate(HIDE)
    expect(page.locator("body")).to_have_attribute("data-looks", re.compile(r"[3-9]|\d\d"))
    expect(page.locator("body")).to_have_attribute("data-fetches", "0")
    with page.expect_request("**/health"):
        page.evaluate("delete document.hidden")


def test_a_rank_in_a_long_step_is_not_idle(page, tiny, tmp_path):
    gate = StepGate(tmp_path)
    with Server(tiny.folder, env=gate.env) as server:
        visit(page, server)
        page.get_by_label("Max tokens").fill("1")
        expect(page.locator("#ranks")).to_contain_text("idle")
        with gate.closed():
            send(page, "Hello")
            expect(page.locator("#ranks")).to_contain_text("working")
        expect(page.locator("#ranks")).to_contain_text("idle")
        page.close()


def test_from_loading_through_a_base_model_to_the_end(page, tmp_path):
    make_checkpoint(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    page.foreseen += ["503", "ERR_CONNECTION", "ERR_EMPTY_RESPONSE"]
    status, ranks = page.get_by_role("status"), page.locator("#ranks li")
    with Server(tmp_path, "-tp", 2, "--dtype", "float32", fresh=True) as server:
        worker = server.worker(1)
        worker.suspend()  # so that loading lasts for as long as the test looks
        page.goto(server.url)
        expect(status).to_have_text("Starting")
        expect(page.get_by_text("The model is loading")).to_be_visible()
        expect(ranks).to_contain_text(["Rank 0", re.compile("Rank 1(starting|importing torch)")])
        worker.resume()

        server.ready()
        expect(page.get_by_text("This model has no chat template")).to_be_visible()
        expect(status).to_have_text("Ready")
        expect(page.get_by_label("System prompt")).to_be_hidden()
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Max tokens").fill("8")
        _, reply = ask(page, "Once")
        expected = server.complete("Once", max_tokens=8)["choices"][0]["text"]
        assert reply.locator(".answer").text_content() == expected.lstrip()
        expect(reply.locator("footer")).to_contain_text("reached the token limit")

        worker.kill()
        expect(status).to_have_text("Stopped by a fault")
        expect(page.locator("#problem")).to_contain_text("Rank 1")
        expect(page.locator("#ranks .dot")).to_have_class(["dot ", "dot failing"])
        expect(page.get_by_role("button", name="Send")).to_be_disabled()
        assert fits_a_phone(page)
        expect(page.locator("#problem")).to_be_in_viewport(ratio=1)
        expect(page.get_by_text("The server takes no requests")).to_be_in_viewport()


def test_hidden_tabs_hear_of_a_frozen_rank_over_one_connection(page, tiny):
    page.foreseen += ["503", "ERR_CONNECTION", "ERR_EMPTY_RESPONSE"]
    page.context.add_init_script("Object.defineProperty(document, 'hidden', {value: true})")
    with Server(tiny.folder, "-tp", 2, "--step-timeout", 5) as server:
        tabs = [page, *(page.context.new_page() for _ in range(7))]  # past a browser's six
        for tab in tabs:
            tab.goto(server.ready().url)
            expect(tab.get_by_role("status")).to_have_text("Ready")
        tabs.pop().close(run_before_unload=True)
        server.worker(1).suspend()
        for tab in tabs:
            expect(tab.locator("#problem")).to_contain_text("rank 1")
            expect(tab.locator("#ranks .dot")).to_have_class(["dot ", "dot failing"])
            expect(tab).to_have_title(re.compile("⚠"))


def test_a_double_click_sends_once_and_a_stopped_message_leaves_the_page(page, scripted):
    unlock(page, scripted.url)
    held = []
    page.route("**/completions", lambda route: held.append(route))
    page.get_by_label("Message").fill("One")
    with page.expect_request("**/completions"):
        page.get_by_role("button", name="Send").dblclick()
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    page.unroute("**/completions")
    expect(page.locator(".reply footer")).to_contain_text("tokens in")
    assert len(held) == 1

    page.route("**/completions", lambda route: held.append(route))
    send(page, "Two")
    page.keyboard.press("Escape")
    expect(page.get_by_label("Message")).to_have_value("Two")
    page.unroute("**/completions")
    page.get_by_label("Message").fill("Three")
    with page.expect_request("**/completions") as sent:
        page.keyboard.press("Enter")
    asked = [x["content"] for x in sent.value.post_data_json["messages"] if x["role"] == "user"]
    assert asked == page.locator(".asked").all_text_contents() == ["One", "Three"]
    expect(page.locator(".reply")).to_have_count(2)


@pytest.mark.parametrize(
    ("text", "code", "prose"),
    [
        ("```c++\nint a;\n```\nThen:\n```python\nb = 1\n```", ["int a;", "b = 1"], "Then:"),
        ("1. Run\n   ```sh\n   ls\n     -l\n   ```\n2. End", ["ls\n  -l"], "1. Run2. End"),
        ("So:\r\n~~~\r\na\r\n\r\nb", ["a\n\nb"], "So:"),
        ("````md\n```\na\n```\n````\n```b``` c", ["```\na\n```"], "```b``` c"),
    ],
)
def test_fences(page, scripted, text, code, prose):
    chunk = json.dumps({"choices": [{"delta": {"content": text}}]})
    page.route("**/completions", lambda x: x.fulfill(body=f"data: {chunk}\n\ndata: [DONE]\n\n"))
    unlock(page, scripted.url)
    answer = ask(page, "Code")[1].locator(".answer")
    assert answer.locator("pre").all_text_contents() == code
    texts = "x => [...x.childNodes].map(each => each.data ?? '').join('')"
    assert answer.evaluate(texts) == prose


def test_a_conversation_outlives_the_links_and_hides_no_request_for_a_key(page, scripted):
    unlock(page, scripted.url)
    ask(page, "Hello")
    for name in "API", "Metrics":
        with page.expect_popup():
            page.get_by_role("link", name=name).click()
    page.route("**/completions", lambda route: route.fulfill(status=401))
    ask(page, "More")
    expect(page.get_by_text("This server needs an API key")).to_be_in_viewport()
    expect(page.locator(".asked")).to_have_text(["Hello"])


def test_the_servers_figures_and_the_caches_tiers(page, tmp_path):
    model = make_checkpoint(tmp_path / "model")
    flags = "--dtype=float32", "--spec-method=ngram", "--kv-cache-memory-bytes=1M"
    flags += "--kv-offloading-size=0.001", "--kv-offloading-dir", tmp_path / "kv"
    flags += "--kv-offloading-dir-size=0.01", "--kv-offloading-timeout=600"
    env = {"CC": "false", "XDG_CACHE_HOME": str(tmp_path)}
    with Server(tmp_path / "model", *flags, env=env) as server:
        visit(page, server)
        tiers = page.locator("#tiers li")
        expect(tiers).to_contain_text(["device", "host", "disk10 MiB"])
        server.complete("ab" * 99, max_tokens=30, logit_bias={97: 100})
        expect(tiers).to_contain_text([re.compile(r"[1-9][\d.]*% cached")] * 3)
        facts = r"Prefix cache hits[\d.]+%Drafts accepted[\d.]+%Fell back.*plan_attention"
        expect(page.locator("#facts")).to_have_text(re.compile(facts))

        expect(page.locator("#models")).to_contain_text("KiB weights")
        (shown,) = server.call("/console.json")[1]["models"]
        assert 1 <= shown["weight_bytes"] / (4 * model.num_parameters()) < 1.5
        assert 0.9e6 < shown["cache_bytes"] <= 1 << 20
        expect(page.get_by_text("Load a model").first).to_be_hidden()
        page.close()


@pytest.mark.slow
def test_the_plots_cover_all_replicas_and_only_the_rank_at_fault_is_red(page, tiny, tmp_path):
    page.foreseen.append("503")
    gate = StartGate(tmp_path)
    with Server(tiny.folder, "-dp", 2, "-pp", 2, "--max-restarts", 3, env=gate.env) as server:
        page.goto(server.ready().url)
        streams = [server.stream(prompt="a", max_tokens=30_000, ignore_eos=True) for _ in range(2)]
        assert all(map(next, streams))
        expect(page.locator("#plot-queue .value")).to_have_text("2")
        for stream in streams:
            stream.close()

        dots = page.locator("#ranks .dot")
        with gate.closed():
            server.worker(3).kill()
            expect(dots).to_have_class(["dot ready", "dot ready", "dot recovering", "dot failing"])
            expect(page.locator("#problem")).to_contain_text("Rank 3")
            expect(page.get_by_role("status")).to_have_text("Ready")
        expect(dots).to_have_class(["dot ready"] * 4)
        expect(page.locator("#facts")).to_contain_text("Replicas ready2 of 2Restarts1")

        with gate.closed():
            server.worker(1).kill()
            server.worker(2).kill()
            expect(page.get_by_role("status")).to_have_text("Recovering")
        expect(page.get_by_role("status")).to_have_text("Ready")
        page.close()


def test_the_page_comes_with_a_strict_policy(page, scripted):
    page.foreseen.append("401")
    policy = page.goto(scripted.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "connect-src 'self';" in policy
    assert "unsafe" not in policy and "require-trusted-types-for 'script'" in policy


def test_docs_lead_from_a_route_to_its_fields_and_to_the_console(page, scripted):
    page.goto(f"{scripted.url}/llm/docs/")
    expect(page).to_have_url(f"{scripted.url}/llm/docs")
    page.get_by_role("link", name="POST /v1/chat/completions").click()
    expect(page.locator(":target ~ table").first).to_contain_text("repetition_penalty")
    page.locator(":target ~ table").first.get_by_role("link", name="InputMessage").click()
    expect(page.locator(":target")).to_be_in_viewport()
    expect(page.locator(":target + table")).to_contain_text("tool_call_id")
    assert fits_a_phone(page)
    assert broken_words(page) == []

    page.foreseen.append("401")
    page.get_by_role("link", name="console", exact=True).click()
    expect(page).to_have_url(f"{scripted.url}/llm/")
    expect(page.get_by_role("status")).to_have_text("Ready")
