"""However a model is split, its shards tile it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from aioinfer.errors import ConfigError
from aioinfer.loader.model_config import read_spec
from aioinfer.models.registry import manifest_of
from aioinfer.specs.parallel import ParallelState
from tests.fuzz import fuzz
from tests.kernels.shapes import TINY


def joined(parts):
    parts = list(parts)
    assert all(parts)
    return [item for part in parts for item in part]


@fuzz(200)
@given(st.integers(1, 8), st.integers(1, 7), st.integers(1, 9), st.data())
def test_the_ranks_tile_the_model(kv_heads, group, depth, data):
    heads, vocabulary = kv_heads * group, data.draw(st.integers(100, 999))
    units = data.draw(st.integers(64, 999) | st.integers(1, 99).map(lambda units: 64 * units))
    tp, pp = data.draw(st.integers(1, heads)), data.draw(st.integers(1, depth))
    ranks = [ParallelState(rank, tp, pp) for rank in range(tp * pp)]
    layers = [rank.own_layers(depth) for rank in ranks[::tp]]
    assert joined(layers) == [*range(depth)]
    assert max(map(len, layers)) - min(map(len, layers)) <= 1
    assert [rank.rank for rank in ranks if rank.reports] == [tp * (pp - 1)]

    stage = ranks[-tp:]
    assert joined(rank.split_units(units).own for rank in stage) == [*range(units)]
    words = [rank.split_vocabulary(vocabulary).own for rank in stage]
    assert len({*map(len, words)}) == 1 and joined(words) == [*range(tp * len(words[0]))]
    assert 0 <= tp * len(words[0]) - vocabulary < tp
    shares = [rank.split_heads(heads, kv_heads) for rank in stage]
    assert joined(share.queries.own for share in shares) == [*range(heads)]
    # KV heads are replicated only when ranks outnumber them.
    assert len(joined(share.kv.own for share in shares)) == max(kv_heads, tp)
    for queries, kv in shares:  # attention pairs a rank's heads with its KV heads in equal groups
        own = [kv_head for kv_head in kv.own for _ in range(len(queries.own) // len(kv.own))]
        assert own == [head // group for head in queries.own]


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "qwen2_moe", "gemma2", "gpt2"])
def test_the_ranks_hold_as_many_parameters_as_transformers_counts(model_type):
    config = AutoConfig.for_model(model_type, tie_word_embeddings=False)  # at a real model's size
    with torch.device("meta"):
        expected = AutoModelForCausalLM.from_config(config).num_parameters()
    spec = read_spec(config.to_dict(), "config.json")
    assert manifest_of(spec).parameters == expected
    ranks = [manifest_of(spec, ParallelState(rank, 2, 3)) for rank in range(6)]
    assert expected <= sum(rank.parameters for rank in ranks) < 1.01 * expected  # norms are copied


def test_a_wide_mlp_is_cut_at_aligned_rows_and_between_quantized_groups():
    assert all(ParallelState(rank, 3).split_units(14_336).own.start % 64 == 0 for rank in range(3))
    parts = (ParallelState(rank, 8).split_units(231 * 128, group=128).own for rank in range(8))
    assert all(part.stop % 128 == 0 for part in parts)


@pytest.mark.parametrize(
    ("parallel", "message"),
    [
        (ParallelState(0, tp_size=5), "-tp 5 .* 4 attention heads"),
        (ParallelState(0, pp_size=3), "2 layers"),
    ],
)
def test_more_ranks_than_parts_are_refused(parallel, message):
    with pytest.raises(ConfigError, match=message):
        manifest_of(TINY, parallel)
