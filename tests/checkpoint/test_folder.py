"""Weights in a folder: the layouts that load, and the damage that is named."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from aioinfer.errors import ConfigError
from tests.checkpoint.folders import edit_json, load

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INDEX = "model.safetensors.index.json"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1000\n"


@pytest.fixture
def tensors(originals):
    return load_file(originals / "single/model.safetensors")


def assert_loads(folder, tensors):
    found = {}
    for name, stored in load(folder)[1].items():
        with safe_open(stored.file, "pt") as file:
            found[name] = file.get_tensor(stored.key)
    expected = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def second_shard(folder):
    return sorted(folder.glob("model-*"))[1]


@pytest.mark.parametrize("has_index", [True, False])
def test_shards_beside_other_weights(sharded, tensors, has_index):
    for name in ("consolidated.safetensors", "pytorch_model.bin", "._model.safetensors"):
        (sharded / name).write_bytes(b"never read")
    if not has_index:
        (sharded / INDEX).unlink()
    assert_loads(sharded, tensors)


def test_no_prefix_and_a_leftover_buffer(single, tensors):
    bare = {name.removeprefix("model."): tensor.bfloat16() for name, tensor in tensors.items()}
    buffer = {"layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    save_file(bare | buffer, single / "model.safetensors")
    assert_loads(single, bare)


def test_a_snapshot_of_links_under_home(sharded, tensors, tmp_path, monkeypatch):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for number, path in enumerate(list(sharded.iterdir())):
        path.rename(tmp_path / f"blob{number}")
        (snapshot / path.name).symlink_to(f"../blob{number}")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_loads("~/snapshot/", tensors)

    second_shard(snapshot).resolve().unlink()
    with pytest.raises(ConfigError, match=r"model-00002.* is a link to \.\./blob"):
        load(snapshot)


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_head_under_either_name(single, tensors, names):
    edit_json(single / "config.json", tie_word_embeddings=True)
    del tensors[HEAD]
    stored = {name: tensor for name, tensor in tensors.items() if name != EMBEDDING}
    stored |= {name: tensors[EMBEDDING].clone() for name in names}
    save_file(stored, single / "model.safetensors")
    assert_loads(single, tensors)


@pytest.mark.parametrize("layout", ["single", "sharded"])
def test_a_head_that_is_said_to_be_tied_and_is_not(layout, tensors, request, caplog):
    folder = request.getfixturevalue(layout)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_loads(folder, tensors)
    assert "holds another. Using that one." in caplog.text


def save_with(folder, tensors, names, listed):
    tensors = tensors | {name: torch.ones(3) for name in names}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "a.safetensors")
    if listed:
        weight_map = dict.fromkeys(tensors, "a.safetensors")
        (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "layers.1.self_attn.q_norm.weight",  # Qwen3's weights under Llama's config
        "layers.1.self_attn.q_proj.lora_A.weight",  # an adapter that was never merged
        "layers.1.mlp.down_proj.weight_scale",  # a quantization that the config has lost
        "layers.99.input_layernorm.weight",
    ],
)
def test_a_tensor_that_nothing_reads_is_refused(single, tensors, name, listed):
    save_with(single, tensors, [f"model.{name}"], listed)
    with pytest.raises(ConfigError, match=f"holds {name}, which no layer of this model reads"):
        load(single)


@pytest.mark.parametrize("listed", [False, True])
def test_harmless_leftovers_are_passed_over(single, tensors, listed):
    attention = "rotary_emb.inv_freq", "rotary_emb.cos_cached", "q_proj._extra_state"
    others = "v_head.summary.weight", "model.mm_projector.0.weight", "medusa_head.0.1.weight"
    names = [*(f"model.layers.0.self_attn.{name}" for name in attention), *others]
    save_with(single, tensors, names, listed)
    assert_loads(single, tensors)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: None, "is missing"),
        (lambda data: b"", "is truncated"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: b"<html>Sign in</html>", "is truncated or corrupt"),
        (lambda data: POINTER, "is a Git LFS pointer"),
    ],
)
def test_a_damaged_shard_is_named(sharded, damage, words):
    shard = second_shard(sharded)
    data = damage(shard.read_bytes())
    shard.unlink()
    if data is not None:
        shard.write_bytes(data)
    with pytest.raises(ConfigError, match=f"{shard.name} {words}"):
        load(sharded)


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        (HEAD, None, "lacks lm_head.weight"),
        ("model.layers.1.mlp.up_proj.weight", None, "lacks layers.1.mlp.up_proj.weight"),
        (EMBEDDING, torch.ones(300, 64), r"shape \[300, 64\].*\[259, 64\]"),
        ("model.norm.weight", torch.ones(64, dtype=torch.int8), "norm.weight in .* is I8"),
        ("model.norm.weight", torch.ones(64, dtype=torch.float8_e4m3fn), "is F8_E4M3"),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(64), "q_proj.bias, but config"),
    ],
)
def test_a_wrong_tensor_is_named(single, tensors, name, tensor, words):
    tensors[name] = tensor
    save_file({k: v for k, v in tensors.items() if v is not None}, single / "model.safetensors")
    with pytest.raises(ConfigError, match=words):
        load(single)


def test_two_copies_of_a_tensor(sharded):
    (sharded / INDEX).unlink()
    shutil.copy(second_shard(sharded), sharded / "old.safetensors")
    with pytest.raises(ConfigError, match=r"in both .*old\.safetensors"):
        load(sharded)


@pytest.mark.parametrize("weight_map", [None, {HEAD: 1}, {HEAD: "../x"}, {HEAD: "/x"}])
def test_an_index_may_not_point_elsewhere(sharded, weight_map):
    edit_json(sharded / INDEX, weight_map=weight_map)
    with pytest.raises(ConfigError, match="files in its own folder"):
        load(sharded)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("pytorch_model-00001-of-00002.bin", r"only in pickled \.bin"),
        ("consolidated.safetensors", "own format"),
        ("README.md", "--load-format dummy"),
    ],
)
def test_no_usable_weights(single, name, words):
    (single / "model.safetensors").rename(single / name)
    with pytest.raises(ConfigError, match=words):
        load(single)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("{}/absent", "There is no folder"),
        ("./absent", "There is no folder"),
        ("~no-such-user/model", "There is no folder"),
        ("", "There is no folder"),
        ("{}/single/model.safetensors", "is a file"),
        ("{}", "has no config.json"),
    ],
)
def test_a_wrong_path(single, tmp_path, model, words):
    with pytest.raises(ConfigError, match=words):
        load(model.format(tmp_path))
