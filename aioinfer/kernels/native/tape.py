"""A CPU's counterpart of a CUDA graph: the calls that some work made, to be made again.

A small step is a few hundred calls into C, and the Python between them runs from cold caches. A
tape leaves that Python out, and makes neighbouring calls into C as one, during which the threads
stay awake and the GIL is free. As in a graph, its inputs and outputs must outlive it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from aioinfer.kernels.native.binding import Kernel

_ALLOCATIONS = {"empty", "empty_like", "new_empty"}
_QUERIES = {"__get__", "__len__", "data_ptr", "dim", "is_contiguous", "numel", "size", "stride"}
_VIEWS = {"__getitem__", "contiguous", "flatten", "float", "split", "to", "unflatten", "view"}


def as_one_call(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Have a tape replay the whole function, which may then read values on the host."""

    @wraps(function)
    def run(*args: object, **kwargs: object) -> Tensor:
        result: Tensor = (
            handle_torch_function(function, (), *args, **kwargs)
            if has_torch_function((None,))
            else function(*args, **kwargs)
        )
        return result

    return run


def planned_in_each_call(plan: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Let a tape hold a kernel whose `plan_` method reads the batch on the host."""

    @wraps(plan)
    def defer(batch: object) -> Callable[..., Tensor]:
        return as_one_call(lambda *args, **kwargs: plan(batch)(*args, **kwargs))

    return defer


class Recorder:
    """Records tapes. They share their intermediate tensors' memory, so no two may run at once."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[int, int], Tensor] = {}

    def __call__(self, work: Callable[[], None]) -> Callable[[], None]:
        """Run `work` and return its replay, or `work` itself if it reads values on the host."""
        with _Tape(self._buffers) as tape:
            work()
        return work if tape.reads_values else partial(_replay, tape.calls, tape.kept)


@dataclass(slots=True)
class _KernelCalls:
    """Calls into C with no torch operation between them."""

    run_all: Callable[[bytes], None]
    encoded: bytes = b""

    def __call__(self) -> None:
        self.run_all(self.encoded)


class _Tape(TorchFunctionMode):
    def __init__(self, buffers: dict[tuple[int, int], Tensor]) -> None:
        self.calls: list[Callable[[], object]] = []
        self.kept: list[object] = []
        self.reads_values = False
        self._buffers = buffers
        self._allocations = 0

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        again = partial(function, *args, **kwargs or {})
        result = again()
        name = getattr(function, "__name__", "")
        if self.reads_values:
            return result
        if isinstance(function, Kernel):
            self._add_kernel_call(function, args)
            return None
        if name in _ALLOCATIONS:
            return self._shared(result)
        outputs = _listed(result)
        if name in _QUERIES:
            self.kept.append(args)  # C may have been given its address
        elif not all(isinstance(each, Tensor) for each in outputs):
            self.reads_values = True
        elif {*map(_memory, outputs)} - {_memory(x) for x in args if isinstance(x, Tensor)}:
            self.calls.append(partial(_refill, outputs, again))
        elif name not in _VIEWS:
            self.calls.append(again)
        return result

    def _add_kernel_call(self, kernel: Kernel, args: tuple[object, ...]) -> None:
        if not (self.calls and isinstance(last := self.calls[-1], _KernelCalls)):
            self.calls.append(last := _KernelCalls(kernel.run_all))
        last.encoded += kernel.encode(args)
        self.kept.append(args)

    def _shared(self, like: Tensor) -> Tensor:
        """The buffer that all tapes use for their nth allocation of about this size."""
        self._allocations += 1
        key = self._allocations, like.nbytes.bit_length()
        if key not in self._buffers:
            self._buffers[key] = torch.empty(max(8, 1 << key[1]), dtype=torch.uint8)
        return self._buffers[key].view(like.dtype).as_strided(like.shape, like.stride())


def _listed(result: Any) -> list[Any]:
    return [] if result is None else [*result] if isinstance(result, tuple | list) else [result]


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _refill(outputs: list[Tensor], again: Callable[[], object]) -> None:
    for output, result in zip(outputs, _listed(again()), strict=True):
        output.copy_(result)


def _replay(calls: list[Callable[[], object]], kept: object) -> None:
    for each in calls:
        each()
