"""Adapters that PEFT saved: each means what it does there, or is refused with the reason."""

import copy
import hashlib
import os
import re
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BertConfig, BertForSequenceClassification

from aioinfer.checkpoint.adapter import read_adapter
from aioinfer.errors import ConfigError
from tests.checkpoint.folders import edit_json, load
from tests.multimodal.making import SeeingModel
from tests.multimodal.watching import WatchingModel

CONFIG, WEIGHTS, PICKLED = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
DOWN, UP = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


@pytest.fixture(scope="module")
def model(originals):
    return AutoModelForCausalLM.from_pretrained(originals / "single")


@pytest.fixture(scope="module")
def projections(originals):
    return load(originals / "single")[0].projections


@pytest.fixture
def folder(model, tmp_path):
    train(model, tmp_path / "adapter")
    return tmp_path / "adapter"


def train(model, folder, pickled=False, **settings):
    settings = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"]} | settings
    adapted = get_peft_model(copy.deepcopy(model), LoraConfig(**settings))
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(weight)
    adapted.save_pretrained(folder, safe_serialization=not pickled)
    return adapted


def assert_same_change(adapter, adapted, backbone):
    tensors = (torch.load if adapter.file.endswith(".bin") else load_file)(adapter.file)
    assert sum(isinstance(each, LoraLayer) for each in adapted.modules()) == len(adapter.pairs)
    for name, pair in adapter.pairs.items():
        expected = backbone.get_submodule(name).get_delta_weight("default")
        torch.testing.assert_close(pair.scale * tensors[pair.up] @ tensors[pair.down], expected)


def refusal(folder, projections, max_rank=16):
    with pytest.raises(ConfigError) as caught:
        read_adapter(folder, projections, max_rank)
    assert str(folder.absolute()) in str(caught.value)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("settings", "rank"),
    [
        ({"task_type": "CAUSAL_LM", "target_modules": "all-linear"}, 4),
        ({"pickled": True}, 4),
        ({"use_rslora": True, "rank_pattern": {"down_proj": 9}}, 9),
        ({"rank_pattern": {"^model.layers.1.self_attn.q_proj": 2, "proj": 7}}, 4),
        ({"alpha_pattern": {r"layers\.[01]\.mlp\.\w+": 1.5, "q_proj|down_proj": 32}}, 4),
        ({"rank_pattern": {r"\d{1,2}.self_attn.*": 1}, "layers_to_transform": [1]}, 4),
        ({"init_lora_weights": "gaussian", "lora_dropout": 0.1, "bias": "all"}, 4),
        ({"init_lora_weights": "orthogonal"}, 4),
    ],
)
def test_an_adapter_changes_the_weights_as_in_peft(model, projections, tmp_path, settings, rank):
    adapted = train(model, tmp_path, **settings)
    adapter = read_adapter(tmp_path, projections, rank)
    assert_same_change(adapter, adapted, adapted.get_base_model().model)
    assert adapter.sha256 == hashlib.sha256(Path(adapter.file).read_bytes()).hexdigest()
    assert (adapter.rank, adapter.on_backbone) == (rank, False)


@pytest.mark.parametrize("task", ["FEATURE_EXTRACTION", None])
def test_one_trained_on_the_backbone_maps_onto_the_chat_model(model, projections, tmp_path, task):
    adapted = train(model.model, tmp_path, task_type=task, alpha_pattern={"^layers.0.*": 1})
    adapter = read_adapter(tmp_path, projections, 16)
    assert_same_change(adapter, adapted, adapted.get_base_model())
    assert adapter.on_backbone


def test_an_encoders_adapter(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=9, num_hidden_layers=1, **sizes))
    model.save_pretrained(tmp_path)
    projections = load(tmp_path)[0].projections
    adapted = train(model, tmp_path / "a", target_modules=r".*encoder.*(query|key|value|dense)")
    adapter = read_adapter(tmp_path / "a", projections, 4)
    assert adapter.pairs.keys() == projections.keys()
    assert_same_change(adapter, adapted, adapted.get_base_model().bert)
    train(model, tmp_path / "b", target_modules=["dense"])
    assert "pooler.dense" in refusal(tmp_path / "b", projections)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"target_modules": ["q_proj", "embed_tokens"]}, "cannot change the embeddings"),
        ({"target_modules": ["q_proj", "lm_head"]}, "cannot change the head"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"use_dora": True}, "DoRA"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "'pissa', which changes the base model"),
        ({"init_lora_weights": "olora"}, "'olora', which changes the base model"),
        ({"alora_invocation_tokens": [1], "task_type": "CAUSAL_LM"}, "activated LoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer replication"),
        ({"rank_pattern": {"q_proj": 17}}, "rank 17, and --max-lora-rank is 16"),
    ],
)
def test_what_is_more_than_lora(model, projections, tmp_path, settings, words):
    train(model, tmp_path, **settings)
    assert words in refusal(tmp_path, projections)


