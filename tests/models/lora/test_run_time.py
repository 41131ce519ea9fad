"""Adapters that come and go over HTTP."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from tests import reference
from tests.lifecycle.faults import inject
from tests.models.lora.making import make_adapter
from tests.servers import Server, wait_for
from tests.tiny import BOS, EOS

PROMPT = list(range(40))
HOLD_READS = """
from aioinfer.layers.lora import AdapterTable

@before(AdapterTable, "lay_out")
def hold(table, adapter, *_):
    gate = adapter.file + ".hold"
    while RANK == 1 and os.path.exists(gate):
        open(gate + ".reached", "w").close()
        time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def replies(tiny, root):
    """What the adapters `a` and `b` in the root make of the prompt."""
    models = {name: make_adapter(tiny, root / name, ord(name)) for name in "ab"}
    return {name: reference.greedy(model, PROMPT, 60) for name, model in models.items()}


@pytest.fixture(scope="module")
def server(tiny, root, replies, tmp_path_factory):
    flags = f"-tp 2 --dtype float32 --max-loras 2 --allow-runtime-lora --lora-root {root}"
    env = inject(tmp_path_factory.mktemp("faults"), HOLD_READS)
    with Server(tiny.folder, "--served-model-name", "tiny", *flags.split(), env=env) as server:
        yield server.ready()
        server.await_idle()
        assert "Traceback" not in server.log


def change(server, verb, name, path=None, **fields):
    body = {"lora_name": name, "lora_path": path and str(path), **fields}
    with server.open(f"/v1/{verb}_lora_adapter", body) as response:
        return response.status, response.read().decode()


def listed(server):
    return [card["id"] for card in server.call("/v1/models")[1]["data"]]


def test_load_serve_and_unload(server, replies, root):
    assert change(server, "load", "é/1", "a") == (
        200,
        "Success: LoRA adapter 'é/1' added successfully.",
    )
    assert server.client().models.retrieve("é/1").root == str(root / "a")
    assert server.tokens(PROMPT, model="é/1") == [replies["a"][:16]]
    for name in "é/1", "tiny", "a\nb":
        assert change(server, "load", name, "b")[0] == 400
    assert change(server, "load", "é/1", "b", load_inplace=True)[0] == 200
    assert server.tokens(PROMPT, model="é/1") == [replies["b"][:16]]
    assert [change(server, "unload", "é/1")[0] for _ in range(2)] == [200, 404]
    assert server.call("/v1/completions", {"prompt": "a", "model": "é/1"})[0] == 404


def test_a_wrong_path_is_refused_and_never_listed(server, root, tmp_path):
    shutil.copytree(root / "a", tmp_path / "outside")
    (root / "link").symlink_to(tmp_path / "outside")
    (root / "links").mkdir()
    for file in (tmp_path / "outside").iterdir():
        (root / "links" / file.name).symlink_to(file)
    for path, complaint in [
        ("owner/adapter", str(root / "owner/adapter")),
        (tmp_path / "outside", "--lora-root"),
        (f"../{tmp_path.name}/outside", "--lora-root"),
        ("link", "--lora-root"),
        ("links", "--lora-root"),
        ("x" * 4000, str(root)),
    ]:
        status, text = change(server, "load", "wrong", path)
        assert status == 400 and complaint in text, text
    assert "wrong" not in listed(server)


def test_what_one_rank_refuses_is_loaded_on_none(server, root, replies):
    shutil.copytree(root / "a", root / "broken")
    tensors = load_file(root / "a/adapter_model.safetensors")
    tensors["base_model.model.model.layers.3.mlp.up_proj.lora_B.weight"][-1] = torch.nan
    save_file(tensors, root / "broken/adapter_model.safetensors")
    status, text = change(server, "load", "broken", "broken")
    assert status == 400 and "layers.3.mlp.up_proj" in text and "not finite" in text
    assert "broken" not in listed(server) and server.call("/health")[0] == 200


@pytest.mark.parametrize("rewritten", [False, True])
def test_a_slow_load_stalls_nothing_and_answers_only_when_done(server, root, replies, rewritten):
    name = f"slow-{rewritten}"
    file = shutil.copytree(root / "a", root / name) / "adapter_model.safetensors"
    gate = file.with_suffix(".safetensors.hold")
    gate.touch()
    with ThreadPoolExecutor() as pool:
        load = pool.submit(change, server, "load", name, name)
        wait_for(gate.with_suffix(".hold.reached").exists)
        assert len(server.tokens(PROMPT)[0]) == 16
        assert not load.done() and name not in listed(server)
        if rewritten:
            shutil.copy(root / "b" / file.name, file)
        gate.unlink()
        assert load.result()[0] == (400 if rewritten else 200)
    if not rewritten:
        shutil.rmtree(root / name)
        assert server.tokens(PROMPT, model=name) == [replies["a"][:16]]


