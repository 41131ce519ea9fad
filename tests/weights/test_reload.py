"""Checkpoint B, loaded over checkpoint A, gives a fresh start's results for B. Bit for bit."""

import shutil

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForSequenceClassification

from aioinfer.kernels.batch import Batch
from aioinfer.machine.device import Device
from aioinfer.models.registry import FAMILIES as REGISTRY
from tests.families import FAMILIES, UNPADDED
from tests.kernels.driving import Tiny, generate, requests_of
from tests.kernels.replaying import ReplayDevice, at_once
from tests.models.hybrid.making import HYBRIDS, ODD_HYBRIDS, make_hybrid
from tests.models.test_parity import Rig
from tests.multimodal.making import SEEING, SeeingModel, picture
from tests.quantization.exported import MODELS, make_exported
from tests.quantization.models import FORMATS, RICH_FORMATS, make_quantized
from tests.speculation.driving import Recording, prompts_of
from tests.speculation.making import make_eagle_target, make_mtp, write_eagle
from tests.tiny import make_checkpoint
from tests.weights.checkpoints import (
    FLAGS,
    Idle,
    addresses,
    assert_reloads,
    contents,
    erase,
    from_a_stream,
    from_files,
    index_of,
    load_files,
    load_tensors,
    logits,
    read,
    retrained,
    unlisted_tensors,
    write,
)

pytestmark = pytest.mark.offline

# The others differ from one of these only in RoPE, windows or numbers of heads.
SAME_WEIGHTS = {"llama2", "llama-linear", "mistral", "ministral", "phi4-partial"}
SAME_WEIGHTS |= {"qwen2-window", "qwen2-yarn"}
ENCODERS = {
    "bert": {},
    "roberta": {},
    "distilbert": {"hidden_dim": 96},
    "mpnet": {"pad_token_id": 1},
    "nomic_bert": {"num_key_value_heads": 4},
    "modernbert": {"local_attention": 16},
    **({"gte": {}} if "gte" in CONFIG_MAPPING else {}),
}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def make_family(folder, name):
    model_type, settings = FAMILIES[name]
    return make_checkpoint(folder, model_type, **settings)


def add_kv_scales(folder, k_scale, v_scale):
    tensors = read(folder)
    for layer in range(2):
        tensors[f"model.layers.{layer}.self_attn.k_scale"] = torch.tensor(k_scale)
        tensors[f"model.layers.{layer}.self_attn.v_scale"] = torch.tensor(v_scale)
    write(folder, tensors)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in SAME_WEIGHTS])
def test_decoders(name, folder):
    make_family(folder, name)
    assert_reloads(folder)


@pytest.mark.parametrize("name", [*HYBRIDS, *ODD_HYBRIDS])
def test_hybrids(name, folder):
    make_hybrid(folder, name)
    assert_reloads(folder, kv_cache_memory_bytes=1 << 22)


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [("bfloat16", "auto"), ("float16", "auto"), ("float32", "float32"), ("float32", "bfloat16")],
)
def test_every_way_to_keep_matrices(stored, dtype, folder):
    model_type, settings = FAMILIES["qwen2-moe"]
    model = make_checkpoint(folder, model_type, tie_word_embeddings=True, **settings)
    model.to(getattr(torch, stored)).save_pretrained(folder)
    assert_reloads(folder, dtype=dtype)


@pytest.mark.parametrize("format", FORMATS)
def test_quantized_formats(format, folder):
    make_quantized(folder, format, "mixtral" if format in RICH_FORMATS else "llama")
    assert_reloads(folder)


@pytest.mark.parametrize("name", MODELS)
def test_exported_formats(name, folder):
    make_exported(folder, name)
    assert_reloads(folder)


def test_quantizing_while_loading(folder):
    make_family(folder, "deepseek-v3")  # whose kv_b_proj is then dequantized again
    assert_reloads(folder, quantization="fp8")


@pytest.mark.parametrize("format", [None, "fp8-block", "gptq-v1"])
def test_real_weights_over_random_ones(format, folder):
    make_quantized(folder, format) if format else make_family(folder, "mixtral")
    assert_reloads(folder, other=folder, load_format="dummy")


@pytest.mark.parametrize("family", ENCODERS)
def test_encoders_and_classifiers(family, folder):
    settings = {"pad_token_id": 258} | ENCODERS[family]
    make_checkpoint(folder, family, AutoModelForSequenceClassification, **settings)

    @torch.inference_mode()
    def scores(rig):
        model, ints = rig.runner.model, torch.arange(10, dtype=torch.int32)
        batch = Batch(ints[:9], ints[:9], ints[:9], ints[:1], ints[::9].clone(), ints[9:], ints, 1)
        return model.classifier(model.forward([batch], torch.empty(0), [], lambda: None))

    assert_reloads(folder, scores, start=Idle)


@pytest.mark.parametrize("name", SEEING)
def test_vision_encoders(name, folder):
    inputs = SeeingModel(folder, name).inputs([picture(32, 32)])
    inputs |= {"shift": torch.zeros(()), "scale": torch.ones(())}

    @torch.inference_mode()
    def features_and_logits(rig):
        features = rig.runner.model.vision_encoder(inputs, lambda: None)
        return torch.cat([features.flatten(), logits(rig).flatten()])

    assert_reloads(folder, features_and_logits, kv_cache_memory_bytes=1 << 22, max_model_len=512)


@pytest.mark.parametrize(
    ("model_type", "settings", "load_format"),
    [
        ("olmo2", UNPADDED | {"tie_word_embeddings": True}, "auto"),
        ("mixtral", {"num_local_experts": 12}, "auto"),  # transformers renames and stacks experts
        ("mixtral", {"num_local_experts": 3}, "dummy"),
    ],
)
def test_transformers_layers(model_type, settings, load_format, folder):
    make_checkpoint(folder, model_type, **settings)
    flags = {"model_impl": "transformers"}
    sources = (lambda model, other: from_files(model, other, **flags), from_a_stream)
    assert_reloads(folder, sources=sources, load_format=load_format, **flags)


