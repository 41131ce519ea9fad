"""Each shard's results, merged, against the slow and obvious computation on the whole cache."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import reference, triton
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.mla import expand_entries
from aioinfer.kernels.selection import KernelCheck
from aioinfer.kernels.shapes.attention import AttentionShape
from aioinfer.kernels.shapes.context_parallel import MergeAttentionShape, MergeCandidatesShape
from aioinfer.kernels.shapes.mla import IndexerShape, LatentAttentionShape
from aioinfer.kernels.shapes.sparse_attention import SparseAttentionShape
from aioinfer.kernels.triton import mla_prompts, simple_attention
from aioinfer.specs.parallel import Shard
from tests.kernels import naive
from tests.kernels.backends import DEVICE, backend_fixture, on
from tests.kernels.compiling import assert_fits
from tests.kernels.dry_run import recording
from tests.kernels.test_fallbacks import spoiled

backend = backend_fixture("reference", "native", "triton", "sm_90")

# (new tokens, length). Some shards have no key of the first two, and the last decode is split.
STEP = [(1, 1), (3, 3), (5, 40), (21, 50), (1, 1100)]
BLOCK_SIZE = 4
SPECS = {
    "causal": AttentionSpec(scale=0.2),
    "window narrower than the shards": AttentionSpec(scale=0.2, window=3),
    "both ways": AttentionSpec(scale=0.2, window=10, causal=False),
}


def whole_and_shards(dtype, sequences, size, shards):
    """A batch with a token of padding and its cache: first whole, and then as each shard."""

    def make(**options):
        return Cases(DEVICE, dtype).batch(sequences, 1, size, padding=1, **options)

    parts = [make(block_size=BLOCK_SIZE, shard=Shard(rank, shards)) for rank in range(shards)]
    return make(block_size=BLOCK_SIZE * shards), parts


def merged(kernels, parts, queries, attend, sinks=None):
    """`attend` takes a shard's batch, its cache and `lse`."""
    lse = torch.full((len(parts), *queries.shape[:2]), -torch.inf, device=DEVICE)
    outputs = [attend(*part, own) for part, own in zip(parts, lse, strict=True)]
    return kernels.merge_attention(torch.stack(outputs), lse, sinks)[:-1]


def check_attention(kernels, plan, dtype, spec, sequences=STEP, has_sinks=False):
    (batch, cache), parts = whole_and_shards(dtype, sequences, 16, 4)
    cases = Cases(DEVICE, dtype, seed=1)
    queries = cases.normal(len(batch.tokens), 4, 16)
    sinks = cases.normal(4, dtype=torch.float32, scale=2) if has_sinks else None

    def attend(own_batch, own_cache, lse):
        return plan(own_batch)(queries, own_cache, spec, lse=lse)

    found = merged(kernels, parts, queries, attend, sinks)
    naive.assert_matches(found, naive.attention(queries, cache, batch, spec, sinks))


@pytest.mark.parametrize("name", SPECS)
def test_attention(kernels, dtype, name):
    check_attention(kernels, kernels.plan_attention, dtype, SPECS[name])


@on("reference", "native", "sm_90")
def test_sinks_count_once_beside_a_soft_cap(kernels, dtype):
    spec = AttentionSpec(scale=0.5, soft_cap=2.0)
    check_attention(kernels, kernels.plan_attention, dtype, spec, has_sinks=True)


@on("sm_90")
def test_the_fallback_kernel(kernels, dtype):
    spec = SPECS["window narrower than the shards"]
    check_attention(kernels, simple_attention.plan_attention, dtype, spec)


@on("sm_90")
def test_a_short_turn_whose_keys_are_split_within_each_shard(kernels, dtype):
    check_attention(kernels, kernels.plan_attention, dtype, SPECS["causal"], [(12, 8400)])


def test_a_nan_in_one_shard_reaches_the_merge(kernels, dtype):
    cases = Cases(DEVICE, dtype)
    outputs, lse = cases.normal(4, 2, 4, 16), cases.normal(4, 2, 4, dtype=torch.float32)
    outputs[2, 0], lse[2, 0] = torch.nan, torch.nan
    found = kernels.merge_attention(outputs, lse, None)
    assert found[0].isnan().all() and found[1].isfinite().all()


