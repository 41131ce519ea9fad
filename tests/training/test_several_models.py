"""The training routes on a server of several models."""

import json

import pytest

from tests.lifecycle.faults import inject
from tests.multi_model.conftest import report, serve
from tests.servers import wait_for
from tests.training.making import PROMPT, copy_of, make_versions
from tests.training.test_routes import GENERATE, check, post

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def versions(root):
    return make_versions(root)


@pytest.fixture(scope="module")
def server(root, versions):
    fault = f"""
        from aioinfer.runner.model_runner import ModelRunner
        @before(ModelRunner, "forward")
        def fail_once(*_):
            if os.path.exists(flag := {str(root / "fail")!r}):
                os.unlink(flag)
                raise RuntimeError("planted")
    """
    old = versions[0].folder
    narrow = copy_of(versions[0], root / "narrow")
    settings = {"temperature": 0.1, "top_k": 1, "top_p": 0.1, "min_p": 0.9, "repetition_penalty": 9}
    (narrow / "generation_config.json").write_text(json.dumps(settings))
    models = {"first": narrow, "second": old, "fragile": old, "idle": (old, {"on-demand": True})}
    flags = {"server-dev-mode": True, "weights-root": str(root), "max-restarts": 0}
    flags |= {"allow-runtime-models": True}
    flags |= {"max-model-len": 256, "logprobs-mode": "processed_logprobs"}
    with serve(root, models, inject(root, fault), **flags) as server:
        yield server.ready()


def rollout(name):
    params = {"max_tokens": 3, "logprobs": 0, "seed": 0, "ignore_eos": True}
    return {"model": name, "token_ids": PROMPT, "sampling_params": params}


def serves(server, name, truth, version):
    check(post(server, GENERATE, rollout(name))["choices"][0], {version: truth})


def test_a_rollout_ignores_the_generation_config(server, versions):
    serves(server, "first", versions[0], "default")


def test_an_update_goes_to_the_model_that_its_body_names(server, versions):
    old, new = versions
    post(server, "/update_weights", {"model": "second", "weight_dir": str(new.folder)})
    serves(server, "first", old, "default")
    serves(server, "second", new, "1")
    assert server.call("/update_weights", {"model": "third", "weight_dir": "old"})[0] == 404


def test_asking_whether_a_model_sleeps_does_not_load_it(server):
    assert server.call("/is_sleeping?model=idle")[1] == {"is_sleeping": True}
    assert server.call("/is_sleeping?model=first")[1] == {"is_sleeping": False}
    assert report(server, "idle")["loads"] == 0


def test_a_model_that_is_loaded_afresh_has_its_update_or_does_not_serve(server, root, versions):
    def fail():
        (root / "fail").touch()
        assert server.call(GENERATE, rollout("fragile"))[0] == 503

    old, new = versions
    folder = copy_of(new, root / "step")
    post(server, "/update_weights?model=fragile", {"weight_dir": "step", "weight_version": "new"})
    fail()
    wait_for(lambda: report(server, "fragile")["loads"] == 2)
    serves(server, "fragile", new, "new")

    (folder / "model.safetensors").write_bytes((old.folder / "model.safetensors").read_bytes())
    fail()
    server.await_log("Version 'new' of the weights cannot be loaded again")
    status, reply = server.call(GENERATE, rollout("fragile"))
    assert status == 503 and "have changed" in reply["error"]["message"]
    assert server.call("/v1/models/fragile", method="DELETE")[0] == 200  # which ends its retries
