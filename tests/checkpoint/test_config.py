"""config.json and generation_config.json, against the models that transformers builds of them."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from aioinfer.config.server import Config
from aioinfer.errors import ConfigError
from aioinfer.loader.memory import Precision
from aioinfer.models.registry import manifest_of
from tests.checkpoint.folders import edit_json, load

LLAMA = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
MIXED = ["sliding_attention", "full_attention", "sliding_attention"]


def checkpoint_of(folder, generation=None, **changes):
    (folder / "config.json").write_text(json.dumps(LLAMA | changes))
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    checkpoint, weights = load(folder, load_format="dummy")
    assert weights is None
    return checkpoint


def reference(folder):
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"attention_bias": True, "head_dim": 32, "tie_word_embeddings": True},
        {"mlp_bias": True, "rms_norm_eps": 1e-5, "num_key_value_heads": 4},
    ],
)
def test_the_manifest_lists_the_parameters_of_transformers(tmp_path, family, changes):
    spec = checkpoint_of(tmp_path, model_type=family, **changes).spec
    model = reference(tmp_path)
    assert {name: each.shapes[0] for name, each in manifest_of(spec).tensors.items()} == {
        name.removeprefix("model."): weight.shape for name, weight in model.named_parameters()
    }
    assert spec.norm_eps == model.model.norm.variance_epsilon
    assert spec.layers[0].scale == model.model.layers[0].self_attn.scaling


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    ("changes", "max_length"),
    [
        ({}, 512),
        ({"rope_theta": 500000, "rope_scaling": None}, 512),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}, 512),
        ({"rope_theta": 5e5, "rope_scaling": LLAMA3}, 512),
        ({"rope_parameters": LLAMA3 | {"rope_theta": 5e5}}, 512),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, 1024),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 512),
        ({"rope_theta": 1e6, "rope_scaling": YARN}, 1024),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4, "attention_factor": 1.5}}, 2048),
    ],
)
def test_rope(tmp_path, family, changes, max_length):
    spec = checkpoint_of(tmp_path, model_type=family, **changes).spec
    rotary = reference(tmp_path).model.rotary_emb
    assert torch.equal(torch.tensor(spec.ropes[0].frequencies), rotary.inv_freq)
    assert spec.ropes[0].amplitude == rotary.attention_scaling
    assert spec.max_length == max_length


@pytest.mark.parametrize(
    ("family", "changes", "windows"),
    [
        ("llama", {}, [None] * 3),
        ("mistral", {}, [8] * 3),
        ("mistral", {"sliding_window": None}, [None] * 3),
        ("mistral", {"layer_types": MIXED}, [8, None, 8]),
        ("qwen2", {"use_sliding_window": False, "max_window_layers": 1}, [None] * 3),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, [None, 8, 8]),
        ("qwen3", {"use_sliding_window": True, "layer_types": MIXED}, [8, None, 8]),
    ],
)
def test_windows(tmp_path, family, changes, windows):
    spec = checkpoint_of(tmp_path, model_type=family, **{"sliding_window": 8} | changes).spec
    assert [layer.window for layer in spec.layers] == windows


@pytest.mark.parametrize(
    ("changes", "dtype"),
    [({}, "float32"), ({"torch_dtype": "bfloat16"}, "bfloat16"), ({"dtype": "float16"}, "float16")],
)
def test_dtype(tmp_path, changes, dtype):
    assert checkpoint_of(tmp_path, **changes).spec.dtype == dtype


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"model_type": "mamba", "architectures": ["MambaForCausalLM"]},
            "MambaForCausalLM.* is not known.*more than keys and values",
        ),
        ({"architectures": ["LlamaForTokenClassification"]}, "TokenClassification"),
        ({"architectures": ["Qwen2ForCausalLM"]}, "with model_type 'llama'"),
        ({"architectures": "LlamaForCausalLM"}, "architectures"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"model_type": "qwen3_next", "is_causal": False}, "only backwards"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "mystery"}}, "'mystery'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor"),
        ({"rope_scaling": {"type": "linear", "factor": None}}, "RoPE"),
        ({"rope_scaling": {"type": "linear", "factor": 1e20}}, "makes no sense"),
        ({"rope_theta": -1}, "rope_theta"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "not a multiple"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"vocab_size": None}, "vocab_size"),
        ({"head_dim": 3}, "head_dim"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 0}, "decoder_sparse_step"),
        ({"model_type": "qwen2_moe", "num_experts": 10**9}, "num_experts"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.2}, "partial_rotary_factor"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, ""),
        ({"model_type": "gemma2", "query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        ({"model_type": "mistral3"}, "text_config"),
        ({"model_type": "gpt2"}, "n_embd"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 3}, "layer_types"),
    ],
)
def test_refusals(tmp_path, changes, words):
    with pytest.raises(ConfigError, match=rf"config\.json .*{words}") as caught:
        checkpoint_of(tmp_path, **changes)
    assert "\n" not in str(caught.value)


def test_googles_gemma_3_leaves_out_what_transformers_defaults_to(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    settings = {"model_type": "gemma3", "torch_dtype": "bfloat16", "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    spec = load(tmp_path, load_format="dummy")[0].spec
    truth = AutoConfig.from_pretrained(tmp_path).text_config
    assert (spec.vocab_size, spec.heads) == (truth.vocab_size, truth.num_attention_heads)
    assert (spec.max_length, spec.dtype, spec.tied_head) == (131072, "bfloat16", True)
    assert [layer.window for layer in spec.layers[:6]] == [1024] * 5 + [None]
    assert [spec.ropes[layer.rope].frequencies[0] for layer in spec.layers[4:6]] == [1, 1 / 8]
    with pytest.raises(ConfigError, match="overflow"):
        Precision.choose(Config(dtype="half"), spec, on_gpu=True)


@pytest.mark.parametrize(
    ("stated", "generation", "expected"),
    [
        (2, None, {2}),
        (2, {"eos_token_id": [7, 9]}, {2, 7, 9}),
        ([0, 3], {"eos_token_id": 4}, {0, 3, 4}),
        (None, {"eos_token_id": None}, set()),
        (-1, {"eos_token_id": [5, 100]}, {5}),
    ],
)
def test_eos(tmp_path, stated, generation, expected):
    assert checkpoint_of(tmp_path, generation, eos_token_id=stated).eos_token_ids == expected


def test_sampling_defaults_are_those_stated(tmp_path):
    stated = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05, "max_new_tokens": 2048}
    generation = stated | {"top_p": None, "do_sample": True, "max_length": 20}
    assert checkpoint_of(tmp_path, generation).sampling_defaults == stated


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", "nan"),
        ("top_p", 1.5),
        ("top_k", 0.5),
        ("min_p", []),
        ("repetition_penalty", 0),
        ("max_new_tokens", 0),
        ("eos_token_id", [[2]]),
    ],
)
def test_a_bad_generation_setting_is_named(tmp_path, name, value):
    with pytest.raises(ConfigError, match=rf"generation_config\.json .*{name}"):
        checkpoint_of(tmp_path, {name: value})


def test_infinity_as_transformers_writes_it(tmp_path):
    expected = checkpoint_of(tmp_path)
    edit_json(tmp_path / "config.json", time_step_limit=[0.0, float("inf")])
    assert "Infinity" in (tmp_path / "config.json").read_text()
    assert load(tmp_path, load_format="dummy")[0] == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    expected = checkpoint_of(tmp_path, {"eos_token_id": [7], "top_p": 0.9})
    for path in tmp_path.iterdir():
        text = json.dumps(json.loads(path.read_text()), indent=2)
        path.write_text(text, encoding=encoding, newline="\r\n")
    assert load(tmp_path, load_format="dummy")[0] == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "not valid JSON"), (b'{\n"a": 1,\n}', "line"), (b"[]", "object"), (b"\xe9{}", "JSON")],
)
def test_a_broken_config_is_named(tmp_path, content, words):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ConfigError, match=rf"config\.json .*{words}"):
        load(tmp_path)