@pytest.mark.parametrize("method", ["deepseek-v3", "qwen3.5", "llama", "original", "draft_model"])
def test_drafters(method, folder, tmp_path):
    drafter = tmp_path / "drafter"
    drafter.mkdir()
    if method in ("llama", "original"):
        make_eagle_target(folder)
        write_eagle(drafter, method)
    elif method == "draft_model":
        make_checkpoint(folder)
        make_checkpoint(drafter, hidden_size=32)
    else:
        make_mtp(folder, method)
    flag = other_flag = {"method": "mtp"}
    if any(drafter.iterdir()):
        flag, other_flag = {"model": str(drafter)}, {"model": str(retrained(drafter))}
    other = retrained(folder)
    driver, fresh = Recording(folder, flag), Recording(other, other_flag)
    model = driver.runner.model
    assert not unlisted_tensors(model)
    erase(model)
    from_files(model, other, speculative_config=other_flag)
    assert contents(model) == contents(fresh.runner.model)
    assert driver.generate(prompts_of(9), 4) == fresh.generate(prompts_of(9), 4)
    assert driver.drafts[0].logits.equal(fresh.drafts[0].logits)

    if flag is not other_flag:  # The drafter and its target can each be loaded alone.
        erase(model)
        load_tensors(model, read(other), Device())
        from_a_stream(model.drafter, tmp_path / "drafter-retrained")
        assert contents(model) == contents(fresh.runner.model)


def test_these_tests_cover_every_kind_of_family():
    tested = [each[0] for each in (FAMILIES | HYBRIDS).values()] + [*ENCODERS]
    tested += ["idefics3", "qwen3_vl", "eagle3", "transformers"]
    tested += ["dflash", "gemma4_assistant"]  # in tests/speculation/test_block_drafters.py
    tested += ["deepseek_v4"]  # in tests/models/deepseek_v4
    tested += ["gemma4_unified", "muse_glimmer", "lfm3_vl"]  # in test_vision_encoders
    tested += ["whisper", "qwen3_asr"]  # in tests/speech
    tested += ["kimi_k3"]  # refused by name
    tested += ["qwen4", "glm5_next"]  # in tests/models/qwen4 and tests/models/hybrid
    assert {type(REGISTRY[each]) for each in tested} == {*map(type, REGISTRY.values())}


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_tapes_see_new_weights_and_kv_scales(family, folder, tmp_path):
    make_checkpoint(folder, family)
    other = retrained(folder)
    add_kv_scales(folder, 1.0, 1.0)
    add_kv_scales(other, 2.0**-8, 2.0**-7)  # so small that the cache saturates without them
    assert_reloads(folder, other=other, kv_cache_dtype="fp8")


def test_a_tape_is_replayed_and_not_recorded_again(folder):
    make_checkpoint(folder)
    rig, other = Rig(folder, **FLAGS), retrained(folder)
    rig.run([[1, 2]], 3)
    from_files(rig.runner.model, other)
    rig.runner.model.layers = None  # so that only a tape can run
    [found], [expected] = (x.run([[1, 2]], 3).values() for x in (rig, Rig(other, **FLAGS)))
    assert found.equal(expected)


def test_captured_graphs_see_new_weights_and_kv_scales(folder):
    make_checkpoint(folder, "qwen3", num_hidden_layers=2)
    other = retrained(folder)
    add_kv_scales(folder, 1.0, 1.0)
    add_kv_scales(other, 2.0**-8, 2.0**-7)
    first, second = Tiny.saved(folder, None), Tiny.saved(other, None)
    settings = {"kv_cache_dtype": "fp8", "max_num_batched_tokens": 2}
    requests = requests_of(2, wanted=3)
    old, expected = (
        generate(each.start(Device(), kernels="torch", **settings), requests)
        for each in (first, second)
    )
    with ReplayDevice().active() as device:
        runner = first.start(device, **settings)
        device.synchronize()
        at_once(load_files)(runner.model, second.index, device)
        runner.model.layers = None  # so that only a graph can run
        assert generate(runner, requests) == expected != old


def test_the_list_names_each_tensors_sources(folder):
    make_quantized(folder, "awq", "mixtral")
    model = Rig(folder, **FLAGS).runner.model
    assert model.parameters.sources.keys() == index_of(folder).keys()
    qkv = "layers.0.self_attn.q_proj.qweight"
    assert {*model.parameters[qkv].sources} == {
        f"layers.0.self_attn.{x}_proj.{y}" for x in "qkv" for y in ("qweight", "qzeros", "scales")
    }
    assert {f"{qkv}:words", f"{qkv}:zeros", f"{qkv}:scales"} <= addresses(model).keys()
    assert not model.parameters["layers.0.self_attn.cos_sin_cache"].sources
    assert len({*addresses(model).values()}) == len(addresses(model))

    hidden = torch.ones(3)
    model.layers.append(lambda: hidden)
    assert [each is hidden for each in unlisted_tensors(model)] == [True]


def test_the_files_can_go_after_a_load(folder):
    make_checkpoint(folder)
    rig, other = Rig(folder, **FLAGS | {"dtype": "float32"}), retrained(folder)
    from_files(rig.runner.model, other)
    expected = logits(rig)
    with (other / "model.safetensors").open("r+b") as file:
        file.write(bytes(file.seek(0, 2) + file.seek(0)))
    shutil.rmtree(other)
    assert logits(rig).equal(expected)
