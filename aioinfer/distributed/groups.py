"""Process groups that belong to one model.

torch's default group is left alone, because an application that embeds a model, such as a trainer,
may have one of its own. These groups are in none of torch's tables, so a collective must be given
its group, and a peer must be named by its rank within that group.
"""

import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed import PrefixStore, ProcessGroup, Store  # type: ignore[attr-defined]

from aioinfer.machine.device import Device

NO_TIMEOUT = timedelta(days=20)
"""The leader's watchdog holds the deadlines: it sees what torch cannot, and knows whom to blame."""


class ProcessGroups:
    """One rank's groups, which it leaves all at once."""

    def __init__(self, store: Store, device: Device, rank: int) -> None:
        self._store = store
        self._device = device
        self._rank = rank
        self._groups: list[ProcessGroup] = []
        self._registered: set[Any] = set()

    def join(self, ranks: Sequence[int], purpose: str) -> ProcessGroup:
        """Only the given ranks call this method. With gloo, it blocks until all of them have."""
        name: Any = f"aioinfer_{purpose}_{ranks[0]}"
        store = PrefixStore(f"{name}/", self._store)
        rank = ranks.index(self._rank)
        backend: c10d.Backend
        if self._device.backend == "nccl":
            kind = ProcessGroup.BackendType.NCCL
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = NO_TIMEOUT
            options.global_ranks_in_group = list(ranks)
            options.group_name = name
            backend = dist.ProcessGroupNCCL(store, rank, len(ranks), options)
        else:
            kind = ProcessGroup.BackendType.GLOO
            backend = c10d.ProcessGroupGloo(store, rank, len(ranks), NO_TIMEOUT)
        group = ProcessGroup(store, rank, len(ranks))
        group._set_default_backend(kind)
        group._register_backend(torch.device(self._device.id.type), kind, backend)
        group._set_group_name(name)
        self._groups.append(group)
        return group

    def register(self, group: ProcessGroup) -> str:
        """Return a name by which torch's symmetric-memory operators can look the group up."""
        if group.group_name not in self._registered:
            c10d._register_process_group(group.group_name, group)
            self._registered.add(group.group_name)
        return group.group_name

    def leave(self) -> None:
        """Under NCCL this is an abort, which also ends the kernels that wait for dead peers."""
        if self._device.backend == "nccl":
            _abort_together(self._groups)
        else:
            for group in self._groups:
                group.shutdown()
        while self._registered:
            c10d._unregister_process_group(self._registered.pop())
        self._groups.clear()


def _abort_together(groups: list[ProcessGroup]) -> None:
    """Abort each group on a thread of its own.

    An abort ends its own communicator's kernels at once, but returns only when the device is idle
    and the graphs that hold the communicator are freed. Aborted in turn, the first group would wait
    for a kernel that only a later abort can end.
    """
    threads = [threading.Thread(target=group.abort, daemon=True) for group in groups]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
