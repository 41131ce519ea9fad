"""What a keys file does to a running server: identity, limits, models, administrators and tiers."""

import json
from contextlib import closing
from functools import partial
from http.client import HTTPConnection

import anthropic
import openai
import pytest

from tests.http.teams.conftest import ADMIN, ENDLESS, TEXT, TeamServer, bearer, sha256
from tests.servers import Server, wait_for

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"prompt": [5] * 40, "max_tokens": 3, "ignore_eos": True}


def secret_of(headers):
    return headers["Authorization"].removeprefix("Bearer ")


def test_a_keys_belongings_follow_its_secret_and_not_its_name(teams):
    (ann,) = teams.new_keys(ann={})
    stored = teams.call(RESPONSES, {"input": "a", "max_output_tokens": 1}, headers=ann)[1]["id"]

    def belongings(headers):
        usage = teams.call(TEXT, SHORT, headers=headers)[1]["usage"]
        status, _ = teams.call(f"{RESPONSES}/{stored}", headers=headers)
        return usage["prompt_tokens_details"]["cached_tokens"], status

    assert belongings(ann) == (0, 200)
    del teams.keys["ann"]
    teams.keys["renamed"] = {"sha256": sha256(secret_of(ann))}
    (heir,) = teams.new_keys(ann={})
    assert belongings(ann) == (32, 200)
    assert belongings(heir) == (0, 404)
    assert "again: added ann; changed renamed" in teams.log


def test_a_revoked_key_is_refused_and_its_running_request_goes_on(teams):
    (leaver,) = teams.new_keys(leaver={})
    with teams.open(TEXT, ENDLESS | {"n": 32}, leaver) as stream:
        del teams.keys["leaver"]
        teams.save_keys()
        assert teams.open(TEXT, SHORT, leaver).status == 401
        assert teams.total("vllm:num_requests_running") == 2 and stream.readline()
    assert "again: revoked leaver" in teams.log
    assert teams.open(TEXT, SHORT, bearer(sha256("root"))).status == 401
    teams.await_idle()


def test_a_bad_edit_shows_in_the_log_and_the_metrics(teams):
    teams.keys_file.write_text("keys:\n  - name: ops\n    key: sk-secret: x\n")
    teams.await_log(r"ERROR .*keys.yaml, line 3: .* The last good keys stay in force")
    assert teams.total("aioinfer:keys_file_stale", headers={}) == 1
    assert teams.open(TEXT, SHORT, ADMIN).status == 200
    teams.save_keys()
    assert teams.total("aioinfer:keys_file_stale", headers={}) == 0


def test_a_key_sees_and_uses_only_its_models(teams):
    base, adapter = teams.new_keys(base={"models": ["alias"]}, adapter={"models": ["acme-*"]})
    bodies = {
        TEXT: SHORT,
        CHAT: {"messages": HELLO, "max_tokens": 1},
        RESPONSES: {"input": "a", "max_output_tokens": 1},
        "/v1/messages": {"messages": HELLO, "max_tokens": 1},
        "/v1/embeddings": {"input": "a"},
        "/invocations": SHORT,
        "/tokenize": {"prompt": "a"},
    }
    for path, body in bodies.items():
        for name, allowed, refused in (
            (None, base, adapter),
            ("tiny", base, adapter),
            ("acme-1", adapter, base),
        ):
            assert teams.open(path, body | {"model": name}, allowed).status == 200, (path, name)
            assert teams.open(path, body | {"model": name}, refused).status == 404, (path, name)
    for headers, names in (base, ["tiny", "alias"]), (adapter, ["acme-1"]):
        assert [
            card["id"] for card in teams.call("/v1/models", headers=headers)[1]["data"]
        ] == names
    for path in "/v1/models", "/console.json", "/metrics", "/v1/models/absent":
        assert b"acme" not in teams.open(path, None, base).read()
    assert teams.open("/v1/models/acme-1", None, base).status == 404
    assert teams.open("/tokenizer_info", None, bearer("nobody")).status == 401


def test_a_request_whose_body_comes_after_its_key_was_revoked_is_refused(teams):
    (staller,) = teams.new_keys(staller={})
    body = json.dumps(SHORT).encode()
    with closing(HTTPConnection(teams.url.removeprefix("http://"))) as connection:
        connection.request("POST", TEXT, headers=staller | {"Content-Length": str(len(body))})
        wait_for(lambda: teams.total("aioinfer:key_concurrent_requests", key="staller"))
        del teams.keys["staller"]
        teams.save_keys()
        connection.send(body)
        assert connection.getresponse().status == 401


