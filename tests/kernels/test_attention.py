from dataclasses import replace
from typing import get_args, get_type_hints

import numpy as np
import pytest
import torch

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.config.server import Config
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.triton.tile_map import Cut, map_tiles
from tests.kernels import naive
from tests.kernels.backends import COMPILED, DEVICE, on

# (new tokens, length): decodes split and not, short chunks, a whole prompt, a chunk of a long one.
MIXED = [(1, 1), (1, 330), (7, 200), (50, 50), (1, 64), (2, 2), (9, 140)]
NOT_INTERPRETED = ("reference", "native", "sm_90")  # for long sequences

# A long row's values are small, so that a tolerance for each value would let it lose many keys.
MAX_ROW_ERROR = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def check(kernels, cases, sequences, heads=4, kv_heads=2, head_dim=16, block_size=16, **how):
    batch, cache = cases.batch(sequences, kv_heads, head_dim, block_size, padding=3)
    queries = cases.normal(len(batch.tokens), heads, head_dim)
    queries[-3:] = torch.nan
    spec = AttentionSpec(scale=2 * head_dim**-0.5, **how)
    found = kernels.plan_attention(batch)(queries, cache, spec)[:-3]
    assert not found.isnan().any()
    wanted = naive.attention(queries, cache, batch, spec)
    naive.assert_matches(found, wanted)
    assert naive.worst_row_error(found, wanted) <= MAX_ROW_ERROR[found.dtype]


@on("reference", "reference-bfloat16", "native", "triton", "sm_90")
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"),
    [
        (2, 2, 8),
        (6, 2, 64),
        (7, 1, 80),
        (1, 1, 96),
        (4, 1, 128),
        (2, 1, 256),
        (20, 1, 32),
        (8, 1, 512),
        (24, 1, 256),
    ],
)
def test_head_shapes(kernels, cases, heads, kv_heads, head_dim):
    check(kernels, cases, [(1, 150), (5, 30), (21, 40)], heads, kv_heads, head_dim)


@on(*COMPILED, "sm_89", "sm_100", "sm_120", "sm_90-float16", "reference-float16")
def test_loops_that_reuse_every_buffer_of_their_pipeline(kernels, cases):
    check(kernels, cases, [(1, 5000), (40, 500)], heads=4, kv_heads=1, head_dim=128)


@on("sm_80", "sm_100", "sm_120")
@pytest.mark.parametrize(("heads", "head_dim"), [(2, 256), (8, 512)])
def test_wide_heads_in_the_tiles_of_other_cards(kernels, cases, heads, head_dim):
    check(kernels, cases, [(1, 150), (5, 30), (21, 200)], heads, 1, head_dim)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"window": 1},
        {"window": 8},
        {"window": 150},
        {"window": 2**40},
        {"causal": False},
        {"causal": False, "window": 20},
        {"soft_cap": 1.5, "window": 100},
    ],
    ids=str,
)
def test_masks_and_caps(kernels, cases, how):
    check(kernels, cases, MIXED, **how)


@on(*NOT_INTERPRETED)
@pytest.mark.parametrize("block_size", get_args(get_type_hints(Config)["block_size"]))
def test_block_sizes(kernels, cases, block_size):
    check(kernels, cases, [(1, 300), (12, 70)], block_size=block_size)


def test_a_piece_that_some_rows_cannot_see(kernels, cases):
    check(kernels, cases, [(8, 129)])


@on(*NOT_INTERPRETED)
def test_more_pieces_than_one_pass_merges(kernels, cases):
    check(kernels, cases, [(2, 2500)], heads=16, kv_heads=1, head_dim=128)


@on(*NOT_INTERPRETED)
@pytest.mark.parametrize("how", [{}, {"window": 2100}, {"causal": False}], ids=str)
def test_long_jobs_that_are_split(kernels, cases, how):
    check(kernels, cases, [(19, 2200), (1, 150), (9, 12)], 8, 1, **how)


@on("reference", "native", "sm_90")
def test_more_jobs_than_programs(kernels, cases):
    """An emulated GPU's grid has four programs for each of three shares of a KV head."""
    check(kernels, cases, [(1, 3 + n) for n in range(14)], 8, 8)


def test_layers_with_different_windows_share_a_plan(kernels, cases):
    batch, cache = cases.batch([(1, 200), (20, 90)], 2, 16)
    queries, attend = cases.normal(21, 4, 16), kernels.plan_attention(batch)
    for window in None, 16, None:
        spec = AttentionSpec(scale=0.5, window=window)
        naive.assert_matches(
            attend(queries, cache, spec), naive.attention(queries, cache, batch, spec)
        )


@pytest.mark.parametrize("window", [None, 8])
def test_a_sink_joins_each_softmax_once(kernels, cases, window):
    batch, cache = cases.batch([(1, 330), (3, 5), (21, 40)], 2, 16)
    queries, spec = cases.normal(25, 6, 16), AttentionSpec(scale=0.5, window=window)
    sinks = torch.tensor([4, -torch.inf, 0, 200, 7, -200], device=DEVICE)
    found = kernels.plan_attention(batch)(queries, cache, spec, sinks)
    naive.assert_matches(found, naive.attention(queries, cache, batch, spec, sinks))


