"""DeepSeek V4 in the publisher's layout, against transformers in float32."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from aioinfer.errors import ConfigError
from aioinfer.loader.model_config import read_spec
from tests import reference
from tests.kernels.driving import Tiny, generate, requests_of
from tests.kernels.replaying import ReplayDevice
from tests.models.deepseek_v4.making import QUANTIZED, TINY, make
from tests.models.test_parity import Rig, assert_equal, random_prompts
from tests.routing_ties import acceptable_logprobs
from tests.servers import Server
from tests.speculation.driving import Driver, Recording, prompts_of
from tests.weights.checkpoints import (
    assert_reloads,
    from_a_stream,
    from_files,
    from_memory,
    read,
    write,
)

MTP = {"method": "mtp", "num_speculative_tokens": 3}
ROOMY = {"kv_cache_memory_bytes": 1 << 22}


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v4")
    return SimpleNamespace(folder=folder, model=make(folder))


def test_alone_batched_and_cached(v4):
    rig, prompts = Rig(v4.folder), random_prompts(1, 17, 45)
    assert_equal(rig.run(prompts[-1:], 10), v4.model)
    outputs = rig.run(prompts, 10)
    assert_equal(outputs, v4.model)
    assert list(outputs)[-1].cached_tokens == 32


def test_chunked_and_preempted(v4):
    rig = Rig(v4.folder, cache_tokens=48, block_size=4, max_num_batched_tokens=7)
    assert_equal(rig.run(random_prompts(2, 3, 1, 2, 23), 16), v4.model)
    assert rig.stats.preemptions


@pytest.mark.parametrize("block_size", [1, 64])
def test_forks_that_share_blocks_within_a_step(v4, block_size):
    """With blocks of 1, a hit ends inside an entry. With 64, a block holds several."""
    shared, *tails = random_prompts(67, 1, 3, 7)
    rig = Rig(v4.folder, block_size=block_size)
    outputs = rig.run([shared + tail for tail in tails], 6)
    assert_equal(outputs, v4.model)
    assert list(outputs)[-1].cached_tokens == 67 // block_size * block_size


def test_the_published_window_and_compression(tmp_path):
    model = make(tmp_path, compress_rate_hca=128, sliding_window=128, index_topk=40)
    assert_equal(Rig(tmp_path, max_num_batched_tokens=100).run(random_prompts(253), 6), model)


def test_a_prefix_comes_back_from_host_memory(v4):
    rig = Rig(v4.folder, cache_tokens=64, block_size=4, kv_offloading_size=0.01)
    first, *others = random_prompts(42, 55, 56, 57)
    for prompt in first, *others:
        rig.run([prompt], 2)
    assert not rig.runner.cache.isnan().all()
    rig.runner.cache.fill_(torch.nan)  # so that only the host can have the prefix
    outputs = rig.run([[*first, 1, 2, 3]], 5)
    assert_equal(outputs, v4.model)
    assert next(iter(outputs)).cached_tokens == 40


def test_a_decode_is_replayed_from_a_tape(v4):
    rig = Rig(v4.folder)
    rig.run(random_prompts(3), 3)
    rig.runner.model.layers = None  # so that only a tape can run
    assert_equal(rig.run([[7, 8, 9]], 24), v4.model)


@pytest.mark.parametrize("quantized", QUANTIZED)
def test_published_quantizations(tmp_path, quantized):
    model = make(tmp_path, quantized)
    assert_equal(Rig(tmp_path).run(random_prompts(27), 3), model)


@pytest.mark.parametrize("quantized", [None, "nvfp4"])
def test_mtp_gives_the_references_logits_and_changes_no_token(tmp_path, quantized):
    """Rejected drafts have finished entries, which the right tokens must overwrite."""
    model, prompts = make(tmp_path, quantized), prompts_of(21, 3)
    driver = Recording(tmp_path, MTP)
    assert driver.generate(prompts) == Driver(tmp_path).generate(prompts)
    assert 5 < driver.stats.accepted_tokens < driver.stats.drafted_tokens
    for each in driver.drafts[::5]:
        expected = model.mtp_logits(each.tokens, each.drafts)
        torch.testing.assert_close(each.logits, expected, atol=2e-3, rtol=0)


def test_checkpoints_that_transformers_saved(v4, tmp_path):
    v4.model.save_pretrained(tmp_path)
    for name in "tokenizer.json", "tokenizer_config.json":
        (tmp_path / name).write_bytes((v4.folder / name).read_bytes())
    assert_equal(Rig(tmp_path).run(random_prompts(20), 2), v4.model)
    write(tmp_path, v4.model.state_dict())  # as a trainer sends them
    assert_equal(Rig(tmp_path).run(random_prompts(20), 2), v4.model)


def test_reloading(tmp_path):
    make(tmp_path / "model", "fp4")
    sources = partial(from_files, speculative_config=MTP), from_memory, from_a_stream

    def first_logits(rig):  # later steps have drafts or not, by how earlier drafts fared
        return torch.cat([*rig.run(random_prompts(19, 3), 1).values()])

    assert_reloads(tmp_path / "model", first_logits, sources, speculative_config=MTP, **ROOMY)


def test_an_8_bit_cache_stays_close(v4):
    [prompt] = random_prompts(30)
    [logprobs] = Rig(v4.folder, kv_cache_dtype="fp8").run([prompt], 1).values()
    assert 1e-3 < (logprobs - reference.logprobs(v4.model, prompt)[-1]).abs().median() < 0.3


@pytest.mark.slow
def test_graphs_hold_tritons_kernels(tmp_path):
    shallow = {"num_hidden_layers": 2, "compress_ratios": [4, 128], "num_hash_layers": 1}
    small = {"max_position_embeddings": 32, "rope_scaling": None, "hc_sinkhorn_iters": 2}
    tiny = Tiny.saved(tmp_path, make(tmp_path, **shallow, **small))
    requests = requests_of(17, 2, wanted=2)
    device = ReplayDevice()
    with device.active():
        runner = tiny.start(device, max_num_batched_tokens=8, **ROOMY)
        replies = generate(runner, requests)
    assert runner.graphs.sizes
    assert replies == [reference.greedy(tiny.model, x.prompt, x.wanted) for x in requests]


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "groups"), [("-tp 2 -pp 2", 2), ("-tp 2", 1)])
def test_several_ranks(tmp_path, flags, groups):
    """With one group of heads, two ranks share its output projection."""
    model, prompts = make(tmp_path, "fp4", o_groups=groups), random_prompts(3, 41)
    flags += " --dtype float32 --max-num-batched-tokens 24"
    with Server(tmp_path, *flags.split()) as server:
        server.ready()
        reply = server.complete(prompts, max_tokens=6, ignore_eos=True, logprobs=0)
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        found = torch.tensor(choice["logprobs"]["token_logprobs"])
        candidates = acceptable_logprobs(model, prompt + choice["token_ids"][:-1])
        assert any(torch.allclose(found, x[-6:].amax(1), atol=2e-4) for x in candidates)


def test_a_hash_table_that_names_missing_experts_is_refused(tmp_path):
    make(tmp_path)
    tensors = read(tmp_path)
    tensors["layers.1.ffn.gate.tid2eid"][5, 1] = TINY["n_routed_experts"]
    write(tmp_path, tensors)
    with pytest.raises(ConfigError, match=r"layers\.1\.ffn\.gate\.tid2eid names experts"):
        Rig(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"compress_ratios": [0, 2, 2, 1]},
        {"scoring_func": "tanh"},
        {"n_shared_experts": 2},
        {"o_groups": 3},
        {"index_head_dim": 4},
        {"num_experts_per_tok": 7},
        {"norm_topk_prob": False},
    ],
    ids=str,
)
def test_settings_that_cannot_be_served_are_named(v4, changes):
    with pytest.raises(ConfigError, match=next(iter(changes))):
        read_spec(TINY | changes, "config.json")
