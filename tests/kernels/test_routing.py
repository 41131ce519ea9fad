"""Each family's published routing, against its router in transformers."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from aioinfer.specs.mlp import Routing
from tests.kernels.backends import DEVICE, on


def sigmoid(top_k, scale=1.0, groups=1, top_groups=1):
    return Routing(
        top_k=top_k, scoring="sigmoid", groups=groups, top_groups=top_groups, scale=scale
    )


ROUTERS = {
    "mixtral": ("mixtral.MixtralTopKRouter", 8, Routing(top_k=2)),
    "qwen2": ("qwen2_moe.Qwen2MoeTopKRouter", 60, Routing(top_k=4, renormalize=False)),
    "qwen3-next": ("qwen3_next.Qwen3NextTopKRouter", 512, Routing(top_k=10)),
    "gpt-oss": ("gpt_oss.GptOssTopKRouter", 128, Routing(top_k=4)),
    "deepseek-v2": (
        "deepseek_v2.DeepseekV2TopkRouter",
        160,
        Routing(top_k=6, renormalize=False, groups=8, top_groups=3, scale=16.0),
    ),
    "deepseek-v3": ("deepseek_v3.DeepseekV3TopkRouter", 256, sigmoid(8, 2.5, 8, 4)),
    "uneven-groups": ("deepseek_v3.DeepseekV3TopkRouter", 15, sigmoid(4, 2.5, 3, 2)),
    "kimi-k2": ("deepseek_v3.DeepseekV3TopkRouter", 384, sigmoid(8, 2.827)),
    "glm-4.5": ("glm4_moe.Glm4MoeTopkRouter", 160, sigmoid(8, 2.5)),
    "minimax-m2": ("minimax_m2.MiniMaxM2TopKRouter", 256, sigmoid(8)),
    "nemotron-h": ("nemotron_h.NemotronHTopkRouter", 128, sigmoid(6, 2.5)),
    "gemma-4": ("gemma4.Gemma4TextRouter", 128, Routing(top_k=8)),
}


def router_of(path, count, routing):
    family, name = path.split(".")
    config = SimpleNamespace(
        hidden_size=16,
        rms_norm_eps=1e-6,
        num_experts=count,
        num_local_experts=count,
        num_experts_per_tok=routing.top_k,
        top_k_experts=routing.top_k,
        norm_topk_prob=routing.renormalize,
        n_group=routing.groups,
        topk_group=routing.top_groups,
        topk_method="group_limited_greedy",
        routed_scaling_factor=routing.scale,
    )
    router = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name)(config)
    for tensor in router.state_dict().values():
        tensor.normal_(std=0.5)
    return router


@on("reference", "sm_90-float32", "sm_80-float32")
@pytest.mark.parametrize("name", ROUTERS)
@torch.no_grad()
def test_route_equals_transformers(kernels, name):
    torch.manual_seed(0)
    path, count, routing = ROUTERS[name]
    router, x = router_of(path, count, routing), torch.randn(6, 16)
    bias = getattr(router, "e_score_correction_bias", None)
    if name == "minimax-m2":  # its bias belongs to the layer
        logits, weights, ids = router(x, bias := torch.randn(count) / 2)
    else:
        logits, weights, ids = router(x)
    if name == "gemma-4":  # which returns probabilities
        logits = logits.log()

    vectors = bias, getattr(router, "per_expert_scale", None)
    found_ids, found = kernels.route(
        logits.to(DEVICE), routing, *(None if v is None else v.to(DEVICE) for v in vectors)
    )
    assert (found_ids.dtype, found.dtype) == (torch.int32, torch.float32)
    by_expert = torch.full((len(x), count), 100.0)
    torch.testing.assert_close(
        by_expert.scatter(1, found_ids.cpu().long(), found.cpu()),
        by_expert.scatter(1, ids, weights),
    )


@on("sm_90", "sm_80", "sm_100")
@pytest.mark.parametrize("routing", [Routing(top_k=3), sigmoid(3, groups=3, top_groups=1)])
def test_broken_logits_still_give_distinct_experts_that_exist(kernels, dtype, routing):
    logits = torch.randn(4, 9, dtype=dtype, device=DEVICE)
    logits[0], logits[1], logits[2, 1], logits[3, 4] = torch.nan, -torch.inf, torch.inf, torch.nan
    ids, _ = kernels.route(logits, routing, torch.zeros(9, device=DEVICE))
    assert all(len(set(line) & set(range(9))) == 3 for line in ids.tolist())


@on("reference", "sm_90-float32")
@pytest.mark.parametrize("assigned", [None, [[7, 0, 3], [2, 2, 8], [5, 5, 5]]])
def test_sqrtsoftplus_and_hash_routing(kernels, assigned):
    """Very negative logits still have a ratio. A pruned model's table may repeat an expert."""
    logits = torch.linspace(-4, 4, 9).roll(2) + torch.tensor([[0], [-20], [25]])
    scores = logits.double().exp().log1p().sqrt()
    ids = scores.topk(3).indices if assigned is None else torch.tensor(assigned)
    expected = torch.zeros_like(scores).scatter_add(1, ids, scores.gather(1, ids))
    expected *= 1.5 / expected.sum(1, keepdim=True)

    routing = Routing(top_k=3, scoring="sqrtsoftplus", scale=1.5)
    table = None if assigned is None else ids.to(DEVICE, torch.int32)
    found_ids, weights = kernels.route(logits.to(DEVICE), routing, None, None, table)
    assert all(len(set(line)) == 3 for line in found_ids.tolist())
    found = torch.zeros(3, 9).scatter(1, found_ids.cpu().long(), weights.cpu())
    torch.testing.assert_close(found, expected.float())
