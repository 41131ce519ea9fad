"""A model's process groups are its own, so an application keeps torch's default group."""

import pytest
import torch
import torch.distributed as dist

import aioinfer
from tests import reference


@pytest.fixture
def default_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr("sys.excepthook", None)  # which torch replaces for good
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


async def test_an_application_with_a_default_group_embeds_several_ranks(tiny, default_group):
    ranks = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    async with aioinfer.open(tiny.folder, dtype="float32", **ranks) as llm:
        reply = await llm.generate([1, 2, 3], max_tokens=8, temperature=0, ignore_eos=True)
        assert reply.choices[0].token_ids == reference.greedy(tiny, [1, 2, 3], 8)
    assert dist.group.WORLD is default_group
    dist.all_reduce(one := torch.ones(1))
    assert one.item() == 1
