"""Gives layers their weights, caches and shares of the model, and notes all in a manifest.

A builder with no `weights` only notes. Its matrices are then on the `meta` device, so a family is
built in milliseconds, and the same code both describes a model and loads it.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from math import ceil, inf, log2, prod

import torch
from torch import Tensor

from aioinfer.checkpoint.tensors import FLOATS, TensorSpec
from aioinfer.distributed.collectives import Collectives
from aioinfer.errors import UnsupportedError
from aioinfer.kernels.quantized import Weight
from aioinfer.kernels.shapes import KernelShape
from aioinfer.kernels.shapes.products import QuantizedProductShape
from aioinfer.layers.lora import AdapterTable
from aioinfer.layers.manifest import Manifest, Part, Projection
from aioinfer.layers.matrices import Packing, dense
from aioinfer.layers.rope import RopeSpec, cos_sin_cache
from aioinfer.layers.weights import Weights
from aioinfer.quantization import QuantConfig
from aioinfer.quantization.format import HEAD, Cut, Format, StoredMatrix
from aioinfer.specs.cache import CacheSpec
from aioinfer.specs.parallel import Heads, ParallelState, Split

_META = torch.device("meta")
_MIN_KV_SCALE = 2**-15  # below it, a scale was never calibrated, and its inverse is no float16


@dataclass(frozen=True, kw_only=True)
class Builder:
    """`b / "mlp"` is the builder for the tensors whose names go on with `mlp.`."""

    parallel: ParallelState
    collectives: Collectives
    dtype_name: str
    """The activations' type, as torch and cache specs name it."""
    cache_dtype: str
    max_length: int
    quant_config: QuantConfig | None = None
    stored: Collection[str] | None = None
    """The names of the checkpoint's tensors, where they are known."""
    weights: Weights | None = None
    pack: Packing = dense
    adapters: AdapterTable | None = None
    manifest: Manifest = field(default_factory=Manifest)
    prefix: str = ""
    _ropes: dict[RopeSpec, Tensor] = field(default_factory=dict)
    _kv_scales: dict[int, tuple[float, float]] = field(default_factory=dict)

    def __truediv__(self, word: str | int) -> "Builder":
        return replace(self, prefix=self.name(str(word)))

    def for_drafter(self) -> "Builder":
        """All of it is on this stage. Its caches join the target's, and no adapter changes it."""
        parallel, target = self.parallel, self.manifest
        target.drafter = Manifest(caches=target.caches, kernels=target.kernels)
        whole = replace(parallel, rank=parallel.tp_rank, pp_size=1)
        return replace(self, parallel=whole, adapters=None, manifest=target.drafter)

    def within(self, prefix: str, quant_config: QuantConfig | None) -> "Builder":
        """For another checkpoint, whose tensors the index has under that prefix."""
        names = {name.removeprefix(prefix) for name in self.stored or () if name.startswith(prefix)}
        weights = self.weights and self.weights.within(prefix)
        return replace(self, quant_config=quant_config, stored=names or None, weights=weights)

    def name(self, word: str) -> str:
        return f"{self.prefix}.{word}" if self.prefix else word

    def has(self, word: str) -> bool:
        """Whether that tensor is known to be stored. Ask only of one that is then read."""
        return self.stored is not None and self.name(word) in self.stored

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype

    def split(self, units: int) -> Split:
        group = self.quant_config.format.group if self.quant_config else None
        return self.parallel.split_units(units, group)

    def split_heads(self, heads: int, kv_heads: int) -> Heads:
        return self.parallel.split_heads(heads, kv_heads)

    def cache(self, spec: CacheSpec) -> int:
        """Ask for a cache, and get its index in `ForwardContext.caches`."""
        self.manifest.caches.append(spec)
        return len(self.manifest.caches) - 1

    def kv_scales(self, cache: int, kv_heads: int) -> tuple[float, float]:
        """What divides the keys and the values in a cache. Its first layer's are the ones read."""
        if cache not in self._kv_scales:
            self._kv_scales[cache] = self._kv_scale("k", kv_heads), self._kv_scale("v", kv_heads)
        return self._kv_scales[cache]

    def _kv_scale(self, part: str, kv_heads: int) -> float:
        """A checkpoint calibrates it for e4m3. It is rounded up to a power of two.

        Dividing by that is exact, and costs a floating-point cache none of its precision.
        """
        words = f"{part}_scale", f"{part}_proj.{part}_scale", f"attn.{part}_scale", "kv_scale"
        if (word := next(filter(self.has, words), None)) is None:
            return 1.0
        shapes = ((), *((heads, *[1] * ones) for heads in (1, kv_heads) for ones in range(3)))
        self.manifest.tensors[self.name(word)] = TensorSpec(FLOATS, shapes)
        if self.weights is None or self.cache_dtype != "float8_e4m3fn":
            return 1.0
        scale = self.weights.largest(self.name(word))
        return 2.0 ** ceil(log2(scale)) if _MIN_KV_SCALE <= scale < inf else 1.0

    def uses(self, *shapes: KernelShape) -> None:
        """Have these calls checked at start-up."""
        self.manifest.kernels.update(shapes)

    def rope(self, spec: RopeSpec) -> Tensor:
        """Its cosines and sines, which the layers share."""
        if self.weights is None:
            return torch.empty((self.max_length, 2, len(spec.frequencies)), device=_META)
        if spec not in self._ropes:
            self._ropes[spec] = cos_sin_cache(spec, self.max_length, self.weights.device)
        return self._ropes[spec]

    def param(self, word: str, *shape: int | Split, dtype: torch.dtype | None = None) -> Tensor:
        """A small tensor, which is never quantized, cut along each dimension that is a `Split`.

        With no weights it is on the CPU, and unset: arithmetic on `meta` imports torch's compiler.
        """
        name, spans = self._note(word, shape)
        if self.weights is None:
            return torch.empty([*map(len, spans)], dtype=dtype or self.dtype)
        return self.weights.read(name, spans, dtype or self.dtype)

    def table(self, word: str, *shape: int | Split) -> Tensor:
        """Likewise a large one, in the matrices' type. Rows past its end are zeros."""
        name, spans = self._note(word, shape)
        if self.weights is None:
            return torch.empty([*map(len, spans)], dtype=self.dtype, device=_META)
        return self.weights.read(name, spans, self.weights.matrix_dtype)

    def integers(self, word: str, size: int) -> Tensor:
        """As int64. They are zeros unless they are read from a checkpoint."""
        self.manifest.tensors[self.name(word)] = TensorSpec(("I64", "I32"), ((size,),))
        if self.weights is None:
            return torch.zeros(size, dtype=torch.int64)
        return self.weights.read(self.name(word), [range(size)], torch.int64)

    def matrix(self, projection: Projection) -> tuple[Weight, Format | None]:
        """The rank's part of a linear layer, and the format that it is quantized in, if any."""
        format = self._note_matrices([projection])
        self._count(projection, format, 1, 1)
        self.manifest.linears.append(projection)
        if self.weights is None:
            return torch.empty((projection.rows, len(projection.columns)), device=_META), format
        return self.weights.matrix(projection, format), format

    def head(self, vocabulary: Split, inputs: int) -> Weight:
        """The rank's rows of `lm_head`. Quantized, it lacks any that lie past the end."""
        matrix, own = StoredMatrix(HEAD, vocabulary.size, inputs), vocabulary.own
        if not (format := self.quant_config and self.quant_config.format_of(matrix, self.stored)):
            return self.table(matrix.key("weight"), vocabulary, inputs)
        rows = range(own.start, min(own.stop, vocabulary.size))
        projection = Projection((Part(matrix, rows),), range(inputs))
        self._count(projection, self._note_matrices([projection]), 1, 0)
        shape = QuantizedProductShape(layout=format.layout, outputs=len(rows), inputs=inputs)
        self.manifest.quantized_head = shape
        self.uses(shape)
        if self.weights is None:
            return torch.empty((len(rows), inputs), device=_META)
        return self.weights.matrix(projection, format)

    def experts(
        self, projection_of: Callable[[int], Projection], count: int, top_k: int
    ) -> tuple[Callable[[int], Weight] | None, Format | None]:
        """Likewise for one product of a layer's experts. Each is read when it is asked for."""
        first = projection_of(0)
        stored_apart = self.stored is not None and not first.parts[0].matrix.experts
        format = self._note_matrices([*map(projection_of, range(count if stored_apart else 1))])
        self._count(first, format, count, top_k)
        if (weights := self.weights) is None:
            return None, format
        return lambda expert: weights.matrix(projection_of(expert), format, expert), format

    def projection(
        self,
        outputs: Sequence[tuple[str, Split]],
        inputs: Split,
        transposed: bool = False,
        experts: int = 0,
    ) -> Projection:
        """Outputs that are given under one name follow one another in that stored matrix."""
        parts, first = [], dict.fromkeys((word for word, _ in outputs), 0)
        for word, (size, own) in outputs:
            whole = sum(split.size for other, split in outputs if other == word)
            matrix = StoredMatrix(self.name(word), whole, inputs.size, transposed, experts)
            rows = range(first[word] + own.start, first[word] + own.stop, own.step)
            parts.append(Part(matrix, rows))
            first[word] += size
        return Projection(tuple(parts), inputs.own)

    def bias(self, projection: Projection) -> Tensor:
        """For the projection's rows: [rows], or [experts, rows] if they are stored stacked."""
        root = replace(self, prefix="")
        biases = [
            root.param(matrix.key("bias"), *_leading(matrix), Split(matrix.outputs, rows))
            for matrix, rows in projection.parts
        ]
        return torch.cat(biases, -1)

    def _note(self, word: str, shape: Sequence[int | Split]) -> tuple[str, list[range]]:
        splits = [Split.whole(each) if isinstance(each, int) else each for each in shape]
        name, spans = self.name(word), [split.own for split in splits]
        self.manifest.tensors[name] = TensorSpec(FLOATS, (tuple(split.size for split in splits),))
        self.manifest.parameters += prod(map(len, spans))
        return name, spans

    def _note_matrices(self, projections: Sequence[Projection]) -> Format | None:
        """Matrices that are multiplied as one must have one format."""
        quant_config, stored = self.quant_config, self.stored
        formats = {
            matrix: quant_config.format_of(matrix, stored) if quant_config else None
            for projection in projections
            for matrix, _ in projection.parts
        }
        first = next(iter(formats))
        for matrix, format in formats.items():
            if format != formats[first]:
                raise UnsupportedError(
                    f"only one of {first.name} and {matrix.name} is quantized, and they are "
                    "multiplied as one"
                )
            self.manifest.matrices[matrix.name] = matrix
            tensors = format.tensors(matrix, stored or ()) if format else matrix.unquantized()
            for suffix, (dtypes, shapes) in tensors.items():
                stacked = tuple((*_leading(matrix), *shape) for shape in shapes)
                self.manifest.tensors[matrix.key(suffix)] = TensorSpec(dtypes, stacked)
        return formats[first]

    def _count(self, projection: Projection, format: Format | None, copies: int, used: int) -> None:
        """The rank holds so many `copies` of this size, of which a token goes through `used`."""
        manifest, rows = self.manifest, projection.rows
        parameters = copies * rows * len(projection.columns)
        manifest.parameters += parameters
        manifest.widest = max(manifest.widest, used * rows)
        nbytes = 2 * rows * len(projection.columns)
        if format is not None:
            nbytes = format.nbytes(rows, Cut(projection.columns, projection.inputs, copies > 1))
            manifest.quantized_parameters += parameters
            manifest.quantized_bytes += copies * nbytes
        manifest.active_bytes += used * nbytes


def _leading(matrix: StoredMatrix) -> tuple[int, ...]:
    return (matrix.experts,) if matrix.experts else ()
