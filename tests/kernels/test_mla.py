"""Latent attention and its indexer, against float64."""

import pytest
import torch

from aioinfer.kernels import reference, triton
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.mla import Parts
from aioinfer.kernels.shapes.mla import (
    IndexerShape,
    LatentAttentionShape,
    RopeAndCacheLatentShape,
    latent_batch,
)
from aioinfer.kernels.triton import indexer
from tests.kernels import naive
from tests.kernels.checking import faults
from tests.kernels.compiling import assert_fits, launches_of
from tests.kernels.conftest import DEVICE, HALF
from tests.kernels.dry_run import GPUS


@pytest.fixture(params=[reference, triton], ids=["reference", "triton"])
def kernels(request):
    return request.param


def contexts(batch, cache):
    """For each real token, the entries up to its own."""
    starts, size = batch.query_start_loc.tolist(), batch.block_size
    for row, start, end in zip(batch.rows.tolist(), starts, starts[1:], strict=False):
        for position in batch.positions[start:end].tolist():
            blocks = batch.block_table[row].tolist()
            slots = [blocks[key // size] * size + key % size for key in range(position + 1)]
            yield naive.exact(cache)[slots]


def attended(queries, entries, scale, latent_dim):
    return torch.stack(
        [
            (q @ keys.T * scale).softmax(-1) @ keys[:, :latent_dim]
            for q, keys in zip(naive.exact(queries), entries, strict=False)
        ]
    )


@pytest.mark.parametrize(("heads", "latent_dim", "rope_dim"), [(3, 24, 8), (32, 512, 64)])
def test_latent_attention(kernels, cases, heads, latent_dim, rope_dim):
    size = latent_dim + rope_dim
    batch, cache = latent_batch(cases, [(1, 140), (2, 9), (10, 20)], size)
    queries = cases.normal(15, heads, size)
    found = kernels.plan_latent_attention(batch)(queries, cache, size**-0.5, latent_dim)
    naive.assert_matches(
        found[:-2], attended(queries, contexts(batch, cache), size**-0.5, latent_dim)
    )


def test_sparse_attention_reads_only_the_selected_keys(kernels, cases):
    batch, cache = latent_batch(cases, [(1, 300), (2, 3), (9, 10)], 40)
    queries, attend = cases.normal(14, 4, 40), kernels.plan_latent_attention(batch)
    for top_k in 5, 150, None:
        entries, selected = list(contexts(batch, cache)), None
        if top_k:
            selected = torch.arange(top_k, dtype=torch.int32).repeat(14, 1)
            for token, keys in enumerate(entries):
                chosen = torch.randperm(len(keys))[:top_k].sort().values
                selected[token, : len(chosen)], entries[token] = chosen, keys[chosen]
            selected = selected.to(DEVICE)
        found = attend(queries, cache, 0.2, 32, selected)
        naive.assert_matches(found[:-2], attended(queries, entries, 0.2, 32))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_and_the_cache(kernels, cases, interleaved):
    batch, cache = latent_batch(cases, [(1, 40), (4, 6)], 36)
    before, norm = cache.clone(), cases.normal(24) if interleaved else None
    queries = Parts(cases.normal(11, 7, 24).transpose(0, 1), cases.normal(7, 11, 20)[..., 8:])
    keys = Parts(*cases.normal(7, 44).split([8, 24, 12], -1)[1:])
    angles = cases.normal(40, 6, dtype=torch.float32)
    cos_sin_cache = torch.stack([angles.cos(), angles.sin()], 1)
    found = kernels.rope_and_cache_latent(
        queries, keys, batch, cos_sin_cache, cache, norm, 0.1, interleaved
    )

    def joined(nope, rope):
        rope = naive.exact(rope)
        if interleaved:
            rope = torch.cat([rope[..., 0::2], rope[..., 1::2]], -1)
        return torch.cat([nope, naive.rotate(rope, naive.exact(angles[batch.positions]))], -1)[:5]

    naive.assert_matches(found[:5], joined(naive.exact(queries.nope), queries.rope))
    latent, wanted = naive.exact(keys.nope), naive.exact(before)
    if norm is not None:
        latent = naive.rms_norm(latent, naive.exact(norm), 0.1)
    wanted[batch.slot_mapping[:5].cpu()] = joined(latent[:, None], keys.rope[:, None])[:, 0]
    naive.assert_matches(cache, wanted)


def check_indexer(kernels, sequences, heads, top_k, whole_numbers):
    cases = Cases(DEVICE, HALF)
    batch, cache = latent_batch(cases, sequences, 24)
    queries = cases.normal(len(batch.tokens), heads, 24)
    weights = cases.normal(len(batch.tokens), heads, dtype=torch.float32)
    if whole_numbers:
        queries, weights, cache = queries.round(), weights.round(), cache.round()
    found = kernels.plan_indexer(batch)(queries, weights, cache, top_k).tolist()
    for token, keys in enumerate(contexts(batch, cache)):
        scores = naive.exact(weights[token]) @ (naive.exact(queries[token]) @ keys.T).relu()
        best = sorted(zip(scores.tolist(), range(len(keys)), strict=True))[-top_k:]
        assert found[token][: len(keys)] == sorted(position for _, position in best)


@pytest.mark.parametrize(("heads", "whole_numbers"), [(20, False), (2, True)], ids=["", "ties"])
def test_the_indexer_selects_the_highest_scores(kernels, heads, whole_numbers):
    check_indexer(kernels, [(1, 3), (1, 200), (4, 14), (2, 90)], heads, 12, whole_numbers)


def test_ties_across_the_pickers_blocks():
    check_indexer(triton, [(1, 4200)], 1, 4150, True)


def test_a_step_with_more_scores_than_the_indexer_holds(kernels, monkeypatch):
    monkeypatch.setattr(indexer, "MAX_SCORES", 200)
    monkeypatch.setattr(reference.mla, "_MOST_SCORES", 200)
    check_indexer(kernels, [(5, 30), (2, 40)], 3, 8, False)


@pytest.mark.parametrize("cache_dtype", [None, torch.float8_e4m3fn], ids=str)
def test_the_start_up_check_passes(device, cache_dtype):
    shapes = {
        LatentAttentionShape(
            heads=2,
            latent_dim=32,
            nope_dim=16,
            rope_dim=16,
            value_dim=16,
            top_k=None if cache_dtype else 8,
        ),
        RopeAndCacheLatentShape(heads=2, nope_dim=16, latent_dim=32, rope_dim=16, interleaved=True),
        RopeAndCacheLatentShape(
            heads=2, nope_dim=16, latent_dim=16, rope_dim=16, interleaved=False, indexer=True
        ),
        IndexerShape(heads=4, head_dim=32, top_k=8),
    }
    assert faults(shapes, device, HALF, cache_dtype) == {}


@pytest.mark.offline
@pytest.mark.parametrize(
    ("capability", "heads", "cache_dtype"),
    [
        *((capability, 16, None) for capability in GPUS),  # DeepSeek at -tp 8
        (90, 8, None),  # Kimi K2 and GLM-5
        (90, 128, None),
        (90, 16, torch.float8_e4m3fn),
        (120, 8, torch.float8_e4m3fn),
    ],
    ids=str,
)
def test_latent_attention_compiles(capability, heads, cache_dtype):
    for shape in (
        LatentAttentionShape(heads=heads, latent_dim=512, nope_dim=128, rope_dim=64, value_dim=128),
        RopeAndCacheLatentShape(
            heads=heads, nope_dim=128, latent_dim=512, rope_dim=64, interleaved=True
        ),
    ):
        for launch in launches_of(shape, capability, cache_dtype=cache_dtype):
            binary = assert_fits(launch)
            assert launch.name != "_paged_attention" or "cp.async" in binary.ptx


@pytest.mark.offline
@pytest.mark.parametrize(("capability", "heads"), [(80, 64), (90, 64), (100, 32), (120, 32)])
def test_the_indexer_compiles(capability, heads):
    shapes = (
        IndexerShape(heads=heads, head_dim=128, top_k=2048),
        RopeAndCacheLatentShape(
            heads=heads, nope_dim=64, latent_dim=64, rope_dim=64, interleaved=False, indexer=True
        ),
        LatentAttentionShape(
            heads=16, latent_dim=512, nope_dim=128, rope_dim=64, value_dim=128, top_k=2048
        ),
    )
    ptx = {x.name: assert_fits(x).ptx for shape in shapes for x in launches_of(shape, capability)}
    assert "cp.async.cg" in ptx["_score_keys"] and "ld.global.v4" in ptx["_pick_top_keys"]
    assert "_list_selected_slots" in ptx
