"""A keys file over several models: who sees which, and who may change them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.multi_model.conftest import delete, put, report, serve
from tests.servers import wait_for

ADMIN = {"headers": {"Authorization": "Bearer admin-secret-0123456789"}}
TEAM = {"headers": {"Authorization": "Bearer team-secret-0123456789"}}
POOR = {"headers": {"Authorization": "Bearer poor-secret-0123456789"}}
METRICS = {"headers": {"Authorization": "Bearer metrics-secret-0123456789"}}


@pytest.fixture(scope="module")
def server(known, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    keys = [
        {"name": "admin", "key": "admin-secret-0123456789", "admin": True},
        {"name": "team", "key": "team-secret-0123456789", "models": ["open", "team-*"]},
        {"name": "metrics", "key": "metrics-secret-0123456789", "admin": True, "models": []},
        {"name": "poor", "key": "poor-secret-0123456789", "tokens-per-minute": 1},
    ]
    (folder / "keys.yaml").write_text(yaml.safe_dump({"keys": keys}))
    models = {"hidden": (known[0].folder, {"on-demand": True}), "open": known[1].folder}
    flags = {"keys-file": str(folder / "keys.yaml"), "server-dev-mode": True, "enable-lora": True}
    with serve(folder, models, **flags) as server:
        yield server.ready()


def test_a_model_that_a_key_may_not_use_looks_unserved_and_is_not_loaded_for_it(server):
    status, body = server.call("/v1/completions", {"model": "hidden", "prompt": "x"}, **TEAM)
    assert status == 404 and body["error"]["message"].endswith("Use 'open'.")
    assert server.call("/v1/completions", {"prompt": "x"}, **TEAM)[1]["model"] == "open"
    assert [card["id"] for card in server.call("/v1/models", **TEAM)[1]["data"]] == ["open"]
    assert [each["name"] for each in server.call("/health", **TEAM)[1]["models"]] == ["open"]
    for path in ("/v1/models/hidden", "/health?model=hidden", "/tokenizer_info?model=hidden"):
        assert server.call(path, **TEAM)[0] == 404
    assert "models" not in server.call("/health")[1]
    assert server.call("/health?model=open")[0] == 401
    assert report(server, "hidden", **ADMIN)["loads"] == 0


def test_only_an_administrator_changes_models(server, known):
    flags = {"model": str(known[2].folder), "on-demand": True}
    assert put(server, "new", flags, **TEAM)[0] == delete(server, "open", **TEAM)[0] == 403
    assert put(server, "new", flags, **ADMIN)[1]["status"] == "unloaded"
    assert delete(server, "new", **ADMIN)[0] == 200


def test_an_administrator_changes_only_the_models_that_it_may_use(server, known):
    flags = {"model": str(known[2].folder)}
    assert put(server, "open", flags, **METRICS)[0] == delete(server, "open", **METRICS)[0] == 403
    assert put(server, "new", flags, **METRICS)[0] == 403
    adapter = {"lora_name": "new", "lora_path": "/no/such/folder"}
    assert server.call("/v1/load_lora_adapter", adapter, **METRICS)[0] == 403


def test_a_refused_administrative_call_loads_no_model(server, known):
    flags = {"model": str(known[2].folder), "on-demand": True}
    assert put(server, "team-a", flags, **ADMIN)[0] == 200
    for path in ("/pause", "/reset_prefix_cache"):
        assert server.call(f"{path}?model=team-a", b"", **TEAM)[0] == 403
    assert report(server, "team-a", **ADMIN)["status"] == "unloaded"
    assert delete(server, "team-a", **ADMIN)[0] == 200


def test_a_key_that_has_no_tokens_left_loads_no_model(server):
    body = {"prompt": [1] * 100, "max_tokens": 1}
    assert server.call("/v1/completions", body | {"model": "open"}, **POOR)[0] == 200
    status, reply = server.call("/v1/completions", body | {"model": "hidden"}, **POOR)
    assert status == 429 and "It has 0 left." in reply["error"]["message"]
    assert report(server, "hidden", **ADMIN)["loads"] == 0


def test_a_model_that_is_removed_while_it_sleeps_finishes_its_requests(server, known):
    assert put(server, "leaving", {"model": str(known[2].folder)}, **ADMIN)[0] == 200
    assert server.call("/sleep?model=leaving", b"", **ADMIN)[0] == 200
    body = {"model": "leaving", "prompt": "x", "max_tokens": 1}
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(server.call, "/v1/completions", body, **ADMIN)
        wait_for(lambda: server.metric("vllm:num_requests_waiting", model_name="leaving"))
        assert delete(server, "leaving", **ADMIN)[0] == 200
        assert asked.result()[0] == 200
    server.await_log(r"\[leaving\] Unloaded")
