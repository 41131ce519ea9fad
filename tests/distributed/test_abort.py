"""Leaving a group whose peers are dead, with stand-ins that keep NCCL's rules for an abort."""

import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from aioinfer.base.progress import Progress
from aioinfer.distributed.collectives import Collectives
from aioinfer.distributed.groups import ProcessGroups
from aioinfer.machine.device import Device
from aioinfer.specs.parallel import ParallelState


class Nccl:
    """Each communicator has a kernel that waits for a dead peer.

    An abort ends its communicator's kernel, and returns once the device is idle. torch aborts a
    group's communicators in turn, and a send or a receive makes one for each peer.
    """

    def __init__(self, monkeypatch):
        self.groups = []
        self.hung = False
        self._changed = threading.Condition()
        self._spinning = set()
        monkeypatch.setattr(ProcessGroups, "join", lambda owner, *_: self._join(owner))
        monkeypatch.setattr(dist, "all_reduce", lambda x, op, group: self._launch(group, "all"))
        monkeypatch.setattr(
            dist, "send", lambda x, group, group_dst: self._launch(group, group_dst)
        )

    def _join(self, owner):
        group = SimpleNamespace(communicators=[])
        group.abort = lambda: [self._abort(each) for each in group.communicators]
        group.recv = lambda x, peer, tag: SimpleNamespace(wait=lambda: self._launch(group, peer))
        self.groups.append(group)
        owner._groups.append(group)
        return group

    def _launch(self, group, peer):
        group.communicators.append((id(group), peer))
        self._spinning.add((id(group), peer))

    def _abort(self, communicator):
        with self._changed:
            self._spinning.discard(communicator)
            self._changed.notify_all()
            self.hung |= not self._changed.wait_for(lambda: not self._spinning, timeout=30)


@pytest.mark.parametrize("parallel", [ParallelState(0, 2, 2), ParallelState(2, 2, 3)], ids=str)
def test_no_abort_waits_for_a_kernel_that_only_a_later_one_ends(parallel, monkeypatch):
    nccl, device, x = Nccl(monkeypatch), Device(), torch.zeros(1)
    device.backend = "nccl"
    collectives = Collectives(parallel, device, Progress())
    collectives.connect(store=None)
    if not parallel.is_first_stage:
        collectives.receive_from_previous_stage(x)
    collectives.all_reduce(x)
    collectives.send_to_next_stage(x)
    assert sum(len(group.communicators) for group in nccl.groups) >= 2
    collectives.disconnect()
    assert not nccl.hung and not nccl._spinning
