"""Reads a rank's slices of a checkpoint, one tensor at a time, and brings them to its device."""

import copy
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from aioinfer.checkpoint.tensors import FLOATS, StoredTensor, TensorSpec
from aioinfer.kernels.quantized import Weight, dequantize
from aioinfer.layers.manifest import Part, Projection
from aioinfer.machine.device import Device
from aioinfer.quantization.format import Cut, Format, Piece, StoredMatrix, window

Source = Mapping[str, StoredTensor | Tensor]
"""A checkpoint's whole tensors, in files or in memory, under the names that the layers use."""

_MAX_RESIDENT_BYTES = 128 << 20
_DTYPE_NAMES = {
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int32: "I32",
    torch.int64: "I64",
}
_DEQUANTIZED_ROWS = 4096  # rows at a time, since an embedding is gigabytes in float32
_THREADS = 4
_MIN_PIECE_BYTES = 256 << 10  # a piece is what one thread reads at a time
_MAX_PIECE_BYTES = 16 << 20


def dtype_name(dtype: torch.dtype) -> str:
    """A type's name in safetensors, as a `TensorSpec` has it."""
    return _DTYPE_NAMES.get(dtype, str(dtype))


def spec_like(tensor: Tensor) -> TensorSpec:
    """Admits tensors of the same shape and type. Any float may stand for another."""
    name = dtype_name(tensor.dtype)
    return TensorSpec(FLOATS if name in FLOATS else (name,), (tuple(tensor.shape),))


class Weights:
    """The reader of one source. With no source, it makes up random weights of the right shapes."""

    def __init__(
        self,
        source: Source | None,
        device: Device,
        matrix_dtype: torch.dtype,
        on_read: Callable[[int], object],
    ) -> None:
        """`on_read` is told the number of values after each read."""
        self.source = source
        self.device = device.id
        self.matrix_dtype = matrix_dtype
        self.on_read = on_read
        self.moved_experts: Mapping[tuple[Projection, int], Projection] = {}
        """Where the source has an expert's projection, if its layout is not the model's."""
        self._files = _Files()
        self._staging = _Staging(device) if device.is_gpu else None

    def over(self, source: Source | None) -> "Weights":
        """A reader of another source, which shares this reader's files and is closed with it."""
        other = copy.copy(self)
        other.source = source
        return other

    def within(self, prefix: str) -> "Weights":
        """A reader of the tensors whose names have that prefix, by the rest of their names."""
        if self.source is None:
            return self
        names = (name for name in self.source if name.startswith(prefix))
        return self.over({name.removeprefix(prefix): self.source[name] for name in names})

    def peek(self, name: str) -> Tensor:
        """A whole stored tensor, for its shape and type. A file's pages are not read."""
        return self._view(name, share=0)

    def whole(self, name: str) -> Tensor:
        """A whole stored tensor, where it lies. The caller must not change it."""
        return self._view(name)

    def read(
        self, name: str, spans: Sequence[range], dtype: torch.dtype, out: Tensor | None = None
    ) -> Tensor:
        """A slice, in `out` or in a new tensor. Rows past the stored tensor's end are zeros."""
        if out is None:
            out = torch.empty([*map(len, spans)], dtype=dtype, device=self.device)
        if self.source is None:
            _randomize(out, name)
        elif not spans:
            out.copy_(self._view(name))
        else:
            stored = self._view(name)[tuple(map(window, spans))]
            self._copy(out[: len(stored)], stored)
            out[len(stored) :].zero_()
        self.on_read(out.numel())
        return out

    def largest(self, name: str) -> float:
        """The largest of a stored tensor's values."""
        return float(self._view(name).max())

    def matrix(
        self,
        projection: Projection,
        format: Format | None,
        expert: int | None = None,
        out: Tensor | None = None,
    ) -> Weight:
        """A projection's weight. Only an unquantized one is read into `out`."""
        if self.moved_experts and expert is not None:
            projection = self.moved_experts.get((projection, expert), projection)
        cut = Cut(projection.columns, projection.inputs, fixed_width=expert is not None)
        weight: Weight
        if format is None:
            weight = self._unquantized(projection, expert, out)
        elif self.source is None:
            weight = format.imitate(self._unquantized(projection, expert), cut)
        else:
            pieces = []
            for matrix, rows in projection.parts:
                suffixes = format.tensors(matrix, self.source)
                tensors = {each: self._of_matrix(matrix, each, expert).cpu() for each in suffixes}
                if self._is_transposed(matrix):
                    tensors = {each: x.T if x.dim() == 2 else x for each, x in tensors.items()}
                pieces.append(Piece(matrix.name, tensors, rows))
            weight = format.load(pieces, cut, self._upload)
        self.on_read(projection.rows * len(projection.columns))
        return weight

    def dequantize(
        self, projection: Projection, formats: Mapping[StoredMatrix, Format | None], out: Tensor
    ) -> Tensor:
        """Fill `out` with a projection whose parts are in any formats. Spare rows are zeros."""
        columns = projection.columns
        filled = 0
        for matrix, rows in projection.parts:
            for start in range(0, len(rows), _DEQUANTIZED_ROWS):
                part = Part(matrix, rows[start : start + _DEQUANTIZED_ROWS])
                weight = self.matrix(Projection((part,), columns), formats[matrix])
                out[filled : filled + len(part.rows)] = dequantize(weight)[:, : len(columns)]
                filled += len(part.rows)
        out[filled:].zero_()
        return out

    def close(self) -> None:
        self._files.close()
        if self._staging is not None:
            self._staging.close()

    def _unquantized(
        self, projection: Projection, expert: int | None, out: Tensor | None = None
    ) -> Tensor:
        parts, columns = projection
        if out is None:
            shape = (projection.rows, len(columns))
            out = torch.empty(shape, dtype=self.matrix_dtype, device=self.device)
        targets = out.split([len(part.rows) for part in parts])
        for (matrix, rows), target in zip(parts, targets, strict=True):
            if self.source is None:
                _randomize(target, matrix.key("weight") + (f".{expert}" if matrix.experts else ""))
            elif self._is_transposed(matrix):
                whole = self._of_matrix(matrix, "weight", expert)
                target.copy_(self._upload(whole[window(columns), window(rows)]).T)
            else:
                whole = self._of_matrix(matrix, "weight", expert)
                self._copy(target, whole[window(rows), window(columns)])
        return out

    def _is_transposed(self, matrix: StoredMatrix) -> bool:
        """Qwen transposes Qwen3-VL's stacked experts, and transformers saves them untransposed."""
        if not (matrix.transposed and matrix.experts):
            return matrix.transposed
        if matrix.key("weight") not in (self.source or ()):  # packed, and so never transposed
            return False
        other = matrix.orienting_stack
        if other is not None and other.key("weight") in (self.source or ()):
            matrix = other
        return self.peek(matrix.key("weight")).shape[1:] == (matrix.inputs, matrix.outputs)

    def _of_matrix(self, matrix: StoredMatrix, suffix: str, expert: int | None) -> Tensor:
        tensor = self._view(matrix.key(suffix), share=1 / (matrix.experts or 1))
        return tensor[expert] if matrix.experts else tensor

    def _view(self, name: str, share: float = 1) -> Tensor:
        assert self.source is not None
        if isinstance(stored := self.source[name], Tensor):
            return stored
        return self._files.view(stored.file, stored.key, share)

    def _copy(self, target: Tensor, stored: Tensor) -> None:
        if self._staging is None or not stored.is_cpu:
            target.copy_(stored)
        else:
            self._staging.copy(target, stored)

    def _upload(self, stored: Tensor) -> Tensor:
        if self._staging is None:
            return stored
        target = torch.empty(stored.shape, dtype=stored.dtype, device=self.device)
        self._copy(target, stored)
        return target