def test_other_weights_under_the_same_name_and_path_find_no_stale_cache(server, root, replies):
    """Weights that come back find their own blocks, since the cache knows them by content."""
    for source, cached_at_first in ("a", 0), ("b", 0), ("a", 32):
        shutil.copytree(root / source, root / "same", dirs_exist_ok=True)
        assert change(server, "load", "same", "same")[0] == 200
        for cached in cached_at_first, 32:
            reply = server.complete(PROMPT, model="same", ignore_eos=True, cache_salt="same")
            assert reply["choices"][0]["token_ids"] == replies[source][:16]
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        assert change(server, "unload", "same")[0] == 200


def test_unloads_race_aborts_and_running_requests_keep_their_weights(server, replies):
    body = {"prompt": PROMPT, "n": 2, "temperature": 0, "max_tokens": 60, "ignore_eos": True}

    def client(seed):
        rng, name = random.Random(seed), f"racing-{seed}"
        for source in "aba":
            assert change(server, "load", name, source)[0] == 200
            with closing(server.stream(model=name, return_token_ids=True, **body)) as stream:
                chunks = [next(stream)]
                assert change(server, "unload", name)[0] == 200
                if rng.random() < 0.4:
                    continue
                choices = [chunk["choices"][0] for chunk in [*chunks, *stream]]
            for index in 0, 1:
                own = [token for c in choices if c["index"] == index for token in c["token_ids"]]
                assert own == replies[source]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(client, range(4)))


def test_gateways_can_see_which_adapters_run(server):
    change(server, "load", "busy", "a")
    with closing(
        server.stream(model="busy", prompt="a", max_tokens=9999, ignore_eos=True)
    ) as stream:
        next(stream)
        assert server.metric("vllm:lora_requests_info", running_lora_adapters="busy", max_lora="2")


def test_an_adapter_of_the_bare_backbone_embeds_on_the_chat_model(server, tiny, root):
    backbone = AutoModel.from_pretrained(tiny.folder)
    model = make_adapter(backbone, root / "e5", task_type="FEATURE_EXTRACTION", r=16)
    assert change(server, "load", "e5", "e5")[0] == 200
    for fields, text in ({}, b"query: cats"), ({"truncate_prompt_tokens": 7}, b"query"):
        _, reply = server.call("/v1/embeddings", {"model": "e5", "input": "query: cats", **fields})
        with torch.no_grad():
            last = model(torch.tensor([[BOS, *text, EOS]])).last_hidden_state[0, -1]
        assert reply["data"][0]["embedding"] == pytest.approx(
            (last / last.norm()).tolist(), abs=1e-4
        )


def test_adapters_come_back_on_the_same_port_after_sigkill(tiny, root, replies, tmp_path):
    state, gone = tmp_path / "state.json", shutil.copytree(root / "b", tmp_path / "gone")
    flags = [tiny.folder, "--dtype", "float32", "--enable-lora", "--lora-state", state]
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    with Server(*flags, env=env) as first:
        port = first.ready().port
        for name, path in [("kept", root / "a"), ("dropped", root / "b"), ("gone", gone)]:
            assert change(first, "load", name, path)[0] == 200
        assert change(first, "load", "wrong", "nowhere")[0] == 400
        assert change(first, "unload", "dropped")[0] == 200
        still_open = first.open("/v1/completions", {"prompt": "a", "stream": True})
    shutil.rmtree(gone)
    with still_open, Server(*flags, env=env, port=port) as second:
        assert listed(second.ready())[1:] == ["kept"]
        assert second.tokens(PROMPT, model="kept") == [replies["a"][:16]]
        assert "'gone'" in second.log
        assert json.loads(state.read_text()) == {
            "version": 1,
            "adapters": {"kept": str(root / "a"), "gone": str(gone)},
        }
        state.with_name(f".{state.name}.new").mkdir()  # so that the file cannot be replaced
        assert change(second, "load", "unsaved", root / "b")[0] == 503
        assert "unsaved" not in listed(second)


@pytest.mark.parametrize(("name", "complaint"), [("bad.json", "Fix it"), ("no/such", "be written")])
def test_a_bad_state_file_is_refused_before_weights_are_loaded(tiny, tmp_path, name, complaint):
    (tmp_path / "bad.json").write_text('{"version": 2}')
    with Server(tiny.folder, "--allow-runtime-lora", "--lora-state", tmp_path / name) as server:
        assert server.wait() == 78
        assert complaint in server.log and "KV cache" not in server.log
