"""A CPU that keeps a GPU's rules: work is queued until it is awaited, and graphs replay it."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from aioinfer.kernels.selection import KernelCheck
from aioinfer.kernels.triton.launch import interpret
from aioinfer.machine.device import Device, Download
from aioinfer.models.registry import manifest_of
from aioinfer.runner.startup import Startup


def poison(tensor):
    """What memory holds before it is written. No index survives this integer."""
    if tensor.dtype == torch.uint8:  # the KV cache, in which these bytes are NaN
        return tensor.fill_(255)
    has_nan = tensor.is_floating_point() or tensor.is_complex()
    return tensor.fill_(torch.nan if has_nan else torch.iinfo(tensor.dtype).min)


def at_once(function):
    """Out of every dispatch mode's sight. Building a model reads values, and may."""

    def unseen(*args, **options):
        with _disable_current_modes():
            return function(*args, **options)

    return unseen


class PretendGpu(Device):
    """Takes start-up's GPU branches, and does everything at once."""

    name = "a pretend GPU"
    is_gpu = True
    has_graphs = True

    def capture(self, work):
        return work


class ReplayDevice(PretendGpu):
    def __init__(self):
        super().__init__()
        self.replays = 0
        self._queue = []
        self._done = 0

    @contextmanager
    def active(self):
        def launch(*args, **options):
            self._queue.append(partial(interpret, *args, **options))

        with (
            patch.object(Startup, "_load_model", at_once(Startup._load_model)),
            patch("aioinfer.runner.startup.manifest_of", at_once(manifest_of)),
            patch("aioinfer.kernels.triton.launch.interpret", launch),
            patch.object(KernelCheck, "fault", lambda *args: None),
            patch.object(Startup, "_check_logits", lambda *args: None),
            _Deferring(lambda work: self._queue.append(work)),
        ):
            yield self

    def upload(self, array):
        return super().upload(array).clone()

    def write(self, target, array):
        target.copy_(super().upload(array))

    def download(self, tensors):
        copies = [tensor.clone() for tensor in tensors]
        return Download(copies, partial(self._run_until, len(self._queue)))

    def synchronize(self):
        self._run_until(len(self._queue))

    def capture(self, work):
        queue, self._queue = self._queue, []
        try:
            work()
        finally:
            graph, self._queue = self._queue, queue

        def replay():
            self.replays += 1
            self._queue += graph

        return replay

    def _run_until(self, end):
        with _disable_current_modes():
            for work in self._queue[self._done : end]:
                work()
        self._done = max(self._done, end)


class _Deferring(TorchDispatchMode):
    """An operation returns its tensors at once, and fills them later: the same ones each time."""

    def __init__(self, defer):
        super().__init__()
        self._defer = defer

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        run = partial(operation, *args, **kwargs)
        if operation.is_view:
            return run()
        if operation._schema.is_mutable:
            self._defer(run)
            return kwargs.get("out", args[0])
        if "empty" in operation.__name__:
            tensor = poison(run())
            self._defer(partial(poison, tensor))
            return tensor

        # This raises if a value is read, or decides a shape.
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        if "device" in kwargs:
            meta_kwargs["device"] = "meta"
        shapes = operation(*meta_args, **meta_kwargs)
        outputs = tree_map_only(torch.Tensor, _unwritten, shapes)

        def fill():
            for output, result in zip(tree_leaves(outputs), tree_leaves(run()), strict=True):
                output.copy_(result)

        self._defer(fill)
        return outputs


def _unwritten(shape):
    tensor = torch.empty_like(shape, device="cpu")
    return tensor if tensor.dtype == torch.bool else poison(tensor)