def test_only_an_administrator_changes_the_server(teams):
    (member,) = teams.new_keys(member={})
    adapter = {"lora_name": "new", "lora_path": str(teams.folder / "adapter")}
    for path, body in (
        ("/v1/load_lora_adapter", adapter),
        ("/v1/unload_lora_adapter", adapter),
        ("/reset_prefix_cache", b""),
        ("/pause", b""),
        ("/resume", b""),
    ):
        assert teams.open(path, body, member).status == 403, path
        assert teams.open(path, body, ADMIN).status == 200, path


def test_a_key_has_a_limit_on_its_requests_at_once(teams):
    (narrow,) = teams.new_keys(narrow={"max-concurrent-requests": 1})
    with teams.open(TEXT, ENDLESS | {"n": 32}, narrow):
        status, reply = teams.call(TEXT, SHORT, headers=narrow)
        assert status == 429 and "may have 1 requests at once" in reply["error"]["message"]
        assert teams.open("/v1/models", None, narrow).status == 200
        assert teams.total("aioinfer:key_concurrent_requests", key="narrow") == 1
    wait_for(lambda: not teams.total("aioinfer:key_concurrent_requests", key="narrow"))
    assert teams.open(TEXT, SHORT | {"model": "absent"}, narrow).status == 404
    assert [teams.call(TEXT, SHORT, headers=narrow)[0] for _ in range(3)] == [200] * 3
    refusals = teams.total(
        "aioinfer:key_refusals_total", key="narrow", limit="max-concurrent-requests"
    )
    assert refusals == 1


def test_prompts_and_running_replies_spend_a_keys_tokens(teams):
    reader, writer = teams.new_keys(
        reader={"tokens-per-minute": 1}, writer={"tokens-per-minute": 60}
    )
    assert teams.open("/v1/embeddings", {"input": [5] * 100}, reader).status == 200
    with pytest.raises(openai.RateLimitError, match="1 tokens a minute") as caught:
        teams.client(api_key=secret_of(reader)).embeddings.create(model="tiny", input="a")
    headers = caught.value.response.headers
    assert 60 < int(headers["Retry-After"]) <= 6000
    assert (headers["x-ratelimit-limit-tokens"], headers["x-ratelimit-remaining-tokens"]) == (
        "1",
        "0",
    )

    with teams.open(TEXT, ENDLESS | {"n": 32}, writer) as stream:
        while teams.total("aioinfer:key_generation_tokens_total", key="writer") < 1000:
            stream.read1()
        sdk = anthropic.Anthropic(base_url=teams.url, api_key=secret_of(writer), max_retries=0)
        with pytest.raises(anthropic.RateLimitError):
            sdk.messages.create(model="tiny", messages=HELLO, max_tokens=1)
    teams.await_idle()


def check_that_a_flood_holds_up_no_other_key(server):
    flooder, light = server.new_keys(flooder={}, light={})
    expected = server.call(TEXT, SHORT | {"temperature": 0}, headers=light)[1]["choices"]
    with server.open(TEXT, ENDLESS, flooder), server.open(TEXT, ENDLESS, flooder) as second:
        assert second.status == (200 if "-dp" in server.process.args else 429)
        assert server.open(TEXT, ENDLESS, flooder).status == 429
        for _ in range(2):
            _, reply = server.call(TEXT, SHORT | {"temperature": 0}, headers=light)
            assert reply["choices"] == expected
        assert server.total("vllm:num_requests_waiting") > 32
    assert server.total("aioinfer:key_refusals_total", key="flooder", limit="queue") >= 1
    assert server.total("aioinfer:key_generation_tokens_total", key="light") == 9
    assert server.total("aioinfer:key_prompt_tokens_total", key="light") == 120
    server.await_idle()


def test_a_flood_holds_up_no_other_key(teams):
    check_that_a_flood_holds_up_no_other_key(teams)


@pytest.mark.slow
def test_a_flood_holds_up_no_other_key_on_replicas(folder, tmp_path):
    flags = "-dp 2 --max-num-seqs 2 --max-queued-requests 124 --dtype float32"
    with TeamServer(folder, tmp_path / "keys.yaml", *flags.split()) as server:
        check_that_a_flood_holds_up_no_other_key(server.ready())


