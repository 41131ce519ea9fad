"""The batch-invariant all-reduce, over ranks that are threads."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from aioinfer.distributed.ordered import all_reduce_in_order

RANKS = 3


@pytest.mark.parametrize("rows", [1, 7, 1001])  # the last is large, and needs padding
def test_each_value_is_the_sum_in_rank_order(rows, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    parts = torch.randn(RANKS, rows, 400, generator=torch.Generator().manual_seed(0))
    store = dist.HashStore()

    def reduce(rank):
        group = dist.ProcessGroupGloo(store, rank, RANKS, timedelta(seconds=300))
        x = parts[rank].clone()
        all_reduce_in_order(
            x,
            RANKS,
            lambda output, own: group._allgather_base(output, own).wait(),
            lambda output, own: group.alltoall_base(output, own, [], []).wait(),
        )
        return x, group  # a group that ends early would close its peers' connections

    with ThreadPoolExecutor(RANKS) as pool:
        for found, _ in list(pool.map(reduce, range(RANKS))):
            assert found.equal((parts[0] + parts[1]) + parts[2])
