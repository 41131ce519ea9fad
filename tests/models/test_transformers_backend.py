"""Models that run on transformers' layers, against those layers with their own attention."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, Llama4ForConditionalGeneration
from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP, Olmo2RotaryEmbedding

from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError
from aioinfer.loader.find import find_checkpoint
from aioinfer.models.transformers_backend import attention
from tests import reference
from tests.families import UNPADDED, rope
from tests.models.test_parity import Rig, assert_equal, check_every_way, random_prompts
from tests.servers import Server
from tests.tiny import make_checkpoint

LLAMA4 = UNPADDED | {
    "attention_chunk_size": 24,
    "floor_scale": 10,
    "no_rope_layers": [1, 0],
    "num_local_experts": 4,
    "intermediate_size_mlp": 48,
}
OTHERS = {
    "olmo3": UNPADDED
    | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "granitemoe": {
        "attention_multiplier": 0.1,
        "embedding_multiplier": 3.0,
        "logits_scaling": 6.0,
        "residual_multiplier": 0.22,
        "num_local_experts": 4,
    },
    "llama4_text": LLAMA4,
    "opt": UNPADDED | {"ffn_dim": 96, "word_embed_proj_dim": 64},
}


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("olmo")
    model = make_checkpoint(folder, "olmo2", **UNPADDED)
    model.folder = folder
    return model


def spec_of(folder, **flags):
    return find_checkpoint(Config(model=str(folder), **flags), Progress()).spec


@pytest.mark.parametrize("model_type", OTHERS)
def test_a_model_that_we_lack_equals_itself(tmp_path, caplog, model_type):
    model = make_checkpoint(tmp_path, model_type, **OTHERS[model_type])
    check_every_way(tmp_path, model, random_prompts(1, 17, 16, 33, 40, 3, 29, 70))
    assert "runs on transformers' layers" in caplog.text


def test_a_multimodal_checkpoint_serves_its_language_model(tmp_path):
    text = make_checkpoint(tmp_path / "text", "llama4_text", **LLAMA4)
    sizes = ("hidden_size", "intermediate_size", "projector_input_dim", "projector_output_dim")
    vision = dict.fromkeys(sizes, 32) | {"num_hidden_layers": 1, "vision_output_dim": 32}
    config = AutoConfig.for_model("llama4", text_config=text.config.to_dict(), vision_config=vision)
    whole = Llama4ForConditionalGeneration(config)
    whole.language_model.load_state_dict(text.state_dict())
    whole.save_pretrained(tmp_path, max_shard_size="200KB")
    assert_equal(Rig(tmp_path).run(random_prompts(40), 3), text)


def test_it_is_served(olmo):
    with Server(olmo.folder, "--max-num-batched-tokens", 16) as server:
        [prompt] = random_prompts(40)
        assert server.ready().tokens(prompt, max_tokens=6) == [reference.greedy(olmo, prompt, 6)]
        assert "no CUDA graphs" in server.log


def test_the_flag_chooses_whose_layers_run(tiny, olmo, caplog):
    assert not spec_of(tiny.folder).via_transformers
    assert spec_of(tiny.folder, model_impl="transformers").via_transformers
    with pytest.raises(ConfigError, match="is not known"):
        spec_of(olmo.folder, model_impl="vllm")
    assert not spec_of(
        tiny.folder, model_impl="transformers", tensor_parallel_size=2
    ).via_transformers
    assert "Using aioinfer's layers" in caplog.text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"tensor_parallel_size": 2}, "one rank"),
        ({"enable_lora": True}, "no LoRA"),
        ({"quantization": "fp8"}, "no quantized"),
        ({"max_model_len": 513}, "512 positions"),
    ],
)
def test_what_is_lost_is_refused(olmo, flags, cause):
    with pytest.raises(ConfigError, match=cause):
        spec_of(olmo.folder, **flags)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "mamba"}, "more than keys and values"),
        ({"model_type": "bloom"}, "its code fails"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"model_type": "homemade"}, "own code is never run"),
        ({"model_type": "transformers"}, "is not known"),
        ({"model_type": ["olmo2"]}, "model_type"),
        ({"model_type": "olmo2", "hidden_size": "wide"}, "hidden_size"),
        ({"model_type": "olmo2", "num_hidden_layers": 10**9}, "num_hidden_layers"),
    ],
)
def test_a_config_alone_is_refused(tmp_path, settings, cause):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ConfigError, match=cause):
        spec_of(tmp_path)


def test_a_missing_tensor_is_not_made_up(tmp_path):
    make_checkpoint(tmp_path, "olmo2", **UNPADDED)
    tensors = load_file(path := tmp_path / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, path)
    with pytest.raises(ConfigError, match=r"lacks model\.norm\.weight"):
        Rig(tmp_path)


def test_longrope_ends_where_its_frequencies_would_change(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    settings = rope("longrope", original_max_position_embeddings=64, **factors)
    model = make_checkpoint(tmp_path, "olmo2", AutoModelForCausalLM, **UNPADDED | settings)
    rig = Rig(tmp_path)
    assert rig.runner.limits.max_length == 64
    assert_equal(rig.run(random_prompts(60, 5), 3), model)


def mixes_tokens(self, x, forward=Olmo2MLP.forward):
    return forward(self, x + 1e-3 * x.roll(1, 1))


def counts_for_itself(self, x, position_ids, forward=Olmo2RotaryEmbedding.forward):
    return forward(self, x, torch.arange(x.shape[1])[None])


def scales_wrongly(self, *arguments, call=attention.PagedAttention.__call__):
    return call(self, *arguments) * torch.linspace(0.9, 1.1, 16)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "cause"),
    [
        (Olmo2MLP, "forward", mixes_tokens, "mixes tokens"),
        (Olmo2RotaryEmbedding, "forward", counts_for_itself, "differ from the model's own"),
        (attention.PagedAttention, "__call__", scales_wrongly, "differ from the model's own"),
    ],
)
def test_a_model_that_would_be_wrong_is_refused(olmo, monkeypatch, owner, name, fault, cause):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(ConfigError, match=cause):
        Rig(olmo.folder)
