"""A keys file over several models: who sees which, and who may change them."""

import pytest
import yaml

from tests.multi_model.conftest import delete, put, report, serve

ADMIN = {"headers": {"Authorization": "Bearer admin-secret-0123456789"}}
TEAM = {"headers": {"Authorization": "Bearer team-secret-0123456789"}}


@pytest.fixture(scope="module")
def server(known, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    keys = [
        {"name": "admin", "key": "admin-secret-0123456789", "admin": True},
        {"name": "team", "key": "team-secret-0123456789", "models": ["open"]},
    ]
    (folder / "keys.yaml").write_text(yaml.safe_dump({"keys": keys}))
    models = {"hidden": (known[0].folder, {"on-demand": True}), "open": known[1].folder}
    with serve(folder, models, **{"keys-file": str(folder / "keys.yaml")}) as server:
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
