"""Latent attention and its indexer, against float64."""

from dataclasses import replace

import pytest
import torch

from aioinfer.kernels import reference, triton
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.mla import MAX_EXPANDED_BYTES, HeadSizes, Parts
from aioinfer.kernels.shapes.mla import (
    IndexerShape,
    LatentAttentionShape,
    RopeAndCacheLatentShape,
    latent_batch,
)
from aioinfer.kernels.triton import indexer, mla_prompts
from tests.kernels import naive
from tests.kernels.backends import COMPILED, DEVICE, backend_fixture, on
from tests.kernels.checking import faults
from tests.kernels.compiling import assert_fits, launches_of
from tests.kernels.dry_run import GPUS, recording

backend = backend_fixture("reference", "triton", *COMPILED)

DEEPSEEK = HeadSizes(heads=16, latent=512, nope=128, rope=64, value=128)  # at -tp 8
GLM_FLASH = HeadSizes(heads=20, latent=512, nope=192, rope=64, value=256)
SMALL = HeadSizes(heads=3, latent=96, nope=24, rope=8, value=40)
E4M3 = torch.float8_e4m3fn

# With `kv_b_proj`, a result goes through three roundings more than other attention's.
MAX_ROW_ERROR = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def shape_of(sizes, top_k=None):
    heads, latent, nope, rope, value = sizes
    return LatentAttentionShape(
        heads=heads, latent_dim=latent, nope_dim=nope, rope_dim=rope, value_dim=value, top_k=top_k
    )


