"""Runs a torch function a slice at a time, so that a CPU can decode between the slices.

One layer of a vision encoder can take a CPU many seconds. Large matmuls and attention are therefore
split by rows, and the function pauses between two pieces. The function has a thread only to keep
its stack while paused: that thread and the device's never compute at the same time.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from math import inf
from queue import SimpleQueue
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MIN_ROWS = 256  # with fewer, reading the weights or the keys costs as much as the arithmetic


class SlicedCall:
    """Dropping the object ends the call, and frees its thread and its activations."""

    def __init__(self, work: Callable[[], Tensor], on_progress: Callable[[], None]) -> None:
        self._unstarted: Callable[[], Tensor] | None = work
        self._slicer = _Slicer(on_progress)
        self._result: Tensor | None = None

    def advance(self, flops: float) -> None:
        """Run about `flops` more of the function, unless it has finished."""
        if (work := self._unstarted) is not None:
            self._unstarted = None
            slicer = self._slicer
            threading.Thread(target=slicer.run, args=[work], name="encoder", daemon=True).start()
            weakref.finalize(self, slicer.grants.put, None).atexit = False
        if self._result is None:
            self._slicer.grants.put(flops)
            if isinstance(report := self._slicer.reports.get(), BaseException):
                raise report
            self._result = report

    def finish(self) -> Tensor:
        """A call that takes only one slice, as every call does on a GPU, needs no thread."""
        if self._unstarted is not None:
            return self._unstarted()
        self.advance(inf)
        assert self._result is not None
        return self._result


class _Slicer(TorchFunctionMode):
    def __init__(self, on_progress: Callable[[], None]) -> None:
        super().__init__()
        self.grants: SimpleQueue[float | None] = SimpleQueue()
        """Each slice's FLOPs. None ends the call."""
        self.reports: SimpleQueue[Tensor | BaseException | None] = SimpleQueue()
        """One for each grant: the result, the error, or None for a pause."""
        self._on_progress = on_progress
        self._slice_flops = 0.0
        self._credit = 0.0

    def run(self, work: Callable[[], Tensor]) -> None:
        try:
            self._await_grant()
            with torch.inference_mode(), self:
                result = work()
            self.reports.put(result)
        except SystemExit:  # cancelled. A report would keep the activations in its traceback
            return
        except BaseException as error:
            self.reports.put(error)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and not kwargs.get("is_causal"):
            return self._attend(*args, **kwargs)
        if func is F.linear:
            return self._linear(*args, **kwargs)
        return func(*args, **kwargs)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        flat = x.reshape(-1, x.shape[-1])
        pieces = self._pieces(len(flat), 2 * weight.numel())
        y = _joined([F.linear(flat[rows], weight, bias) for rows in pieces], 0)
        return y.view(*x.shape[:-1], len(weight))

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **kwargs: Any
    ) -> Tensor:
        length = query.shape[-2]
        outputs = []
        has_rows = attn_mask is not None and attn_mask.shape[-2] == length
        for rows in self._pieces(length, 4 * key.shape[-2] * query.numel() // length):
            mask = attn_mask[..., rows, :] if has_rows else attn_mask
            queries = query[..., rows, :]
            outputs.append(F.scaled_dot_product_attention(queries, key, value, mask, **kwargs))
        return _joined(outputs, -2)

    def _pieces(self, rows: int, row_flops: int) -> Iterator[slice]:
        """Yield equal pieces of at most half a slice, pausing whenever the credit is used up."""
        count = min(int(2 * rows * row_flops / self._slice_flops) + 1, max(1, rows // _MIN_ROWS))
        for index in range(count):
            start = rows * index // count
            end = rows * (index + 1) // count
            while self._credit <= 0:
                self.reports.put(None)
                self._await_grant()
            self._credit -= (end - start) * row_flops
            self._on_progress()
            yield slice(start, end)

    def _await_grant(self) -> None:
        if (flops := self.grants.get()) is None:
            raise SystemExit
        self._credit += flops
        # The unlimited last grant keeps the pieces' size, so that progress is still reported.
        if flops < inf:
            self._slice_flops = flops


def _joined(pieces: list[Tensor], dim: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
