"""torch's symmetric-memory operators for CPU tensors, under their real schemas and demands."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory

from aioinfer.distributed import probe, symm_mem

SIZES = (1 << 10, 4 << 10)


class Kernels:
    def __init__(self):
        self.calls = []
        self.spoil = lambda out: None
        """Runs on each result."""
        self.clock = 0
        """The probe's nanoseconds, which pass only as the tests say."""
        probe.time = SimpleNamespace(perf_counter_ns=lambda: self.clock)
        self._library = torch.library.Library("symm_mem", "IMPL")
        self._library.impl("one_shot_all_reduce_copy_out", self._one_shot, "CPU")
        self._library.impl("two_shot_all_reduce_out", self._two_shot, "CPU")
        _symmetric_memory.empty = torch.empty
        symm_mem.SIZES = SIZES
        self._all_reduce, dist.all_reduce = dist.all_reduce, self._slow_all_reduce

    def _slow_all_reduce(self, x, *args, **options):
        self.clock += 19_000
        return self._all_reduce(x, *args, **options)

    def _one_shot(self, shared, local, operation, group, out):
        return self._two_shot(shared.copy_(local), operation, group, out)

    def _two_shot(self, shared, operation, group, out):
        assert operation == "sum" and shared.dtype in (torch.bfloat16, torch.float32)
        assert shared.shape == out.shape and shared.is_contiguous() and out.is_contiguous()
        assert shared.untyped_storage().nbytes() == SIZES[-1] and shared.nbytes % 4 == 0
        self.clock += 5_000
        self.calls.append(shared.nbytes)
        self._all_reduce(shared, group=dist.distributed_c10d._resolve_process_group(group))
        self.spoil(out.copy_(shared))
        return out
