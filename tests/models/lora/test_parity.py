"""Rows with different adapters, and with none, in the same steps, against PEFT."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from aioinfer.checkpoint.adapter import read_adapter
from aioinfer.errors import ConfigError
from tests import reference
from tests.checkpoint.folders import load
from tests.families import FAMILIES
from tests.models.lora.making import make_adapter
from tests.servers import Server
from tests.tiny import make_checkpoint

KINDS = {
    "plain": {},
    "stabilised": {"r": 16, "use_rslora": True, "lora_alpha": 4},
    "patterns": {
        "rank_pattern": {"k_proj": 3, "1.mlp.up_proj": 12},
        "alpha_pattern": {"o_proj": 5},
    },
    "attention": {"r": 1, "target_modules": ["q_proj", "v_proj"], "layers_to_transform": [0, 2]},
    "pickled": {"as_bin": True, "r": 5, "target_modules": ["down_proj", "gate_proj"]},
}
PROMPTS = [[n, *range(n * 13)] for n in range(4)]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A folder, and the reference for each name. Its sizes divide unevenly."""
    folder = tmp_path_factory.mktemp("family")
    sizes = {"num_hidden_layers": 3, "num_attention_heads": 6, "num_key_value_heads": 3}
    base = make_checkpoint(folder / "base", "qwen2", intermediate_size=67, head_dim=6, **sizes)
    adapted = {
        name: make_adapter(base, folder / name, seed, **settings)
        for seed, (name, settings) in enumerate(KINDS.items())
    }
    return folder, {"base": base} | adapted


@pytest.mark.parametrize("ranks", ["", "-tp 2", "-pp 2", "-tp 4"])
def test_a_mixed_batch_with_fewer_slots_than_adapters_equals_peft(family, ranks):
    folder, models = family
    flags = f"""{ranks} --dtype float32 --max-num-batched-tokens 48 --block-size 4 --max-loras 3
        --max-cpu-loras 3 --served-model-name base --lora-modules"""
    modules = [f"{name}={folder / name}" for name in KINDS]

    def check(name):
        with torch.no_grad():
            last = models[name](torch.tensor(PROMPTS[-1:]), output_hidden_states=True)
        _, reply = server.call("/v1/embeddings", {"model": name, "input": PROMPTS[-1]})
        vector = torch.nn.functional.normalize(last.hidden_states[-1][0, -1], dim=0)
        assert reply["data"][0]["embedding"] == pytest.approx(vector.tolist(), abs=1e-4)

        reply = server.complete(PROMPTS, model=name, max_tokens=12, ignore_eos=True, logprobs=0)
        assert reply["model"] == name
        for prompt, choice in zip(PROMPTS, reply["choices"], strict=True):
            best = reference.logprobs(models[name], prompt + choice["token_ids"][:-1])[-12:].max(1)
            assert choice["token_ids"] == best.indices.tolist()
            logprobs = choice["logprobs"]["token_logprobs"]
            assert logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
        return tuple(choice["token_ids"])

    with Server(folder / "base", *flags.split(), *modules) as server, ThreadPoolExecutor(6) as pool:
        _, listed = server.ready().call("/v1/models")
        assert [(card["id"], card["parent"]) for card in listed["data"]] == [
            (name, None if name == "base" else "base") for name in models
        ]
        assert len(set(pool.map(check, [*models] * 2))) == len(models)
        assert server.call("/v1/unload_lora_adapter", {"lora_name": "plain"})[0] == 403


@pytest.mark.parametrize(
    ("name", "targets", "ranks"),
    [
        ("phi3", "all-linear", "-tp 2"),
        ("gpt2", "all-linear", "-pp 2"),
        ("qwen2-moe", ["q_proj", "o_proj"], "-tp 2 -pp 2"),
    ],
)
def test_stacked_and_transposed_projections_and_those_beside_experts(
    name, targets, ranks, tmp_path
):
    family, settings = FAMILIES[name]
    base = make_checkpoint(tmp_path / "base", family, **settings)
    model = make_adapter(
        base, tmp_path / "a", target_modules=targets, fan_in_fan_out=name == "gpt2"
    )
    flags = [*ranks.split(), "--dtype", "float32", "--lora-modules", f"a={tmp_path / 'a'}"]
    with Server(tmp_path / "base", *flags) as server:
        tokens = server.ready().tokens(PROMPTS, model="a", max_tokens=8)
    assert tokens == [reference.greedy(model, prompt, 8) for prompt in PROMPTS]
    assert tokens != [reference.greedy(base, prompt, 8) for prompt in PROMPTS]


def test_an_adapter_of_a_router_is_refused(tmp_path):
    family, settings = FAMILIES["qwen2-moe"]
    base = make_checkpoint(tmp_path, family, **settings)
    make_adapter(base, tmp_path / "a", target_modules=["shared_expert_gate"])
    with pytest.raises(ConfigError, match="cannot change routers"):
        read_adapter(tmp_path / "a", load(tmp_path)[0].projections, 8)


def test_a_wrong_adapter_is_refused_before_weights_are_loaded(family):
    folder, _ = family
    modules = ["--lora-modules", f"big={folder / 'stabilised'}", "--max-lora-rank", 8]
    with Server(folder / "base", *modules) as server:
        assert server.wait() == 78
        assert "--max-lora-rank" in server.log and "Loading weights" not in server.log