def contexts(batch, cache):
    """For each real token, the entries up to its own."""
    starts, size = batch.query_start_loc.tolist(), batch.block_size
    cache = naive.exact(cache)
    for row, start, end in zip(batch.rows.tolist(), starts, starts[1:], strict=False):
        for position in batch.positions[start:end].tolist():
            blocks = batch.block_table[row].tolist()
            slots = [blocks[key // size] * size + key % size for key in range(position + 1)]
            yield cache[slots]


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


def multi_head_attention(queries, cache, batch, kv_b_proj, scale):
    """As the paper has it: every head's keys and values are made of the latents."""
    queries, cache, kv_b_proj = map(naive.exact, (queries, cache, kv_b_proj))
    starts, size, latent_dim = batch.query_start_loc.tolist(), batch.block_size, kv_b_proj.shape[2]
    nope_dim, results = queries.shape[2] + latent_dim - cache.shape[1], []
    for index, length in enumerate(batch.seq_lens.tolist()):
        q, key = queries[starts[index] : starts[index + 1]], torch.arange(length)
        entries = cache[batch.block_table[batch.rows[index]].cpu()[key // size] * size + key % size]
        k, v = (entries[:, :latent_dim] @ kv_b_proj.mT).tensor_split([nope_dim], -1)
        k = torch.cat([k, entries[:, latent_dim:].expand(len(k), -1, -1)], -1)
        scores = q.transpose(0, 1) @ k.mT * scale
        scores[:, key > key[length - len(q) :, None]] = -torch.inf
        results.append((scores.softmax(-1) @ v).transpose(0, 1))
    return torch.cat(results)


def check_unabsorbed(kernels, cases, sizes, sequences):
    batch, cache = latent_batch(cases, sequences, sizes.latent + sizes.rope)
    queries = cases.normal(len(batch.tokens), sizes.heads, sizes.nope + sizes.rope)
    queries[-2:] = torch.nan
    weight = cases.normal(sizes.heads, sizes.nope + sizes.value, sizes.latent) / sizes.latent**0.5
    scale = 1.5 * (sizes.nope + sizes.rope) ** -0.5
    found = kernels.plan_latent_attention(batch)(queries, cache, scale, sizes.latent, None, weight)
    wanted = multi_head_attention(queries, cache, batch, weight, scale)
    assert naive.worst_row_error(found[:-2], wanted) <= MAX_ROW_ERROR[found.dtype]
    return batch


def expanded_sequences(batch, sizes):
    tile = mla_prompts.Tile(128, 32, 8, 3)
    lengths = mla_prompts.LongPrompts(batch, sizes, tile, 2).others.seq_lens[:-2]
    return [index for index, length in enumerate(lengths.tolist()) if length == 0]


def test_a_step_of_decodes_takes_queries_that_are_not_absorbed(kernels, cases):
    check_unabsorbed(kernels, cases, SMALL, [(1, 140), (2, 9), (70, 90)])


@on("sm_90", "sm_80", "sm_100", "sm_120")
def test_long_prompts_among_other_sequences(kernels, cases):
    sizes = DEEPSEEK._replace(heads=2)
    batch = check_unabsorbed(kernels, cases, sizes, [(1, 70), (261, 390), (20, 50), (256, 256)])
    assert expanded_sequences(batch, sizes) == [1, 3]


@on("sm_90", "sm_80")
def test_long_prompts_from_an_8_bit_cache(kernels, dtype):
    cases = Cases(DEVICE, dtype, cache_dtype=E4M3)
    check_unabsorbed(kernels, cases, SMALL, [(130, 200), (1, 70)])


@on("sm_90")
def test_prompts_take_turns_with_the_scratch_and_those_past_the_last_stay_absorbed(
    kernels, cases, monkeypatch
):
    """A turn has 256 keys. They end inside jobs, and one prompt takes up three."""
    monkeypatch.setattr(mla_prompts, "MAX_EXPANDED_BYTES", 256 * SMALL.expanded * 2)
    sequences = [(128, 128), (1, 9), (300, 590), (140, 250), (129, 129), (128, 128)]
    batch = check_unabsorbed(kernels, cases, SMALL, sequences)
    assert expanded_sequences(batch, SMALL) == [0, 2, 3, 4]


@on("sm_90")
def test_prompts_are_found_among_hundreds_of_decodes(kernels, cases):
    sequences = [(128, 130), *[(1, 2)] * 520, (131, 131)]
    assert expanded_sequences(check_unabsorbed(kernels, cases, SMALL, sequences), SMALL) == [0, 521]


@on("sm_90")
def test_few_tokens_on_a_long_context_stay_absorbed(cases, monkeypatch):
    """Their few jobs would leave most of the card idle, and the absorbed form splits the keys."""
    monkeypatch.setattr(mla_prompts, "gpu_of", lambda device: GPUS[90])
    batch, _ = latent_batch(cases, [(255, 255), (300, 2000), (300, 2100), (600, 2100)], 2)
    assert expanded_sequences(batch, DEEPSEEK) == [1, 3]


@pytest.mark.parametrize("heads", [16, 128])
def test_the_scratch_and_the_launches_are_bounded_at_any_context(heads):
    cases = Cases(torch.device("meta"), torch.bfloat16)
    batch, cache = latent_batch(cases, [(8192, 163_840)], 576)
    queries, weight = cases.normal(8194, heads, 192), cases.normal(heads, 256, 512)
    with recording() as recorder:
        recorder.strict = True
        triton.plan_latent_attention(batch)(queries, cache, 0.1, 512, None, weight)
    turns = [each for each in recorder.launches if each.name == "_expand_latents"]
    scratch = {tensor for each in turns for tensor in each.args[4:6]}
    assert len(turns) == {16: 7, 128: 16}[heads]
    assert 0.95 < sum(tensor.nbytes for tensor in scratch) / MAX_EXPANDED_BYTES <= 1


@on("reference", "sm_90")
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


def check_indexer(kernels, cases, sequences, heads, top_k, whole_numbers):
    batch, cache = latent_batch(cases, sequences, 24)
    queries = cases.normal(len(batch.tokens), heads, 24)
    weights = cases.normal(len(batch.tokens), heads, dtype=torch.float32)
    if whole_numbers:
        queries, weights, cache = queries.round(), weights.round(), cache.round()
    queries[-2:], weights[-2:] = torch.nan, torch.nan
    found = kernels.plan_indexer(batch)(queries, weights, cache, top_k).tolist()
    for token, keys in enumerate(contexts(batch, cache)):
        scores = naive.exact(weights[token]) @ (naive.exact(queries[token]) @ keys.T).relu()
        best = sorted(zip(scores.tolist(), range(len(keys)), strict=True))[-top_k:]
        assert found[token][: len(keys)] == sorted(position for _, position in best)


@on("reference", "triton", *COMPILED, "sm_100")
def test_the_indexer_selects_the_highest_scores(kernels, cases):
    """The last two have long jobs, of which one starts before its tokens have a choice."""
    sequences = [(1, 3), (1, 200), (4, 14), (2, 90), (19, 150), (21, 22)]
    check_indexer(kernels, cases, sequences, 20, 12, False)


@on("reference", "triton", "sm_90")
@pytest.mark.parametrize("expand", [False, True])
def test_the_indexer_over_pooled_keys(kernels, cases, expand):
    """A pool has four tokens. Its key is NaN unless the pool is complete."""
    batch, cache = latent_batch(cases, [(1, 3), (1, 601), (6, 26), (19, 150), (30, 31)], 24)
    queries = cases.normal(len(batch.tokens), 20, 24).round()
    weights = cases.normal(len(batch.tokens), 20, dtype=torch.float32).round()
    cache = cache.round()
    select = kernels.plan_indexer(replace(batch, tokens_per_entry=4))
    found = select(queries, weights, cache[3::4].contiguous(), 5, expand=expand).tolist()
    for token, context in enumerate(contexts(batch, cache)):
        keys = context[3::4]
        scores = naive.exact(weights[token]) @ (naive.exact(queries[token]) @ keys.T).relu()
        best = sorted(zip(scores.tolist(), range(len(keys)), strict=True))[-5:]
        wanted = sorted(pool for _, pool in best)
        if expand:
            wanted = [at for at in range(len(context)) if at // 4 in [*wanted, len(keys)]]
        assert [at for at in found[token] if at < len(context if expand else keys)] == wanted


@on("reference", "sm_90")
def test_the_indexer_takes_the_later_of_equal_scores(kernels, cases):
    check_indexer(kernels, cases, [(1, 200), (11, 90)], 20, 12, True)


@on("sm_90")
def test_long_jobs_that_are_split_by_keys(kernels, cases):
    check_indexer(kernels, cases, [(9, 2200)], 20, 12, False)


@on("sm_90")
def test_ties_across_the_pickers_blocks(kernels, cases):
    check_indexer(kernels, cases, [(1, 4200)], 1, 4150, True)


@on("reference", "sm_90")
def test_a_step_with_more_scores_than_the_indexer_holds(kernels, cases, monkeypatch):
    """A turn has 12 tokens, and ends inside a sequence."""
    monkeypatch.setattr(indexer, "MAX_SCORES", 12 * 64)
    monkeypatch.setattr(reference.mla, "_MAX_SCORES", 200)
    check_indexer(kernels, cases, [(5, 30), (2, 40), (29, 45), (1, 20)], 20, 12, False)


@on("sm_90")
@pytest.mark.parametrize("cache_dtype", [None, E4M3], ids=str)
def test_the_start_up_check_passes(device, dtype, cache_dtype):
    shapes = {
        shape_of(SMALL, None if cache_dtype else 8),
        RopeAndCacheLatentShape(heads=2, nope_dim=16, latent_dim=32, rope_dim=16, interleaved=True),
        RopeAndCacheLatentShape(
            heads=2, nope_dim=16, latent_dim=16, rope_dim=16, interleaved=False, indexer=True
        ),
        shape_of(SMALL._replace(rope=0), 23),
        RopeAndCacheLatentShape(heads=2, nope_dim=16, latent_dim=32, rope_dim=0, interleaved=False),
        IndexerShape(heads=20, head_dim=24, top_k=12),
        IndexerShape(heads=20, head_dim=24, top_k=5, tokens_per_entry=4, expand=True),
    }
    assert faults(shapes, device, dtype, cache_dtype) == {}


@on("sm_90")
@pytest.mark.parametrize(
    ("module", "shape", "kernel", "is_hit"),
    [
        (mla_prompts, shape_of(SMALL), "_attend_expanded", lambda args, options: args[6] > 0),
        (
            indexer,
            IndexerShape(heads=20, head_dim=24, top_k=12),
            "_score_keys",
            lambda args, options: options["TOKENS"] > 1,
        ),
    ],
    ids=["a-prompts-second-turn", "the-indexers-long-jobs"],
)
def test_the_start_up_check_misses_no_launch(
    device, dtype, monkeypatch, module, shape, kernel, is_hit
):
    def launch(function, grid, *args, launch=module.launch, **options):
        if function.__name__ != kernel or not is_hit(args, options):
            launch(function, grid, *args, **options)

    monkeypatch.setattr(module, "launch", launch)
    [fault] = faults({shape}, device, dtype).values()
    assert "differs" in fault


@pytest.mark.offline
@pytest.mark.parametrize(
    ("capability", "sizes", "cache_dtype"),
    [
        *((capability, DEEPSEEK, None) for capability in GPUS),
        (90, DEEPSEEK._replace(heads=8), None),  # Kimi K2
        (90, DEEPSEEK._replace(heads=128), None),
        (90, GLM_FLASH, None),
        (90, DEEPSEEK, E4M3),
        (120, DEEPSEEK._replace(heads=8), E4M3),
    ],
    ids=lambda value: str(getattr(value, "heads", value)),
)
def test_latent_attention_compiles(capability, sizes, cache_dtype):
    rope = RopeAndCacheLatentShape(
        heads=sizes.heads, nope_dim=sizes.nope, latent_dim=512, rope_dim=64, interleaved=True
    )
    loops = {"_paged_attention", "_multiply_heads", "_expand_latents", "_attend_expanded"}
    launches = [
        launch
        for shape in (shape_of(sizes), rope)
        for launch in launches_of(shape, capability, cache_dtype=cache_dtype)
    ]
    assert loops <= {launch.name for launch in launches}
    for launch in launches:
        binary = assert_fits(launch)
        assert launch.name not in loops or "cp.async" in binary.ptx, (
            f"{launch.name} is not pipelined"
        )


@pytest.mark.offline
@pytest.mark.parametrize(("capability", "heads"), [(80, 64), (90, 64), (100, 32), (120, 32)])
def test_the_indexer_compiles(capability, heads):
    shapes = (
        IndexerShape(heads=heads, head_dim=128, top_k=2048),
        RopeAndCacheLatentShape(
            heads=heads, nope_dim=64, latent_dim=64, rope_dim=64, interleaved=False, indexer=True
        ),
        shape_of(DEEPSEEK, top_k=2048),
    )
    ptx = {x.name: assert_fits(x).ptx for shape in shapes for x in launches_of(shape, capability)}
    assert "cp.async.cg" in ptx["_score_keys"] and "ld.global.v4" in ptx["_pick_top_keys"]
    assert "_list_selected_slots" in ptx


@pytest.mark.offline
@pytest.mark.slow
@pytest.mark.parametrize(("capability", "cache_dtype"), [(80, None), (100, E4M3), (120, None)])
def test_pooled_keys_and_latents_without_rope_compile(capability, cache_dtype):
    """GLM-5.3-Flash at -tp 4. `test_families.py` compiles the whole model for sm_90."""
    shapes = (
        IndexerShape(heads=32, head_dim=128, top_k=512, tokens_per_entry=4, expand=True),
        RopeAndCacheLatentShape(
            heads=16, nope_dim=256, latent_dim=512, rope_dim=0, interleaved=False
        ),
        shape_of(HeadSizes(heads=16, latent=512, nope=256, rope=0, value=256), top_k=2051),
    )
    launches = [
        x for each in shapes for x in launches_of(each, capability, cache_dtype=cache_dtype)
    ]
    assert {"_score_keys", "_cache_latent", "_paged_attention"} <= {x.name for x in launches}
    for launch in launches:
        assert_fits(launch)
