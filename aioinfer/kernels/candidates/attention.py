"""Candidates for attention. Several are in Triton, so that one failure seldom costs the graphs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch

from aioinfer.kernels import flash_attention
from aioinfer.kernels.candidates.base import (
    Candidates,
    Knob,
    Settings,
    Target,
    input_sets,
    tuned_name,
)
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.shapes.attention import AttentionShape
from aioinfer.kernels.shapes.mla import LatentAttentionShape
from aioinfer.kernels.table import Candidate
from aioinfer.kernels.triton import attention, mla, simple_attention
from aioinfer.kernels.triton.tiling import Tile, Tiling, group_size, reasoned_tiling
from aioinfer.specs.parallel import Shard


class _Step(NamedTuple):
    sequences: int
    new_tokens: int
    length: int


_STEPS = {
    "decode 1 x 1k": _Step(1, 1, 1024),
    "decode 1 x 32k": _Step(1, 1, 32768),
    "decode 64 x 1k": _Step(64, 1, 1024),
    "decode 256 x 320": _Step(256, 1, 320),
    "prefill 16 x 128": _Step(16, 128, 128),
    "prefill 2k": _Step(1, 2048, 2048),
    "prefill last 1k of 8k": _Step(1, 1024, 8192),
    "turn 32 on 32k": _Step(1, 32, 32768),
    "turn 128 on 32k": _Step(1, 128, 32768),
    "turn 544 on 32k": _Step(1, 544, 32768),
}
_DECODES = [name for name in _STEPS if name.startswith("decode")]
_TURNS = [name for name in _STEPS if name.startswith("turn")]
# A step of many decodes also launches the long jobs' grid, empty, so the long tile affects it too.
_PREFILLS = [*(name for name in _STEPS if name.startswith("prefill")), "decode 64 x 1k"]
# Triton's interpreter is timed on steps this many times smaller.
_INTERPRETED_SCALE = 64

_SHORT_TILES = [(32, 2), (64, 2), (32, 4), (64, 4), (128, 4)]  # keys and warps
# Rows, keys and warps.
_LONG_TILES = [(64, 64, 4), (64, 128, 4), (128, 32, 4), (128, 32, 8), (128, 64, 8), (128, 128, 8)]
_STAGES = (3, 5)
_SHARES = (1, 2, 3, 4, 6, 8, 12)
_LONG_SHARES = (1, 2, 3, 4, 6)


class AttentionCandidates(Candidates):
    shape: AttentionShape

    def __init__(self, shape: AttentionShape, target: Target) -> None:
        super().__init__(shape, target)
        self._tiling = _default_tiling(target, shape.heads // shape.kv_heads, shape.head_dim)
        self._has_flash = target.attention_backend in (None, "flash_attn") and (
            flash_attention.supports(shape, target.gpu, target.dtype, target.cache_dtype)
        )

    def defaults(self) -> list[Candidate]:
        triton, reference = super().defaults()
        if self.target.attention_backend == "torch":
            return [reference]
        flash = Candidate("flash-attn", partial(flash_attention.plan_attention, tiling=None))
        small_tiles = partial(attention.plan_attention, trial=_unpipelined(self._tiling))
        return [
            *([flash] if self._has_flash else []),
            triton,
            Candidate("triton with small tiles", small_tiles),
            Candidate("simple triton", simple_attention.plan_attention),
            reference,
        ]

    def knobs(self) -> list[Knob]:
        if self.target.attention_backend == "torch":
            return []
        steps = {"short": _DECODES, "long": _PREFILLS, "shares": _DECODES, "long_shares": _TURNS}
        knobs = [Knob(name, options, steps[name]) for name, options in self._options().items()]
        if not self._has_flash or self.target.attention_backend == "flash_attn":
            return knobs
        return [Knob("flash_attn", ("off",), _PREFILLS + _TURNS), *knobs]

    def allows(self, settings: Settings) -> bool:
        """Tiles that won with flash-attn off also serve a start that does not use flash-attn."""
        if not self._has_flash:
            settings = {name: option for name, option in settings.items() if name != "flash_attn"}
        return bool(self.knobs()) and super().allows(settings)

    def with_settings(self, settings: Settings) -> Candidate:
        options = self._options()
        changes = {name: options[name][settings[name]] for name in options if name in settings}
        tiling = replace(self._tiling, **changes)
        if self._has_flash and "flash_attn" not in settings:
            plan = partial(flash_attention.plan_attention, tiling=tiling)
            return Candidate(f"flash-attn, {tuned_name(settings)}", plan)
        return Candidate(tuned_name(settings), partial(attention.plan_attention, trial=tiling))

    def timed_calls(
        self, step: str, function: Callable[..., Any], cases: Cases
    ) -> list[Callable[[], object]]:
        shape = self.shape
        sizes = _STEPS[step]
        if not cases.pipelined:
            sizes = _Step(*(-(-size // _INTERPRETED_SCALE) for size in sizes))
        sequences = [(sizes.new_tokens, sizes.length)] * sizes.sequences
        shard = Shard(0, shape.shards)
        batch, cache = cases.batch(sequences, shape.kv_heads, shape.head_dim, shard=shard)
        queries = cases.normal(len(batch.tokens), shape.heads, shape.head_dim)
        attend = function(batch)
        copies = input_sets(cases, cache.nbytes)
        return [partial(attend, queries, cache.clone(), shape.spec) for _ in range(copies)]

    def _options(self) -> dict[str, dict[str, Any]]:
        """For each tuned field of `Tiling`, the values to try besides the default, by name."""
        min_rows = self._tiling.short.rows  # a tile must hold all of one token's heads
        short = [Tile(min_rows, *tile, stages) for tile, stages in product(_SHORT_TILES, _STAGES)]
        long = [Tile(*tile, stages) for tile, stages in product(_LONG_TILES, _STAGES)]
        values: dict[str, dict[str, Any]] = {
            "short": {_name(tile): tile for tile in short},
            "long": {_name(tile): tile for tile in long},
            "shares": {str(shares): shares for shares in _SHARES},
            "long_shares": {str(shares): shares for shares in _LONG_SHARES},
        }
        return {
            field: {name: x for name, x in named.items() if x != getattr(self._tiling, field)}
            for field, named in values.items()
        }


class LatentAttentionCandidates(Candidates):
    shape: LatentAttentionShape

    def defaults(self) -> list[Candidate]:
        triton, reference = super().defaults()
        if self.target.attention_backend == "torch":
            return [reference]
        tiling = _default_tiling(
            self.target, self.shape.heads, self.shape.latent_dim, is_latent=True
        )
        small_tiles = partial(mla.plan_latent_attention, trial=_unpipelined(tiling), expand=False)
        return [triton, Candidate("triton with small tiles", small_tiles), reference]


def _default_tiling(
    target: Target, heads_per_kv_head: int, head_dim: int, is_latent: bool = False
) -> Tiling:
    """The tiling that the kernel uses when nothing is tuned."""
    stored = torch.float32 if target.dtype == torch.float32 else target.cache_dtype
    group = group_size(heads_per_kv_head, head_dim)
    return reasoned_tiling(target.gpu, group, head_dim, stored, is_latent)


def _name(tile: Tile) -> str:
    return f"{tile.rows}x{tile.keys}/{tile.warps}w/{tile.stages}s"


def _unpipelined(tiling: Tiling) -> Tiling:
    """Tiles that need little shared memory, and neither asynchronous loads nor `wgmma`."""
    rows, warps = tiling.short.rows, tiling.short.warps
    short = Tile(rows, 16, warps, 1)
    long = Tile(max(rows, 32), 16, 8, 1)
    return replace(tiling, short=short, long=long)
