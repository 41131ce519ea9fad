"""Paged attention, one layer of it, against SDPA.

SDPA has the easier job: its keys are contiguous, and it gets a call for each kind of sequence. The
kernel reads shuffled blocks, in a batch that is padded as the server pads it. Planning is left out,
since all of a step's layers share it. Against an 8-bit cache, SDPA reads its values in 16 bits.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import triton
from aioinfer.kernels.batch import Batch
from bench.gpu.ceilings import random
from bench.gpu.comparison import Call, Case, compare
from bench.gpu.parts import Options
from bench.report import Row

_BLOCK_SIZE = 16
_MAX_ROWS = 1024  # --max-num-seqs on an H100


class Group(NamedTuple):
    """Sequences of one size. Their context includes their new tokens."""

    sequences: int
    queries: int
    context: int

    @property
    def pairs(self) -> int:
        """The pairs of a query and a key that a causal mask leaves."""
        return self.sequences * self.queries * (2 * self.context - self.queries + 1) // 2


STEPS = {
    "decode 1 x 1k": [Group(1, 1, 1024)],
    "decode 1 x 32k": [Group(1, 1, 32768)],
    "decode 16 x 4k": [Group(16, 1, 4096)],
    "decode 64 x 1k": [Group(64, 1, 1024)],
    "decode 256 x 256": [Group(256, 1, 256)],
    "decode 512 x 256": [Group(512, 1, 256)],
    "decode 256 x 320": [Group(256, 1, 320)],
    "decode 256 x 2k": [Group(256, 1, 2048)],
    "prefill 8 x 256": [Group(8, 256, 256)],
    "prefill 2k": [Group(1, 2048, 2048)],
    "prefill 8k": [Group(1, 8192, 8192)],
    "prefill 16k": [Group(1, 16384, 16384)],
    "prefill last 2k of 32k": [Group(1, 2048, 32768)],
    **{f"turn {new} on 32k": [Group(1, new, 32768)] for new in (32, 128, 544)},
    "mixed 64 x 1k + turn 128 on 32k": [Group(64, 1, 1024), Group(1, 128, 32768)],
    "mixed 128 x 1k + prefill 1920": [Group(128, 1, 1024), Group(1, 1920, 1920)],
    "mixed 32 x 4k + last 480 of 4k": [Group(32, 1, 4096), Group(1, 480, 4096)],
}

_FLOAT8_STEPS = ["decode 1 x 32k", "decode 256 x 2k", "prefill 2k"]

TOY_STEPS = {
    "decode": [Group(2, 1, 48)],
    "prefill": [Group(1, 32, 32)],
    "mixed": [Group(2, 1, 32), Group(1, 14, 48)],
}


def run(options: Options) -> Iterator[Row]:
    steps = TOY_STEPS if options.toy else STEPS
    cases = [_case(options, name, groups) for name, groups in steps.items()]
    for name in ["mixed"] if options.toy else _FLOAT8_STEPS:
        cases.append(_case(options, f"fp8 {name}", steps[name], torch.float8_e4m3fn))
    return compare(options, cases)


def _case(
    options: Options, name: str, groups: list[Group], float8: torch.dtype | None = None
) -> Case:
    model = options.model
    heads, kv_heads = model.num_attention_heads, model.num_key_value_heads
    dtype = getattr(torch, model.dtype)
    query_bytes, key_bytes = heads * dtype.itemsize, kv_heads * (float8 or dtype).itemsize
    size = sum(2 * n * (q * query_bytes + context * key_bytes) for n, q, context in groups)
    return Case(
        name,
        partial(_make, options, groups, float8),
        size=size * model.head_dim,
        flops=4 * sum(group.pairs for group in groups) * heads * model.head_dim,
    )


def _make(options: Options, groups: list[Group], float8: torch.dtype | None) -> tuple[Call, Call]:
    model = options.model
    heads, kv_heads, head_dim = model.num_attention_heads, model.num_key_value_heads, model.head_dim
    batch, slots = paged_batch(options, groups)
    counts = [group.sequences * group.queries for group in groups]
    queries = random(options, sum(counts), heads, head_dim)
    cache = random(options, sum(s.numel() for s in slots), 2, kv_heads, head_dim)
    stored = cache.to(float8 or cache.dtype)
    cache = stored.to(cache.dtype)

    def by_group(packed: Tensor) -> list[Tensor]:
        """Views of [sequences, heads, queries, head_dim]."""
        pieces = zip(packed.split(counts), groups, strict=True)
        return [
            piece.unflatten(0, (group.sequences, -1)).transpose(1, 2) for piece, group in pieces
        ]

    attend, spec = triton.plan_attention(batch), AttentionSpec(scale=head_dim**-0.5)
    unpaged = [
        (q, *cache[group_slots].permute(2, 0, 3, 1, 4).contiguous())
        for q, group_slots in zip(by_group(queries.clone()), slots, strict=True)
    ]
    return lambda: by_group(attend(queries, stored, spec)), lambda: [_sdpa(*x) for x in unpaged]


def _sdpa(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Each case is put so that SDPA can use a fused kernel, which a mask tensor would prevent."""
    count, context = queries.shape[2], keys.shape[2]
    mask = causal_lower_right(count, context) if 1 < count < context else None
    return F.scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=count == context, enable_gqa=True
    )


def paged_batch(options: Options, groups: Sequence[Group]) -> tuple[Batch, list[Tensor]]:
    """A batch whose blocks fill a cache in random order, and each group's slots in that cache.

    The slots are [sequences, context]. Contexts must be whole blocks.
    """
    members = [group for group in groups for _ in range(group.sequences)]
    tokens = sum(member.queries for member in members)
    padding = [0] * (min(tokens, _MAX_ROWS) - len(members))
    columns = options.model.max_position_embeddings // _BLOCK_SIZE
    table = torch.zeros(len(members) + len(padding), columns, dtype=torch.int32)
    sizes = [group.sequences * group.context // _BLOCK_SIZE for group in groups]
    slots, new_slots, positions, row = [], [], [], 0
    for group, blocks in zip(groups, torch.randperm(sum(sizes)).split(sizes), strict=True):
        blocks = blocks.view(group.sequences, -1)
        table[row : row + group.sequences, : blocks.shape[1]] = blocks
        row += group.sequences
        slots.append((blocks[..., None] * _BLOCK_SIZE + torch.arange(_BLOCK_SIZE)).flatten(1))
        new = torch.arange(group.context - group.queries, group.context)
        new_slots.append(slots[-1][:, new].flatten())
        positions.append(new.repeat(group.sequences))

    def ints(values: Tensor | list[int]) -> Tensor:
        return torch.as_tensor(values).to(options.device, torch.int32)

    batch = Batch(
        tokens=ints([0] * tokens),
        positions=ints(torch.cat(positions)),
        slot_mapping=ints(torch.cat(new_slots)),
        rows=ints(torch.arange(len(members) + len(padding))),
        query_start_loc=ints(
            torch.tensor([0, *(member.queries for member in members), *padding]).cumsum(0)
        ),
        seq_lens=ints([*(member.context for member in members), *padding]),
        block_table=ints(table),
        block_size=_BLOCK_SIZE,
    )
    return batch, [group_slots.to(options.device) for group_slots in slots]
