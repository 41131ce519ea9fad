"""Reads a rank's slices of a checkpoint, one tensor at a time."""

from collections.abc import Callable, Mapping

import torch
import xxhash
from torch import Tensor

from aioinfer.checkpoint.quantization.storage import ROLES
from aioinfer.checkpoint.spec import ModelSpec, StoredTensor, TensorIndex
from aioinfer.kernels.quantized import Weight
from aioinfer.models import quantized
from aioinfer.models.tensor_files import TensorFiles


class Weights:
    """Without an index, it makes up random weights of the right shapes.

    The large matrices, which are those that are cut among ranks, may be read in another type.
    """

    def __init__(
        self,
        spec: ModelSpec,
        index: TensorIndex | None,
        device: torch.device,
        dtype: torch.dtype,
        on_read: Callable[[int], object],
        matrix_dtype: torch.dtype | None = None,
    ) -> None:
        self.device = device
        self.dtype = dtype
        self._matrix_dtype = matrix_dtype or dtype
        self._shapes = spec.tensor_shapes()
        self._quantization = spec.quantization
        self._projections = spec.projections()
        self._index = index
        self._files = TensorFiles()
        self._on_read = on_read

    def __contains__(self, name: str) -> bool:
        return name in self._shapes

    def matrix(self, outputs: Mapping[str, range | None], inputs: range | None = None) -> Weight:
        """These rows of each of a layer's projections, stacked, and of them these columns."""
        how, first = self._quantization, next(iter(outputs))
        if how is None:
            return self._dense(outputs, inputs)
        if how.storage is None:
            return quantized.to_float8(self._dense(outputs, inputs))
        if first in how.skipped if self._index is None else f"{first}.scales" not in self._index:
            return self._dense(outputs, inputs)

        width = self._shapes[f"{first}.weight"][1]
        cut = quantized.Cut(inputs or range(width), width, first not in self._projections)
        if self._index is None:
            return quantized.imitate(how, self._dense(outputs, inputs), cut)
        pieces = [self._piece(self._index, name, rows) for name, rows in outputs.items()]
        weight = quantized.read(how, pieces, cut, self.device)
        self._on_read(sum(len(piece.rows) for piece in pieces) * len(cut.columns))
        return weight

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Tensor:
        """Rows past the tensor's end are zeros."""
        shape = self._shapes[name]
        spans = [
            range(size) if span is None else span
            for span, size in zip((rows, columns), shape, strict=False)
        ]
        is_cut_matrix = len(shape) == 2 and (rows is not None or columns is not None)
        dtype = self._matrix_dtype if is_cut_matrix else self.dtype
        tensor = torch.empty([len(span) for span in spans], dtype=dtype, device=self.device)
        spans[0] = range(shape[0])[spans[0].start : spans[0].stop]
        present = tensor[: len(spans[0])]
        tensor[len(present) :].zero_()
        if self._index is None:
            _randomize(present, name)
        elif len(present):
            self._copy(present, self._index[name], spans)
        self._on_read(tensor.numel())
        return tensor

    def close(self) -> None:
        self._files.close()

    def _copy(self, target: Tensor, stored: StoredTensor, spans: list[range]) -> None:
        window = [slice(span.start, span.stop) for span in spans]
        window[0] = slice(stored.first + spans[0].start, stored.first + spans[0].stop)
        view = self._files.view(stored)
        target.copy_((view.T if stored.transposed else view)[tuple(window)])

    def _dense(self, outputs: Mapping[str, range | None], inputs: range | None) -> Tensor:
        parts = [self.read(f"{name}.weight", rows, inputs) for name, rows in outputs.items()]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _piece(self, index: TensorIndex, name: str, rows: range | None) -> quantized.Piece:
        roles = [role for role in ROLES if f"{name}.{role}" in index]
        tensors = {role: self._files.view(index[f"{name}.{role}"]) for role in roles}
        first = index[f"{name}.weight"].first
        rows = rows or range(self._shapes[f"{name}.weight"][0])
        return quantized.Piece(name, tensors, range(first + rows.start, first + rows.stop))


def _randomize(tensor: Tensor, name: str) -> None:
    if "norm" in name.lower():
        tensor.fill_(1)
    elif not tensor.is_meta:
        seed = xxhash.xxh32_intdigest(name.encode())
        tensor.uniform_(-0.02, 0.02, generator=torch.Generator(tensor.device).manual_seed(seed))