def test_another_kind_of_adapter(model, projections, tmp_path):
    get_peft_model(copy.deepcopy(model), IA3Config()).save_pretrained(tmp_path)
    assert "peft_type is 'IA3'" in refusal(tmp_path, projections)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"r": 8}, "gives it rank 8"),
        ({"r": 0}, "$.r"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"lora_alpha": "nan"}, "lora_alpha"),
        ({"use_next_years_variant": True}, "use_next_years_variant"),
        ({"notes": "x" * 2**20}, "larger than"),
        ({"rank_pattern": {"(": 4}}, "not a regular expression"),
        ({"rank_pattern": {"(" * 2000 + ")" * 2000: 4}}, "nested too deeply"),
        ({"alpha_pattern": {r"(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)\3\4\5\9\d": 4}}, "takes too long"),
        ({"alpha_pattern": {"((a{999}){999}){999}": 4}}, "repeats too much"),
        ({"alpha_pattern": {"(" * 40 + "a" + ")+" * 40: 4}}, "repeats too much"),
    ],
)
def test_a_bad_config(folder, projections, changes, words):
    edit_json(folder / CONFIG, **changes)
    assert words in refusal(folder, projections)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({UP: None}, "lacks its other half"),
        ({DOWN: torch.zeros(4, 4096)}, "Serve the model that it was trained on"),
        ({DOWN: torch.zeros(0)}, "without gathering"),
        ({DOWN: torch.zeros(4, 4, dtype=torch.int8)}, "must be a float"),
        ({DOWN.replace(".0.", ".31."): torch.zeros(1)}, "no such projection"),
        ({DOWN.replace("model.layers", "layers"): torch.zeros(1)}, "twice"),
        ({f"{QUERY}.base_layer.bias": torch.zeros(1)}, "cannot change biases"),
        ({f"{QUERY}.lora_magnitude_vector": torch.zeros(1)}, "DoRA"),
        ({"base_model.model.model.norm.weight": torch.zeros(1)}, "not a lora_A.weight"),
    ],
)
def test_every_tensor_is_used_or_the_adapter_is_refused(folder, projections, changes, words):
    tensors = {key: value.clone() for key, value in load_file(folder / WEIGHTS).items()} | changes
    save_file({key: value for key, value in tensors.items() if value is not None}, folder / WEIGHTS)
    assert words in refusal(folder, projections)


def test_wrong_paths(folder, projections, monkeypatch):
    monkeypatch.chdir(folder.parent)
    assert "does not exist" in refusal(Path("typo"), projections)
    assert "is not a folder" in refusal(folder / WEIGHTS, projections)
    assert f"Did you mean {folder}?" in refusal(folder.parent, projections)
    assert "too long" in refusal(Path("x" * 300), projections)
    with pytest.raises(ConfigError, match="cannot be the name"):
        read_adapter(Path("a\0b"), projections, 16)
    (folder / WEIGHTS).unlink()
    assert "has neither" in refusal(folder, projections)
    save_file({}, folder / WEIGHTS)
    assert "holds no tensors" in refusal(folder, projections)


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS, PICKLED])
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path, data: os.mkfifo(path), "must be a file"),
        (lambda path, data: path.symlink_to(os.devnull), "must be a file"),
        (lambda path, data: path.symlink_to("gone"), "which is missing"),
        (lambda path, data: path.write_bytes(data[:-30]), "truncated|not valid JSON"),
        (lambda path, data: path.write_bytes(b""), "truncated|not valid JSON"),
        (lambda path, data: path.write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
    ],
)
def test_a_broken_file_is_named(model, projections, tmp_path, name, spoil, words):
    train(model, tmp_path, pickled=name == PICKLED)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).unlink()
    spoil(tmp_path / name, data)
    assert re.search(f"{name} .*({words})", refusal(tmp_path, projections))


def test_a_pickle_runs_no_code_and_holds_only_tensors(folder, projections):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "made"),)

    (folder / WEIGHTS).unlink()
    torch.save({DOWN: MakesFolder()}, folder / PICKLED)
    assert "could run code" in refusal(folder, projections)
    assert not (folder / "made").exists()
    torch.save({"state_dict": {DOWN: torch.zeros(1)}}, folder / PICKLED)
    assert "other than named, dense tensors" in refusal(folder, projections)
    with zipfile.ZipFile(folder / PICKLED, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(1000))
    assert "is compressed" in refusal(folder, projections)


def test_a_config_saved_on_windows_in_a_folder_of_links(folder, projections, tmp_path):
    expected = read_adapter(folder, projections, 4).pairs
    text = (folder / CONFIG).read_text()
    (folder / CONFIG).write_text(text, encoding="utf-16", newline="\r\n")
    links = shutil.copytree(folder, tmp_path / "links", copy_function=os.symlink)
    assert read_adapter(links, projections, 4).pairs == expected


@pytest.mark.parametrize("name", ["smolvlm", "qwen3.5"])
def test_all_linear_on_a_model_that_sees(name, tmp_path):
    model = SeeingModel(tmp_path, name).model
    seeing, blind = (load(tmp_path, language_model_only=x)[0].projections for x in (False, True))
    adapted = train(model, tmp_path / "images", target_modules="all-linear")
    assert "cannot change the vision encoder" in refusal(tmp_path / "images", seeing)
    expected = read_adapter(tmp_path / "images", blind, 4).pairs
    assert expected.keys() == blind.keys()

    for key, weight in adapted.named_parameters():  # Text sends no gradient to the encoder.
        if "lora_B" in key and "text_model" not in key and "language_model" not in key:
            weight.data.zero_()
    for pickled in False, True:
        adapted.save_pretrained(tmp_path / str(pickled), safe_serialization=not pickled)
        assert read_adapter(tmp_path / str(pickled), seeing, 4).pairs == expected


def test_an_adapter_of_the_audio_encoder_needs_audio_off(tmp_path):
    model = WatchingModel(tmp_path, "gemma4-small").model
    hearing, deaf = (
        load(tmp_path, limit_mm_per_prompt={"audio": count})[0].projections for count in (1, 0)
    )
    train(model, tmp_path / "audio", target_modules=".*(language_model.*q_proj|output_proj)")
    assert "cannot change the audio encoder" in refusal(tmp_path / "audio", hearing)
    assert read_adapter(tmp_path / "audio", deaf, 4).pairs
