from types import SimpleNamespace

import pytest
import torch

from tests.routing_ties import acceptable_logprobs


@pytest.mark.parametrize(("gap", "choices"), [(1e-6, [[0, 1], [0, 2]]), (1e-3, [[0, 1]])])
def test_only_a_near_tie_may_go_either_way(gap, choices):
    def model(tokens):
        experts = torch.tensor([[3, 1, 1 - gap, 0]]).topk(2).indices
        return SimpleNamespace(logits=torch.zeros(1, 4).scatter(1, experts, 9)[None])

    found = [(logprobs[0] > -1).nonzero() for logprobs in acceptable_logprobs(model, [0])]
    assert [experts.flatten().tolist() for experts in found] == choices
