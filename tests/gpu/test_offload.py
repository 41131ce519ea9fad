"""Copies on the side stream, beside a main stream that is kept busy."""

import pytest
import torch

from aioinfer.runner.disk.identity import checksums, random_factors
from aioinfer.runner.host_cache import HostCache
from aioinfer.runner.kv_cache import KVCache
from aioinfer.specs.cache import PagedSpec
from aioinfer.specs.messages import Limits, Transfers
from tests.kernels.driving import packed

pytestmark = pytest.mark.gpu


def test_blocks_come_back_as_the_step_before_left_them(device):
    limits = Limits(
        max_length=64,
        max_num_seqs=1,
        max_num_batched_tokens=8,
        block_size=16,
        blocks=512,
        host_pages=512,
    )
    cache = KVCache([PagedSpec((2, 8, 128), "float16")] * 4, limits, device)
    host = HostCache(cache, limits, device, lambda: None)
    stores = packed([(0, block, block) for block in range(512)])
    loads = packed([(0, block, 511 - block) for block in range(512)])
    expected = torch.randn_like(cache.memory)

    torch.cuda._sleep(10**8)  # cycles
    cache.memory.copy_(expected)
    with host.around_copies(Transfers(stores, b"", number=2, pending_transfer_id=2)):
        cache.memory.zero_()
    with host.around_copies(Transfers(b"", loads, number=4, pending_transfer_id=5)):
        pass
    assert torch.equal(cache.memory.view(4, 512, -1), expected.view(4, 512, -1).flip(1))
    assert host.transferred() == 5


def test_the_checksums_of_weights_equal_a_cpus(device):
    generator = torch.Generator().manual_seed(0)
    data = torch.randint(256, (1_000_003,), dtype=torch.uint8, generator=generator)
    expected = checksums(data, random_factors(data.device))
    assert torch.equal(checksums(data.to(device.id), random_factors(device.id)).cpu(), expected)