@on("reference", "native", "sm_90")
def test_layers_with_different_heads_share_a_plan(kernels, cases):
    sequences, spec = [(1, 200), (6, 30), (20, 90)], AttentionSpec(scale=0.25)
    batch, _ = cases.batch(sequences, 1, 2)
    attend, slots = kernels.plan_attention(batch), (int(batch.block_table.max()) + 1) * 16
    for heads, kv_heads, head_dim in (2, 2, 16), (8, 1, 32), (8, 2, 16):
        queries, cache = (
            cases.normal(27, heads, head_dim),
            cases.normal(slots, 2, kv_heads, head_dim),
        )
        naive.assert_matches(
            attend(queries, cache, spec), naive.attention(queries, cache, batch, spec)
        )


def test_keys_before_the_window_are_not_read(kernels, cases):
    batch, cache = cases.batch([(1, 300), (20, 300)], 2, 16)
    queries, spec = cases.normal(21, 4, 16), AttentionSpec(scale=0.5, window=40)
    wanted = naive.attention(queries, cache, batch, spec)
    batch.block_table[:, :15] = 0  # a block of NaN
    naive.assert_matches(kernels.plan_attention(batch)(queries, cache, spec), wanted)


@on("sm_90")
def test_slots_past_two_billion_values(kernels, cases):
    batch, cache = cases.batch([(1, 20), (10, 10)], 1, 64)
    queries, spec = cases.normal(11, 2, 64), AttentionSpec(scale=0.125)
    far = 2**31 // cache[0].numel()
    large = cache.new_empty((far + len(cache), 2, 1, 64))  # untouched pages cost a CPU nothing
    large[far:] = cache
    moved = replace(
        batch, block_table=batch.block_table + far // 16, slot_mapping=batch.slot_mapping + far
    )
    found = kernels.plan_attention(moved)(queries, large, spec)
    naive.assert_matches(found, naive.attention(queries, cache, batch, spec))

    qkv, cos_sin_cache = cases.normal(11, 4, 64), cases.normal(20, 2, 32, dtype=torch.float32)
    kernels.rope_and_cache(qkv, moved, cos_sin_cache, large, None, 0.0)
    assert torch.equal(large[moved.slot_mapping, 1], qkv[:, 3:])


def map_of(sequences, short_tokens=4, long_tokens=32, window=2**30):
    """Lengths alone, with no cache behind them."""
    counts, lengths = np.array(sequences).T
    tokens, rows, starts, lengths = (
        torch.tensor(np.array(x), dtype=torch.int32, device=DEVICE)
        for x in (range(counts.sum()), range(len(counts)), [0, *counts.cumsum()], lengths)
    )
    batch, _ = Cases(DEVICE, torch.bfloat16).batch([(1, 1)], 1, 2)
    batch = replace(batch, tokens=tokens, rows=rows, query_start_loc=starts, seq_lens=lengths)
    cut = Cut(window - 1, 0, short_tokens, long_tokens, short_shares=99, long_shares=49)
    return map_tiles(batch, cut)


def entries(jobs):
    assert jobs[0, 0] < len(jobs)
    return jobs[1 : 1 + jobs[0, 0]].tolist()


def jobs_of(sequences):
    plan = map_of(sequences)
    return entries(plan.short) + entries(plan.long)


@on("sm_90")
@pytest.mark.parametrize("seed", range(12))
def test_jobs_fit_their_lists_and_cover_every_key_once(seed):
    random, window = np.random.default_rng(seed), 5000 if seed % 5 == 1 else 2**30
    counts = random.choice(
        [[1], [1, 2, 5, 8], [9], [1, 9, 33, 70]][seed % 4], [1, 7, 300][seed % 3]
    )
    lengths = counts + (2 ** random.uniform(0, 17, len(counts))).astype(int)
    lengths[0] = 2**20
    positions = np.concatenate([np.arange(n - c, n) for c, n in zip(counts, lengths, strict=True)])
    plan = map_of(list(zip(counts, lengths, strict=True)), [1, 4, 5][seed // 4], window=window)

    seen, written = np.zeros(counts.sum(), int), []
    for _, token, count, _, first_key, end_key, part, _ in entries(plan.short) + entries(plan.long):
        own = slice(token, token + count)
        first = np.maximum(positions[own] + 1 - window, first_key)
        seen[own] += np.maximum(np.minimum(positions[own] + 1, end_key) - first, 0)
        written += [(part + i, token + i) for i in range(count) if part >= 0]
    assert seen.tolist() == np.minimum(positions + 1, window).tolist()

    merged = [
        (part + piece * stride + i, token + i)
        for token, count, pieces, part, stride, *_ in entries(plan.merges)
        for piece in range(pieces)
        for i in range(count)
    ]
    assert sorted(merged) == sorted(written)
    assert sorted(part for part, _ in written) == list(range(len(written)))
    assert len(written) <= plan.partial_tokens


@on("sm_90")
def test_one_long_decode_is_split_whatever_shares_its_batch():
    jobs = jobs_of([(1, 300)] * 255 + [(1, 100_000), (500, 500)])
    assert max(end - first for _, _, _, _, first, end, *_ in jobs) < 2000
    assert sum(row < 255 for row, *_ in jobs) == 255


@on("sm_90")
@pytest.mark.parametrize("new", [9, 32, 100, 300, 544])
def test_a_short_turn_on_a_long_context_fills_the_card(new):
    """These are the shares of an H100, whose 132 processors each take a job and one of 8 heads."""
    sizes = [end - first for _, _, _, _, first, end, *_ in jobs_of([(new, 32_768)])]
    assert len(sizes) * 8 >= 132
    assert max(sizes) < 1.5 * np.mean(sizes)


@on("sm_90")
def test_a_prompt_with_tiles_enough_is_not_split():
    plan = map_of([(2048, 32_768)])
    assert (len(entries(plan.long)), entries(plan.merges)) == (64, [])