@pytest.mark.parametrize(
    ("keys", "tier"), [("--api-key ann bob", None), ("", "flex")], ids=["two keys", "flex"]
)
def test_sharing_needs_no_keys_file(folder, keys, tier):
    with (
        Server(folder, *f"--max-num-seqs 2 --max-queued-requests 62 {keys}".split()) as server,
        server.ready().open(TEXT, ENDLESS | {"service_tier": tier}, bearer("ann")),
    ):
        status, reply = server.call(TEXT, SHORT, headers=bearer("bob"))
        assert status == 200 and "metrics" not in reply


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, SHORT),
        (CHAT, {"messages": HELLO, "max_tokens": 1}),
        (RESPONSES, {"input": "a", "max_output_tokens": 1}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1}),
        ("/v1/embeddings", {"input": "a"}),
        ("/invocations", SHORT),
    ],
)
def test_flex_is_known_to_every_api(teams, path, body):
    with teams.open(path, body | {"service_tier": "flex"}, ADMIN) as response:
        assert " 200 " in (line := teams.line_of(response)) and "service_tier=flex" in line


def test_flex_yields_to_its_own_key_and_the_reply_names_the_tier(teams):
    sdk = teams.client(api_key="root")
    chat = {"model": "tiny", "messages": HELLO, "max_tokens": 2}
    with teams.open(TEXT, ENDLESS | {"service_tier": "flex"}, ADMIN) as stream:
        assert json.loads(stream.readline().removeprefix(b"data: "))["service_tier"] == "flex"
        assert teams.open(TEXT, SHORT | {"service_tier": "flex"}, ADMIN).status == 429
        assert sdk.chat.completions.create(**chat, service_tier="auto").service_tier == "default"
        assert sdk.chat.completions.create(**chat).service_tier is None
    teams.await_idle()
    chunks = sdk.chat.completions.create(**chat, service_tier="flex", stream=True)
    assert {chunk.service_tier for chunk in chunks} == {"flex"}
    response = sdk.responses.create(
        model="tiny", input="a", max_output_tokens=1, service_tier="flex"
    )
    assert response.service_tier == "flex"


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("keys:\n- name: a\n", [], "keys.yaml, line 2: an entry needs"),
        ("keys: []", ["--api-key", "a"], "--keys-file cannot be used with --api-key"),
    ],
)
def test_a_server_does_not_start_with_doubtful_keys(folder, tmp_path, content, flags, message):
    (tmp_path / "keys.yaml").write_text(content)
    with Server(folder, "--keys-file", tmp_path / "keys.yaml", *flags) as server:
        assert server.wait() == 78 and message in server.log


def test_keys_span_the_models_of_one_device(folder, tmp_path):
    keys = {"ann": {}, "bob": {"models": ["second"]}, "ops": {"admin": True}}
    entries = [{"name": name, "key": name} | entry for name, entry in keys.items()]
    models = [{"model": str(folder), "served-model-name": name} for name in ("first", "second")]
    (tmp_path / "keys.yaml").write_text(json.dumps({"keys": entries}))
    (tmp_path / "models.yaml").write_text(json.dumps({"models": models}))
    flags = "--max-num-seqs 2 --max-model-len 32K --kv-cache-memory-bytes 64M"
    files = "--config", tmp_path / "models.yaml", "--keys-file", tmp_path / "keys.yaml"
    ann, bob = bearer("ann"), bearer("bob")
    with Server(*files, *flags.split()) as server:
        assert server.ready().call(TEXT, SHORT, headers=bob)[1]["model"] == "second"
        status, reply = server.call(TEXT, SHORT | {"model": "absent"}, headers=bob)
        assert status == 404 and "first" not in reply["error"]["message"]
        assert server.open(TEXT, SHORT | {"model": "first"}, bob).status == 404
        with (
            server.open(TEXT, ENDLESS | {"model": "first"}, ann),
            server.open(TEXT, ENDLESS | {"model": "second"}, ann),
        ):
            assert server.call(TEXT, SHORT, headers=bob)[0] == 200
        server.await_idle()
        with server.open(TEXT, ENDLESS | {"model": "first", "service_tier": "flex"}, ann):
            assert server.call(TEXT, SHORT, headers=bob)[0] == 200
            progress = partial(server.metric, "vllm:generation_tokens_total", model_name="first")
            so_far = progress()
            wait_for(lambda: progress() > so_far)
        metrics = server.open("/metrics", None, bearer("ops")).read().decode()
        assert 'key_requests_total{key="bob",model_name="second"} 3.0' in metrics
        assert 'key_requests_total{key="ann",model_name="first"} 2.0' in metrics