def check_latent(kernels, dtype, sequences, select=None):
    heads, latent, nope, rope, value, scale = 2, 32, 16, 16, 16, 0.2
    (batch, cache), parts = whole_and_shards(dtype, sequences, (latent + rope) // 2, 4)
    cases = Cases(DEVICE, dtype, seed=1)
    queries = cases.normal(len(batch.tokens), heads, nope + rope)
    weight = cases.normal(heads, nope + value, latent, scale=latent**-0.5)
    selected = select and select(batch)

    def attend(own_batch, own_cache, lse):
        plan = kernels.plan_latent_attention(own_batch)
        return plan(queries, own_cache.flatten(1), scale, latent, selected, weight, lse)

    wanted = []
    rows = batch.rows.repeat_interleave(batch.query_start_loc.diff())
    for token, row in enumerate(rows):
        seen = torch.arange(int(batch.positions[token]) + 1, device=DEVICE)
        if selected is not None:
            seen = seen[torch.isin(seen, selected[token])]
        entries = naive.exact(cache.flatten(1)[batch.entry_slots(row, seen)])
        keys, values = (entries[:, :latent] @ naive.exact(weight).mT).split([nope, value], -1)
        keys = torch.cat([keys, entries[:, latent:].expand(heads, -1, -1)], -1)
        scores = torch.einsum("hd,hkd->hk", naive.exact(queries[token]), keys) * scale
        wanted.append(torch.einsum("hk,hkd->hd", scores.softmax(-1), values))
    naive.assert_matches(merged(kernels, parts, queries, attend), torch.stack(wanted))


@on("reference", "triton", "sm_90")
def test_latent_attention(kernels, dtype):
    check_latent(kernels, dtype, STEP)


@on("sm_90")
def test_long_prompts_are_expanded_shard_by_shard(kernels, dtype, monkeypatch):
    """The scratch holds one tile, so the second prompt's keys take two passes."""
    monkeypatch.setattr(mla_prompts, "MAX_EXPANDED_BYTES", 1)
    plans = []
    attend = mla_prompts.LongPrompts.attend
    monkeypatch.setattr(
        mla_prompts.LongPrompts, "attend", lambda *args: plans.append(args[0]) or attend(*args)
    )
    check_latent(kernels, dtype, [(130, 130), (2, 9), (140, 700)])
    assert [int(plan.is_absorbed.sum()) for plan in plans] == [2] * 4


@on("reference", "triton", "sm_90")
def test_sparse_attention_takes_a_selection_in_any_order(kernels, dtype):
    def select(batch):
        """Every second token back from its own, so that two of four shards have no key."""
        steps = torch.tensor([4, 0, 10, 2, 8, 6], dtype=torch.int32, device=DEVICE)
        earlier = batch.positions[:, None] - steps
        return torch.where(batch.positions[:, None] < 6, steps // 2, earlier % 2000)

    check_latent(kernels, dtype, [(1, 1), (14, 14), (2, 300)], select)


@on("reference", "triton", "sm_90")
@pytest.mark.parametrize("pool", [1, 8], ids=["keys", "pools longer than a shard's block"])
def test_the_top_k_of_all_shards(kernels, dtype, pool):
    """Inputs are small integers, so that scores are exact and many of them tie."""
    top_k, shards, size = 6, 4, 16
    sequences = [(1, 2), (5, top_k * pool + pool + 2), (10, 26 * pool), (1, 90 * pool)]
    (batch, _), parts = whole_and_shards(dtype, sequences, 1, shards)
    cases = Cases(DEVICE, dtype, seed=1)
    queries = cases.normal(len(batch.tokens), 2, size).round()
    weights = cases.normal(len(batch.tokens), 2, dtype=torch.float32).round()
    keys = [cases.normal(length // pool, size, scale=0.5).round() for _, length in sequences]

    candidates = []
    for own, cache in parts:
        own = replace(own, tokens_per_entry=pool)
        cache = cache.new_full((len(cache), size), torch.nan)
        for row, all_keys in zip(own.rows, keys, strict=False):
            held = all_keys[own.shard.rank :: shards]
            cache[own.entry_slots(row, torch.arange(len(held), device=DEVICE))] = held
        candidates.append(kernels.plan_indexer(own)(queries, weights, cache, top_k))
    selected = kernels.merge_candidates(torch.stack(candidates))
    positions = expand_entries(selected, replace(batch, tokens_per_entry=pool))

    owners = [index for index, (count, _) in enumerate(sequences) for _ in range(count)]
    for token, owner in enumerate(owners):
        length = int(batch.positions[token]) + 1
        seen = naive.exact(keys[owner][: length // pool])
        scores = naive.exact(weights[token]) @ (naive.exact(queries[token]) @ seen.T).relu()
        best = sorted(range(len(seen)), key=lambda entry: (scores[entry], entry))[-top_k:]
        wanted = [at for at in range(length) if at // pool in (*best, length // pool)]
        assert sorted(at for at in positions[token].tolist() if at < length) == wanted


LATENT = {"heads": 2, "latent_dim": 32, "nope_dim": 16, "rope_dim": 16, "value_dim": 16}
SMALL = {"heads": 4, "kv_heads": 1, "head_dim": 16}
CHECKED = {
    "attention": AttentionShape(**SMALL, spec=SPECS["causal"], shards=4),
    "sparse": SparseAttentionShape(**SMALL, top_k=3, tokens_per_entry=4, shards=4),
    "latent": LatentAttentionShape(**LATENT, shards=4),
    "sparse latent": LatentAttentionShape(**LATENT, top_k=6, shards=4),
    "indexer": IndexerShape(heads=2, head_dim=16, top_k=6, shards=4),
    "pools": IndexerShape(heads=2, head_dim=16, top_k=6, tokens_per_entry=8, expand=True, shards=4),
    "merge": MergeAttentionShape(shards=4, heads=4, value_dim=16, sinks=True),
    "top k": MergeCandidatesShape(shards=4, top_k=6),
}


@on("sm_90")
@pytest.mark.parametrize("name", CHECKED)
def test_the_start_up_check_passes_a_kernel_and_not_its_spoiled_copy(kernels, dtype, device, name):
    shape, check = CHECKED[name], KernelCheck(device, dtype)
    assert check.fault(kernels, shape) is None
    wrong = SimpleNamespace(**{shape.kernel: spoiled(getattr(reference, shape.kernel), 1.1)})
    assert "differs" in check.fault(wrong, shape)


def test_the_start_up_check_sees_a_wrong_log_sum_exp(device):
    def plan_attention(batch):
        def attend(*operands, lse):
            output = reference.plan_attention(batch)(*operands, lse=lse)
            lse += 0.01
            return output

        return attend

    wrong = SimpleNamespace(plan_attention=plan_attention)
    assert "differs" in KernelCheck(device, torch.float32).fault(wrong, CHECKED["attention"])


@pytest.mark.offline
@pytest.mark.slow
@pytest.mark.parametrize("capability", [90, 100])
def test_published_sizes_fit_the_card(capability):
    """DeepSeek V3's and V3.2's at -tp 8 -dcp 8, and Qwen3.5-397B's at -tp 8 -dcp 4."""
    latent = {"heads": 128, "latent_dim": 512, "nope_dim": 128, "rope_dim": 64, "value_dim": 128}
    shapes = [
        LatentAttentionShape(**latent, shards=8),
        LatentAttentionShape(**latent, top_k=2048, shards=8),
        IndexerShape(heads=64, head_dim=128, top_k=2048, shards=8),
        MergeAttentionShape(shards=8, heads=16, value_dim=128),
        MergeCandidatesShape(shards=8, top_k=2048),
        AttentionShape(heads=16, kv_heads=1, head_dim=256, spec=SPECS["causal"], shards=4),
    ]
    cases = Cases(torch.device("meta"), torch.bfloat16)
    cases.pipelined = False  # longer inputs launch the same variants
    with recording(capability) as recorder:
        for shape in shapes:
            list(shape.results(triton, cases))
    launches = {launch.variant: launch for launch in recorder.launches}.values()
    assert {"_attend_expanded", "_merge_candidates"} <= {launch.name for launch in launches}
    for launch in launches:
        assert_fits(launch)
