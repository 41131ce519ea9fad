"""However a model is split, its shards tile it."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aioinfer.checkpoint.sharding import shard_of
from aioinfer.errors import ConfigError
from aioinfer.parallel import ParallelState
from tests.kernels.shapes import LLAMA, TINY, spec


@st.composite
def splits(draw):
    """A model, and for each stage its ranks' shards."""
    kv_heads, depth = draw(st.integers(1, 8)), draw(st.integers(1, 9))
    heads = kv_heads * draw(st.integers(1, 7))
    mlp = draw(st.integers(64, 999) | st.integers(1, 99).map(lambda units: 64 * units))
    model = spec(draw(st.integers(100, 999)), 64, mlp, heads, kv_heads, 8, 16, depth=depth)
    tp, pp = draw(st.integers(1, heads)), draw(st.integers(1, depth))
    shards = [shard_of(model, ParallelState(rank, tp, pp)) for rank in range(tp * pp)]
    return model, [shards[stage * tp : (stage + 1) * tp] for stage in range(pp)]


def joined(parts):
    parts = list(parts)
    assert all(parts)
    return [item for part in parts for item in part]


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(splits())
def test_shards_tile_the_model(split):
    model, stages = split
    assert joined(stage[0].layers for stage in stages) == [*range(len(model.layers))]
    assert max(len(s[0].layers) for s in stages) - min(len(s[0].layers) for s in stages) <= 1
    [reporter] = [shard for stage in stages for shard in stage if shard.parallel.reports]
    assert reporter in stages[-1]
    for stage in stages:
        assert len({(shard.layers, len(shard.vocab)) for shard in stage}) == 1
        assert joined(shard.heads for shard in stage) == [*range(model.heads)]
        assert joined(shard.mlp for shard in stage) == [*range(model.mlp_size)]
        vocab = joined(shard.vocab for shard in stage)
        assert vocab == [*range(len(vocab))] and 0 <= len(vocab) - model.vocab_size < len(stage)
        # KV heads are replicated only when ranks outnumber them.
        assert len(joined(shard.kv_heads for shard in stage)) == max(model.kv_heads, len(stage))
        for shard in stage:  # attention pairs a rank's heads with its KV heads in equal groups
            group = len(shard.heads) // len(shard.kv_heads)
            own = [kv_head for kv_head in shard.kv_heads for _ in range(group)]
            assert own == [head * model.kv_heads // model.heads for head in shard.heads]


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (8, 1), (3, 1), (1, 4), (2, 3)])
def test_the_shards_sizes_add_up_to_the_checkpoints(tp, pp):
    stored = sum(map(math.prod, LLAMA.tensor_shapes().values()))
    shards = [shard_of(LLAMA, ParallelState(rank, tp, pp)) for rank in range(tp * pp)]
    assert sum(shard.parameters for shard in shards) == pytest.approx(stored, rel=1e-4)
    assert all(shard.mlp.start % 64 == 0 for shard in shards)


@pytest.mark.parametrize(
    ("parallel", "message"),
    [
        (ParallelState(0, tp_size=5), "-tp 5 .* 4 attention heads"),
        (ParallelState(0, pp_size=3), "2 layers"),
    ],
)
def test_more_ranks_than_parts_are_refused(parallel, message):
    with pytest.raises(ConfigError, match=message):
        shard_of(TINY, parallel)
