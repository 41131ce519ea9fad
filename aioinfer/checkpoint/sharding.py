"""Which part of a model each rank holds. Nothing has to divide evenly."""

from dataclasses import dataclass

from aioinfer.checkpoint.spec import ModelSpec
from aioinfer.errors import ConfigError
from aioinfer.parallel import ParallelState

ALIGNMENT = 8  # values, which are 16 bytes at least


@dataclass(frozen=True)
class Shard:
    spec: ModelSpec
    parallel: ParallelState
    layers: range
    heads: range
    kv_heads: range
    mlp: range
    expert_mlp: range
    """Every rank has all experts, and this part of each, so that all are equally busy."""
    shared_mlp: range
    vocab: range
    """Equally long on every rank, for the all-gather, so it may run past the vocabulary."""

    @property
    def layer_parameters(self) -> int:
        """The weights in the layers' matrices, which are those that may be quantized."""
        spec = self.spec
        attention = 2 * (len(self.heads) + len(self.kv_heads)) * spec.head_dim
        routed = spec.experts.count * len(self.expert_mlp) if spec.experts else 0
        units = sum(
            routed + len(self.shared_mlp) if spec.has_experts(layer) else len(self.mlp)
            for layer in self.layers
        )
        matrices = 2 if spec.encoder or spec.learned_positions else 3
        return (len(self.layers) * attention + matrices * units) * spec.hidden_size

    @property
    def quantized_parameters(self) -> int:
        """Those less its share of the matrices that config.json lists as unquantized."""
        if (how := self.spec.quantization) is None:
            return 0
        if not how.skipped:
            return self.layer_parameters
        sizes = {
            name: size.outputs * size.inputs
            for name, size in self.spec.matrices().items()
            if int(name.split(".")[1]) in self.layers
        }
        kept = sum(size for name, size in sizes.items() if name not in how.skipped)
        return self.layer_parameters * kept // sum(sizes.values())

    @property
    def parameters(self) -> int:
        """The layers' and the vocabulary's, which are all but a thousandth of the weights."""
        spec, parallel = self.spec, self.parallel
        tables = parallel.is_first_stage + (parallel.is_last_stage and spec.head == "tokens")
        if spec.tied_head:
            tables = min(tables, 1)
        return self.layer_parameters + tables * len(self.vocab) * spec.hidden_size

    @property
    def widest_mlp(self) -> int:
        """The most units that one token has in any layer."""
        top_k = self.spec.experts.top_k if self.spec.experts else 0
        return max(len(self.mlp), top_k * len(self.expert_mlp) + len(self.shared_mlp))

    @property
    def kv_values_per_token(self) -> int:
        if self.spec.encoder is not None:
            return 0
        return 2 * len(self.layers) * len(self.kv_heads) * self.spec.head_dim

    @property
    def adapter_columns(self) -> int:
        """The inputs and outputs of every projection, with room to align each."""
        heads = (len(self.heads) + len(self.kv_heads)) * self.spec.head_dim
        layer = 7 * self.spec.hidden_size + 2 * heads + 3 * max(len(self.mlp), len(self.shared_mlp))
        return len(self.layers) * (layer // ALIGNMENT + 12) * ALIGNMENT


def shard_of(spec: ModelSpec, parallel: ParallelState) -> Shard:
    if parallel.tp_size > spec.heads:
        raise ConfigError(
            f"-tp {parallel.tp_size} is more than the model's {spec.heads} attention heads. "
            "Lower it, and use -pp for the other GPUs."
        )
    if parallel.pp_size > len(spec.layers):
        raise ConfigError(
            f"-pp {parallel.pp_size} is more than the model's {len(spec.layers)} layers. Lower it."
        )
    heads, kv_heads = _split_heads(spec, parallel.tp_size)[parallel.tp_rank]
    vocab = -(-spec.vocab_size // parallel.tp_size)
    experts = spec.experts
    all_sparse = experts is not None and len(experts.layers) == len(spec.layers)

    def own(size: int) -> range:
        group = spec.quantization.group if spec.quantization else None
        return _split_mlp(size, parallel.tp_size, group)[parallel.tp_rank]

    return Shard(
        spec=spec,
        parallel=parallel,
        layers=_split(range(len(spec.layers)), parallel.pp_size)[parallel.pp_rank],
        heads=heads,
        kv_heads=kv_heads,
        mlp=own(0 if all_sparse else spec.mlp_size),
        expert_mlp=own(experts.size if experts else 0),
        shared_mlp=own(experts.shared_size if experts else 0),
        vocab=range(parallel.tp_rank * vocab, (parallel.tp_rank + 1) * vocab),
    )


def scaled(units: range, size: int) -> range:
    return range(units.start * size, units.stop * size)


def _split(whole: range, parts: int) -> list[range]:
    """Near-equal parts, of which the last is never longer than another."""
    bounds = [-(-len(whole) * part // parts) for part in range(parts + 1)]
    return [whole[bounds[part] : bounds[part + 1]] for part in range(parts)]


def _split_heads(spec: ModelSpec, ranks: int) -> list[tuple[range, range]]:
    """Each rank's query heads and KV heads. A query head stays with its KV head."""
    group = spec.heads // spec.kv_heads
    if ranks <= spec.kv_heads:
        return [(scaled(kv, group), kv) for kv in _split(range(spec.kv_heads), ranks)]
    return [
        (heads, range(kv, kv + 1))
        for kv, sharers in enumerate(_split(range(ranks), spec.kv_heads))
        for heads in _split(scaled(range(kv, kv + 1), group), len(sharers))
    ]


def _split_mlp(size: int, ranks: int, group: int | None) -> list[range]:
    """Cut at multiples of 64 where that is possible: tensor cores want aligned rows.

    A cut through a quantized group doubles the scales, which is worse than being a little uneven.
    """
    unit = 64 if size % 64 == 0 and size >= 64 * ranks else 1
    if group and group > unit and size % group == 0 and size >= 16 * group * ranks:
        unit = group
    return [scaled(units, unit) for units in _split(range(size // unit), ranks)]