class _Files:
    """Keeps safetensors files open for a while, and closes them all once enough has been read.

    Pages stay resident while their file is open. Opening a file for every tensor would be slow,
    because a header can list tens of thousands of experts' tensors.
    """

    def __init__(self) -> None:
        self._open: dict[str, Any] = {}
        self._touched = 0

    def view(self, file: str, key: str, share: float) -> Tensor:
        """The whole tensor, mapped and unread. `share` is the fraction that will be read."""
        if self._touched > _MAX_RESIDENT_BYTES:
            self.close()
        if file not in self._open:
            self._open[file] = safe_open(file, framework="pt")
        tensor: Tensor = self._open[file].get_tensor(key)
        self._touched += int(tensor.nbytes * share)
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
        size = min(max(source.nbytes // _THREADS, _MIN_PIECE_BYTES), _MAX_PIECE_BYTES)
        rows = -(-size * len(source) // source.nbytes)
        targets = target.split(rows)
        sources = source.split(rows)
        stage = partial(self._device.host_copy, dtype=target.dtype)
        for first in range(0, len(sources), 2 * _THREADS):  # batches bound the pinned memory
            batch = slice(first, first + 2 * _THREADS)
            staged = self._threads.map(stage, sources[batch])
            for piece, pinned in zip(targets[batch], staged, strict=True):
                piece.copy_(pinned, non_blocking=True)

    def close(self) -> None:
        self._threads.shutdown()


def _randomize(tensor: Tensor, name: str) -> None:
    if tensor.dim() == 1 and name.endswith("weight"):  # a norm's weight
        tensor.fill_(1)
    elif not tensor.is_floating_point():
        tensor.zero_()
    elif not tensor.is_meta:
        seed = xxhash.xxh32_intdigest(name.encode())
        tensor.uniform_(-0.02, 0.02, generator=torch.Generator(tensor.device).manual_seed(seed))
