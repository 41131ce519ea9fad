"""Gives layers their weights, caches and shares of the model, and notes all in a manifest.

A builder with no `weights` only notes. Its matrices are then on the `meta` device, so a family is
built in milliseconds, and the same code both describes a model and loads it.

A layer keeps only tensors that the builder has returned, or views of them. The builder lists each
in `parameters` with its recipe, which is what lets other weights be loaded in place.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil, inf, log2, prod
from typing import Any, TypeVar

import torch
from torch import Tensor

from aioinfer.checkpoint.tensors import FLOATS, TensorSpec
from aioinfer.distributed.collectives import Collectives
from aioinfer.errors import UnsupportedError
from aioinfer.kernels.native.packed import Packer
from aioinfer.kernels.quantized import Weight, empty_stack
from aioinfer.kernels.shapes import KernelShape
from aioinfer.kernels.shapes.products import QuantizedProductShape
from aioinfer.layers.host_memory import HostMemory
from aioinfer.layers.lora import AdapterTable
from aioinfer.layers.manifest import Manifest, Part, Projection
from aioinfer.layers.matrices import Matrix, dense
from aioinfer.layers.parameters import Parameter, Parameters, Recipe, Slot, derive
from aioinfer.layers.rope import RopeSpec, cos_sin_cache
from aioinfer.layers.weights import Weights
from aioinfer.quantization import QuantConfig
from aioinfer.quantization.format import HEAD, Cut, Format, StoredMatrix
from aioinfer.specs.cache import CacheSpec
from aioinfer.specs.parallel import Heads, ParallelState, Split

W = TypeVar("W", bound=Weight)

SCALED_CACHE_DTYPE = "float8_e4m3fn"
"""The type of KV cache that checkpoints calibrate their `k_scale` and `v_scale` for."""

_CPU = torch.device("cpu")
_META = torch.device("meta")
_VALUE_SUFFIXES = ("weight", "weight_packed", "qweight", "blocks")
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
    packer: Packer | None = None
    """On a CPU, keeps unquantized matrices in 16 bits."""
    invariant_products: bool = False
    """Whether unquantized matrices use our batch-invariant Triton product, and not cuBLAS."""
    adapters: AdapterTable | None = None
    host_memory: HostMemory = field(default_factory=HostMemory)
    manifest: Manifest = field(default_factory=Manifest)
    parameters: Parameters = field(default_factory=Parameters)
    prefix: str = ""
    _ropes: dict[RopeSpec, Tensor] = field(default_factory=dict)
    _kv_scales: dict[int, list[Recipe[float]]] = field(default_factory=dict)

    def __truediv__(self, suffix: str | int) -> "Builder":
        return replace(self, prefix=self.name(str(suffix)))

    def for_drafter(self) -> "Builder":
        """A drafter is whole on this stage, adds its caches to the target's, and has no LoRA."""
        target = self.manifest
        target.drafter = Manifest(caches=target.caches, kernels=target.kernels)
        one_stage = replace(self.parallel, rank=self.parallel.tp_rank, pp_size=1)
        return replace(self, parallel=one_stage, adapters=None, manifest=target.drafter)

    def within(self, prefix: str, quant_config: QuantConfig | None) -> "Builder":
        """The builder for another checkpoint, whose tensors the index has under that prefix."""
        names = {name.removeprefix(prefix) for name in self.stored or () if name.startswith(prefix)}
        return replace(
            self,
            quant_config=quant_config,
            stored=names or None,
            weights=self.weights and self.weights.within(prefix),
            parameters=Parameters(),
        )

    def name(self, suffix: str) -> str:
        return f"{self.prefix}.{suffix}" if self.prefix else suffix

    def has(self, suffix: str) -> bool:
        """Whether that tensor is known to be stored. Ask only about a tensor that is then read."""
        return self.stored is not None and self.name(suffix) in self.stored

    def has_matrix(self, suffix: str, stacked: bool = False) -> bool:
        """Like `has`, for a matrix or a stack of experts' matrices, quantized or not."""
        matrix = StoredMatrix(self.name(suffix), 0, 0, experts=int(stacked))
        return any(matrix.key(each) in (self.stored or ()) for each in _VALUE_SUFFIXES)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype

    @property
    def device(self) -> torch.device:
        """Where small tensors are. With no weights, that is the CPU."""
        return _CPU if self.weights is None else self.weights.device

    def split(self, units: int) -> Split:
        group = self.quant_config.format.group if self.quant_config else None
        return self.parallel.split_units(units, group)

    def split_heads(self, heads: int, kv_heads: int) -> Heads:
        return self.parallel.split_heads(heads, kv_heads)

    def cache(self, spec: CacheSpec) -> int:
        """Ask for a cache, and get its index in `ForwardContext.caches`."""
        self.manifest.caches.append(spec)
        return len(self.manifest.caches) - 1

    def uses(self, *shapes: KernelShape) -> None:
        """Have these kernel calls checked at start-up."""
        self.manifest.kernels.update(shapes)

    # These methods return tensors for a layer to keep.

    def hold(self, recipe: Recipe[W], name: str | None = None) -> W:
        """Run a recipe, and list its result among the parameters under its first source's name."""
        value = recipe.make(self.weights, None)
        if self.weights is not None:
            parameter = Parameter(value, lambda: [Slot(value, recipe)])
            self.parameters.add(name or next(iter(recipe.sources), self.prefix), parameter)
        return value

    def param(self, suffix: str, *shape: int | Split, dtype: torch.dtype | None = None) -> Tensor:
        """A small tensor that is kept as it is stored. The arguments are those of `read`."""
        return self.hold(self.read(suffix, *shape, dtype=dtype))

    def derived(self, function: Callable[..., Tensor], *inputs: Recipe[Any]) -> Tensor:
        """A tensor that is computed from stored ones, such as a norm's weight plus its offset."""
        return self.hold(derive(function, *inputs))

    def constant(self, suffix: str, make: Callable[[], Tensor]) -> Tensor:
        """A tensor that the config alone determines."""
        return self.hold(derive(make), self.name(suffix))

    def adopt(self, name: str, constant: Tensor) -> None:
        """List a small constant that a library has computed, keeping its value on the host."""
        recipe = derive(constant.to("cpu", copy=True).clone)
        self.parameters.add(name, Parameter(constant, lambda: [Slot(constant, recipe)]))

    def rope(self, spec: RopeSpec) -> Tensor:
        """The table of cosines and sines, which layers with the same RoPE share."""
        if self.weights is None:
            return torch.empty((self.max_length, 2, len(spec.frequencies)), device=_META)
        if spec not in self._ropes:
            make = partial(cos_sin_cache, spec, self.max_length, self.device)
            self._ropes[spec] = self.constant("cos_sin_cache", make)
        return self._ropes[spec]

    def bias(self, projection: Projection) -> Tensor:
        """The bias of a projection's rows."""
        return self.hold(self._bias_recipe(projection))

    def experts_bias(self, projection_of: Callable[[int], Projection], count: int) -> Tensor:
        """The biases of one product of a layer's experts, as [experts, rows]."""
        if (first := projection_of(0)).parts[0].matrix.experts:
            return self.bias(first)
        biases = (self._bias_recipe(projection_of(expert)) for expert in range(count))
        return self.derived(lambda *each: torch.stack(each), *biases)

    def dense(
        self, weight: Recipe[Any], outputs: int, inputs: int, bias: Tensor | None = None
    ) -> Matrix:
        """The product with an unquantized matrix, which is packed if there is a packer."""
        if (packer := self.packer) is None:
            return dense(self.hold(weight), bias, self.invariant_products)

        def pack(weights: Weights | None, packed: Tensor | None) -> Tensor:
            return packer.pack(weight.make(weights, None), packed)

        return packer.product(self.hold(Recipe(weight.sources, pack)), outputs, inputs, bias)

    def stack(self, recipe_of: Callable[[int], Recipe[Weight]], count: int) -> Weight:
        """The weights of `count` experts as one, which is filled an expert at a time."""
        first = recipe_of(0).make(self.weights, None)  # tells a quantized expert's layout
        stack = empty_stack(first, count)
        if self.weights is None:
            return stack

        def slots() -> Iterator[Slot]:
            return (Slot(stack[expert], recipe_of(expert)) for expert in range(count))

        first_slot, *other_slots = slots()
        first_slot.store(first)
        for slot in other_slots:
            slot.fill(self.weights)
        self.parameters.add(next(iter(first_slot.recipe.sources)), Parameter(stack, slots))
        return stack

    # These methods return recipes, for `hold`, `derived`, `dense` or `stack`.

    def read(
        self, suffix: str, *shape: int | Split, dtype: torch.dtype | None = None
    ) -> Recipe[Tensor]:
        """A small tensor, cut along each dimension that is a `Split`.

        A matrix that is stored quantized, as a router's may be, is dequantized. The placeholder is
        on the CPU, because arithmetic on `meta` imports torch's compiler.
        """
        return self._slice_recipe(suffix, shape, dtype or self.dtype, _CPU)

    def table(self, suffix: str, *shape: int | Split) -> Recipe[Tensor]:
        """Like `read`, for a large tensor in the matrices' type. Rows past its end are zeros."""
        dtype = self.dtype if self.weights is None else self.weights.matrix_dtype
        return self._slice_recipe(suffix, shape, dtype, _META)

    def integers(self, suffix: str, *shape: int) -> Recipe[Tensor]:
        """A tensor of int64, which is all zeros unless a checkpoint is read."""
        name = self.name(suffix)
        spec = self.manifest.tensors[name] = TensorSpec(("I64", "I32"), (shape,))

        def make(weights: Weights | None, out: Tensor | None) -> Tensor:
            if weights is None:
                return torch.zeros(shape, dtype=torch.int64)
            return weights.read(name, [*map(range, shape)], torch.int64, out)

        return Recipe({name: spec}, make)

    def matrix(self, projection: Projection) -> tuple[Recipe[Weight], Format | None]:
        """The rank's part of a linear layer, and the format that it is quantized in, if any.

        One product has one format, so parts that differ in theirs are all dequantized.
        """
        formats = self._note_matrices([projection])
        format, *others = set(formats.values())
        if others:
            format = None
            dtype = self.dtype if self.weights is None else self.weights.matrix_dtype
            shape = (projection.rows, len(projection.columns))
            recipe: Recipe[Weight] = self._dequantized(projection, formats, shape, dtype, _META)
        else:
            recipe = self._matrix_recipe(projection, format)
        self._count(projection, format, 1, 1)
        self.manifest.linears.append(projection)
        return recipe, format

    def experts(
        self, projection_of: Callable[[int], Projection], count: int, top_k: int
    ) -> tuple[Callable[[int], Recipe[Weight]], Format | None]:
        """Like `matrix`, for one product of a layer's experts. It gives each expert's recipe."""
        first = projection_of(0)
        stored_apart = self.stored is not None and not first.parts[0].matrix.experts
        formats = self._note_matrices([*map(projection_of, range(count if stored_apart else 1))])
        (matrix, format), *others = formats.items()
        if odd := next((other for other, own in others if own != format), None):
            raise UnsupportedError(
                f"{matrix.name} and {odd.name} are not quantized alike, and a layer's experts "
                "are multiplied as one"
            )
        self._count(first, format, count, top_k)
        self.manifest.experts.append((projection_of, count))
        return lambda expert: self._matrix_recipe(projection_of(expert), format, expert), format

    def head(self, vocabulary: Split, inputs: int) -> Recipe[Weight]:
        """The rank's rows of `lm_head`. A quantized head has no rows past the vocabulary's end."""
        matrix = StoredMatrix(HEAD, vocabulary.size, inputs)
        if not (format := self._format_of(matrix)):
            return self.table(matrix.key("weight"), vocabulary, inputs)
        rows = range(vocabulary.own.start, min(vocabulary.own.stop, vocabulary.size))
        projection = Projection((Part(matrix, rows),), range(inputs))
        self._note_matrices([projection])
        self._count(projection, format, 1, 0)
        shape = QuantizedProductShape(layout=format.layout, outputs=len(rows), inputs=inputs)
        self.manifest.quantized_head = shape
        self.uses(shape)
        return self._matrix_recipe(projection, format)

    def kv_scales(self, cache: int, kv_heads: int) -> list[Recipe[float]]:
        """The divisors of a cache's keys and of its values, or none if the cache has no scales.

        Layers that share a cache all get the scales of the first.
        """
        if cache not in self._kv_scales:
            scales = [self._kv_scale(part, kv_heads) for part in "kv"]
            is_scaled = self.cache_dtype == SCALED_CACHE_DTYPE and any(x.sources for x in scales)
            self._kv_scales[cache] = scales if is_scaled else []
        return self._kv_scales[cache]

    def projection(
        self,
        outputs: Sequence[tuple[str, Split]],
        inputs: Split,
        transposed: bool = False,
        experts: int = 0,
    ) -> Projection:
        """Outputs that are given under one name follow one another in that stored matrix."""
        parts = []
        offsets = dict.fromkeys((suffix for suffix, _ in outputs), 0)
        for suffix, (size, own) in outputs:
            total = sum(split.size for other, split in outputs if other == suffix)
            matrix = StoredMatrix(self.name(suffix), total, inputs.size, transposed, experts)
            rows = range(offsets[suffix] + own.start, offsets[suffix] + own.stop, own.step)
            parts.append(Part(matrix, rows))
            offsets[suffix] += size
        return Projection(tuple(parts), inputs.own)

    def _bias_recipe(self, projection: Projection) -> Recipe[Tensor]:
        root = replace(self, prefix="")
        biases = [
            root.read(matrix.key("bias"), *_leading(matrix), Split(matrix.outputs, rows))
            for matrix, rows in projection.parts
        ]
        return derive(lambda *parts: torch.cat(parts, -1), *biases)

    def _kv_scale(self, part: str, kv_heads: int) -> Recipe[float]:
        """The stored scale, rounded up to a power of two, or else 1.

        Dividing by a power of two is exact, and costs a floating-point cache none of its precision.
        """
        suffixes = f"{part}_scale", f"{part}_proj.{part}_scale", f"attn.{part}_scale", "kv_scale"
        if (suffix := next(filter(self.has, suffixes), None)) is None:
            return derive(lambda: 1.0)
        name = self.name(suffix)
        shapes = ((), *((heads, *[1] * ones) for heads in (1, kv_heads) for ones in range(3)))
        spec = self.manifest.tensors[name] = TensorSpec(FLOATS, shapes)

        def make(weights: Weights | None, _: object) -> float:
            scale = 1.0 if weights is None else weights.largest(name)
            return 2.0 ** ceil(log2(scale)) if _MIN_KV_SCALE <= scale < inf else 1.0

        return Recipe({name: spec}, make)

    def _slice_recipe(
        self,
        suffix: str,
        shape: Sequence[int | Split],
        dtype: torch.dtype,
        placeholder_device: torch.device,
    ) -> Recipe[Tensor]:
        name = self.name(suffix)
        splits = [Split.whole(each) if isinstance(each, int) else each for each in shape]
        spans = [split.own for split in splits]
        sizes = [*map(len, spans)]
        self.manifest.parameters += prod(sizes)
        if self.quant_config and len(splits) == 2 and name.endswith(".weight"):
            matrix = StoredMatrix(name.removesuffix(".weight"), splits[0].size, splits[1].size)
            if format := self.quant_config.stored_format(matrix, self.stored):
                rows = range(spans[0].start, min(spans[0].stop, matrix.outputs))
                whole = Projection((Part(matrix, rows),), spans[1])
                return self._dequantized(whole, {matrix: format}, sizes, dtype, placeholder_device)
        spec = TensorSpec(FLOATS, (tuple(split.size for split in splits),))
        self.manifest.tensors[name] = spec

        def make(weights: Weights | None, out: Tensor | None) -> Tensor:
            if weights is None:
                return torch.empty(sizes, dtype=dtype, device=placeholder_device)
            return weights.read(name, spans, dtype, out)

        return Recipe({name: spec}, make)

    def _dequantized(
        self,
        projection: Projection,
        formats: dict[StoredMatrix, Format | None],
        shape: Sequence[int],
        dtype: torch.dtype,
        placeholder_device: torch.device,
    ) -> Recipe[Tensor]:
        def make(weights: Weights | None, out: Tensor | None) -> Tensor:
            if weights is None:
                return torch.empty(shape, dtype=dtype, device=placeholder_device)
            if out is None:
                out = torch.empty(shape, dtype=dtype, device=weights.device)
            return weights.dequantize(projection, formats, out)

        sources: dict[str, TensorSpec] = {}
        for matrix, format in formats.items():
            sources |= self._tensors_of(matrix, format)
        self.manifest.tensors |= sources
        return Recipe(sources, make, any(each and each.may_refuse for each in formats.values()))

    def _matrix_recipe(
        self, projection: Projection, format: Format | None, expert: int | None = None
    ) -> Recipe[Weight]:
        def make(weights: Weights | None, out: Tensor | None) -> Weight:
            if weights is None:
                return torch.empty((projection.rows, len(projection.columns)), device=_META)
            return weights.matrix(projection, format, expert, out)

        sources: dict[str, TensorSpec] = {}
        for matrix in dict.fromkeys(part.matrix for part in projection.parts):
            sources |= self._tensors_of(matrix, format)
            if other := matrix.orienting_stack:
                sources |= self._tensors_of(other, self._format_of(other))
        return Recipe(sources, make, may_refuse=format is not None and format.may_refuse)

    def _format_of(self, matrix: StoredMatrix) -> Format | None:
        return self.quant_config.format_of(matrix, self.stored) if self.quant_config else None

    def _tensors_of(self, matrix: StoredMatrix, format: Format | None) -> dict[str, TensorSpec]:
        """The stored tensors that hold a matrix, by their whole names."""
        tensors = format.tensors(matrix, self.stored or ()) if format else matrix.unquantized()
        if matrix.transposed and matrix.experts:
            tensors = _either_way(matrix, tensors)
        return {
            matrix.key(suffix): TensorSpec(dtypes, tuple((*_leading(matrix), *x) for x in shapes))
            for suffix, (dtypes, shapes) in tensors.items()
        }

    def _note_matrices(
        self, projections: Sequence[Projection]
    ) -> dict[StoredMatrix, Format | None]:
        """List the projections' stored matrices in the manifest, and return their formats."""
        formats = {
            matrix: self._format_of(matrix)
            for projection in projections
            for matrix, _ in projection.parts
        }
        for matrix, format in formats.items():
            self.manifest.matrices[matrix.name] = matrix
            self.manifest.tensors |= self._tensors_of(matrix, format)
        return formats

    def _count(self, projection: Projection, format: Format | None, copies: int, used: int) -> None:
        """Add up `copies` matrices of a projection's size, of which a token goes through `used`."""
        manifest = self.manifest
        rows = projection.rows
        parameters = copies * rows * len(projection.columns)
        manifest.parameters += parameters
        manifest.widest = max(manifest.widest, used * rows)
        nbytes = 2 * rows * len(projection.columns)
        if format is not None:
            nbytes = format.nbytes(rows, Cut(projection.columns, projection.inputs, copies > 1))
            manifest.quantized_parameters += parameters
            manifest.quantized_bytes += copies * nbytes
        manifest.active_bytes += used * nbytes


def _either_way(matrix: StoredMatrix, tensors: dict[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Also admit the transposes of a matrix's tensors, unless its values are packed."""
    if (
        "weight" not in tensors
        or prod(tensors["weight"].shapes[0]) != matrix.outputs * matrix.inputs
    ):
        return tensors
    return {
        suffix: TensorSpec(dtypes, (*shapes, *(x[::-1] for x in shapes if len(x) == 2)))
        for suffix, (dtypes, shapes) in tensors.items()
    }


def _leading(matrix: StoredMatrix) -> tuple[int, ...]:
    return (matrix.experts,) if matrix.experts else ()
