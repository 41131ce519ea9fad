"""Reads a rank's slices of a checkpoint, one tensor at a time, and brings them to its device."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from aioinfer.checkpoint.tensors import TensorIndex
from aioinfer.kernels.quantized import Weight
from aioinfer.layers.manifest import Projection
from aioinfer.machine.device import Device
from aioinfer.quantization.format import Cut, Format, Piece, StoredMatrix, window

_RESIDENT_BYTES = 128 << 20
_THREADS = 4
_MIN_PIECE, _MAX_PIECE = 256 << 10, 16 << 20  # bytes, for one thread to read at a time


class Weights:
    """Without an index, it makes up random weights of the right shapes."""

    def __init__(
        self,
        index: TensorIndex | None,
        device: Device,
        matrix_dtype: torch.dtype,
        on_read: Callable[[int], object],
    ) -> None:
        self.device = device.id
        self.matrix_dtype = matrix_dtype
        self.folder = Path(next(iter(index.values())).file).parent if index else None
        self._index = index
        self.on_read = on_read
        self._files = _Files()
        self._staging = _Staging(device) if device.is_gpu else None

    def within(self, prefix: str) -> "Weights":
        """Those whose names start so, by the rest of their names. Closing this closes them."""
        part = copy.copy(self)
        part._index = self._index and {
            name.removeprefix(prefix): stored
            for name, stored in self._index.items()
            if name.startswith(prefix)
        }
        return part

    def read(self, name: str, spans: Sequence[range], dtype: torch.dtype) -> Tensor:
        """Rows past the stored tensor's end are zeros."""
        tensor = torch.empty([*map(len, spans)], dtype=dtype, device=self.device)
        if self._index is None:
            _randomize(tensor, name)
        elif not spans:
            tensor.copy_(self._view(name))
        else:
            source = self._view(name)[tuple(map(window, spans))]
            self._copy(tensor[: len(source)], source)
            tensor[len(source) :].zero_()
        self.on_read(tensor.numel())
        return tensor

    def largest(self, name: str) -> float:
        """Of a stored tensor's values."""
        return float(self._view(name).max())

    def matrix(
        self, projection: Projection, format: Format | None, expert: int | None = None
    ) -> Weight:
        cut = Cut(projection.columns, projection.inputs, fixed_width=expert is not None)
        weight: Weight
        if format is None:
            weight = self._unquantized(projection, expert)
        elif self._index is None:
            weight = format.imitate(self._unquantized(projection, expert), cut)
        else:
            pieces = []
            for matrix, rows in projection.parts:
                suffixes = format.tensors(matrix, self._index)
                tensors = {suffix: self._of_matrix(matrix, suffix, expert) for suffix in suffixes}
                pieces.append(Piece(matrix.name, tensors, rows))
            weight = format.load(pieces, cut, self._upload)
        self.on_read(projection.rows * len(projection.columns))
        return weight

    def close(self) -> None:
        self._files.close()
        if self._staging is not None:
            self._staging.close()

    def _unquantized(self, projection: Projection, expert: int | None) -> Tensor:
        parts, columns = projection
        shape = (projection.rows, len(columns))
        weight = torch.empty(shape, dtype=self.matrix_dtype, device=self.device)
        targets = weight.split([len(part.rows) for part in parts])
        for (matrix, rows), target in zip(parts, targets, strict=True):
            if self._index is None:
                _randomize(target, matrix.key("weight") + (f".{expert}" if matrix.experts else ""))
            elif matrix.transposed:
                whole = self._of_matrix(matrix, "weight", expert)
                target.copy_(self._upload(whole[window(columns), window(rows)]).T)
            else:
                whole = self._of_matrix(matrix, "weight", expert)
                self._copy(target, whole[window(rows), window(columns)])
        return weight

    def _of_matrix(self, matrix: StoredMatrix, suffix: str, expert: int | None) -> Tensor:
        tensor = self._view(matrix.key(suffix), share=matrix.experts or 1)
        return tensor[expert] if matrix.experts else tensor

    def _view(self, name: str, share: int = 1) -> Tensor:
        assert self._index is not None
        return self._files.view(self._index[name].file, self._index[name].key, share)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        if self._staging is None:
            target.copy_(source)
        else:
            self._staging.copy(target, source)

    def _upload(self, source: Tensor) -> Tensor:
        if self._staging is None:
            return source
        target = torch.empty(source.shape, dtype=source.dtype, device=self.device)
        self._staging.copy(target, source)
        return target


class _Files:
    """Pages stay resident while their file is open, so it is not kept open for long.

    Nor is it opened for every tensor: a header can list tens of thousands of experts' tensors.
    """

    def __init__(self) -> None:
        self._open: dict[str, Any] = {}
        self._touched = 0

    def view(self, file: str, key: str, share: int) -> Tensor:
        """The whole tensor, unread. The caller will touch one part in `share` of it."""
        if self._touched > _RESIDENT_BYTES:
            self.close()
        if file not in self._open:
            self._open[file] = safe_open(file, framework="pt")
        tensor: Tensor = self._open[file].get_tensor(key)
        self._touched += tensor.nbytes // share
        return tensor

    def close(self) -> None:
        self._open.clear()
        self._touched = 0


class _Staging:
    """A few threads fault a tensor's pages into pinned buffers, from which the GPU fetches them.

    The threads touch only the host. Every transfer is queued by the device's own thread, and runs
    while the next pieces are read.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._threads = ThreadPoolExecutor(_THREADS, "read")

    def copy(self, target: Tensor, source: Tensor) -> None:
        if not source.numel():
            return
        size = min(max(source.nbytes // _THREADS, _MIN_PIECE), _MAX_PIECE)
        rows = -(-size * len(source) // source.nbytes)
        targets, sources = target.split(rows), source.split(rows)
        stage = partial(self._device.host_copy, dtype=target.dtype)
        for first in range(0, len(sources), 2 * _THREADS):  # which bounds the pinned memory
            batch = slice(first, first + 2 * _THREADS)
            staged = self._threads.map(stage, sources[batch])
            for piece, pinned in zip(targets[batch], staged, strict=True):
                piece.copy_(pinned, non_blocking=True)

    def close(self) -> None:
        self._threads.shutdown()


def _randomize(tensor: Tensor, name: str) -> None:
    if tensor.dim() == 1 and name.endswith("weight"):  # a norm's
        tensor.fill_(1)
    elif not tensor.is_floating_point():
        tensor.zero_()
    elif not tensor.is_meta:
        seed = xxhash.xxh32_intdigest(name.encode())
        tensor.uniform_(-0.02, 0.02, generator=torch.Generator(tensor.device).manual_seed(seed))
