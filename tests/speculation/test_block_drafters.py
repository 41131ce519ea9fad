"""DFlash, DFlash2, DSpark and Gemma 4's assistants, against the libraries that train them."""

import pytest
import torch

from aioinfer.errors import ConfigError
from tests.checkpoint.folders import edit_json
from tests.kernels.driving import GREEDY
from tests.kernels.replaying import ReplayDevice
from tests.models.hybrid.making import make_hybrid
from tests.speculation.driving import Driver, Recording, prompts_of
from tests.speculation.making import (
    BLOCKS,
    EAGLE_PROMPT,
    Assistant,
    WindowedBlocks,
    make_eagle_target,
    make_gemma,
    write_block,
)
from tests.speculation.test_refusals import refusal
from tests.weights.checkpoints import (
    contents,
    erase,
    from_files,
    read,
    retrained,
    unlisted_tensors,
    write,
)

PROMPTS = prompts_of(21, 3, 9, 1)
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 7, "centroid_intermediate_top_k": 3}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    make_eagle_target(folder := tmp_path_factory.mktemp("target"))
    return folder


@pytest.fixture(scope="module")
def plain_replies(target):
    return Driver(target).generate(PROMPTS)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "as_authors"),
    [*((name, False) for name in BLOCKS), ("dflash", True), ("dflash2", True), ("dspark", True)],
)
def test_a_block_has_the_logits_of_the_speculators_library(target, tmp_path, name, as_authors):
    expected = write_block(tmp_path, name, as_authors)
    driver = Recording(target, {"model": str(tmp_path)})
    driver.generate([EAGLE_PROMPT], 8, GREEDY)
    by_length = {len(each.tokens) - len(EAGLE_PROMPT): each.logits for each in driver.drafts}
    assert_close(torch.stack([by_length[length] for length in (1, 2, 3)]), expected)


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_change_no_token_and_tapes_draft_alike(target, plain_replies, tmp_path, name):
    write_block(tmp_path, name)
    how = {"model": str(tmp_path)}
    eager, taped = Driver(target, how, enforce_eager=True), Driver(target, how)
    assert eager.generate(PROMPTS) == taped.generate(PROMPTS) == plain_replies
    assert eager.stats.accepted_tokens == taped.stats.accepted_tokens
    # DFlash2 drafts only among its few candidates, so shared noise helps it little.
    assert taped.stats.drafted_tokens > taped.stats.accepted_tokens >= 10 * (name != "dflash2")


@pytest.mark.parametrize("kind", ["plain", "hybrid", "windowed"])
def test_blocks_have_transformers_logits_after_hits_and_preemptions(tmp_path, kind):
    folder = tmp_path / "target"
    if kind == "hybrid":
        model = make_hybrid(folder, "qwen3.5")
    else:
        model = make_eagle_target(folder) if kind == "plain" else make_gemma(folder, "gemma4-small")
    reference = WindowedBlocks(tmp_path, model)
    pool = {"kv_cache_memory_bytes": 160 << 10} if kind == "plain" else {}
    driver, plain = Recording(folder, {"model": str(tmp_path)}, **pool), Driver(folder)
    prompts = PROMPTS
    for _ in range(2):
        replies = driver.generate(prompts, 12)
        assert replies == plain.generate(prompts, 12)
        prompts = [reply[:26] for reply in replies]
    assert any(each.cached for step in driver.steps for each in step.admitted)
    assert driver.stats.preemptions or not pool
    assert 10 < driver.stats.accepted_tokens < driver.stats.drafted_tokens
    for each in driver.drafts[::4]:
        assert_close(each.logits, reference.logits(each.tokens, each.drafts))


@pytest.mark.parametrize("name", ["gemma4-small", "gemma4-moe"])
def test_an_assistant_has_transformers_logits_and_changes_no_token(tmp_path, name):
    reference = Assistant(tmp_path, make_gemma(folder := tmp_path / "target", name))
    how = {"method": "mtp", "model": str(tmp_path), "num_speculative_tokens": 3}
    driver, taped = Recording(folder, how), Driver(folder, how)
    assert driver.generate(PROMPTS) == taped.generate(PROMPTS) == Driver(folder).generate(PROMPTS)
    assert 10 < driver.stats.accepted_tokens == taped.stats.accepted_tokens
    for each in driver.drafts[::4]:
        assert_close(each.logits, reference.logits(each.tokens, each.drafts))


def test_an_assistant_scores_only_the_tokens_of_its_best_clusters(tmp_path):
    reference = Assistant(
        tmp_path, make_gemma(folder := tmp_path / "target", "gemma4-small"), **CLUSTERS
    )
    driver = Recording(folder, {"model": str(tmp_path), "num_speculative_tokens": 2})
    driver.generate([EAGLE_PROMPT], 8)
    for each in driver.drafts[:2]:
        expected = reference.logits(each.tokens, each.drafts)
        # transformers gives the other tokens a logit below all the rest.
        expected[expected == expected.amin(1, keepdim=True)] = -torch.inf
        assert_close(each.logits, expected)
        assert each.logits.isfinite().sum(1).tolist() == [3 * 37] * 2


def test_an_assistant_reads_a_scaled_cache_as_its_target_does(tmp_path):
    """Scales that are powers of two change no value, unless a reader leaves them out."""
    Assistant(tmp_path, make_gemma(folder := tmp_path / "target", "gemma4-small"))
    logits = []
    for scale in (0.5, 0.125):
        names = (f"model.layers.{n}.self_attn.{part}_scale" for n in range(2) for part in "kv")
        write(folder, read(folder) | {name: torch.tensor(scale) for name in names})
        driver = Recording(folder, {"model": str(tmp_path)}, kv_cache_dtype="fp8")
        driver.generate([[3, 70, 9]], 8)
        logits.append(driver.drafts[0].logits[0])
    assert (logits[0] - logits[1]).abs().max() < 0.1 * logits[0].std()


def test_a_block_that_would_pass_the_longest_context_is_not_drafted(target, tmp_path):
    write_block(tmp_path, "dflash")
    driver = Driver(target, {"model": str(tmp_path), "num_speculative_tokens": 2}, max_model_len=24)
    assert driver.generate(PROMPTS[2:3], 15) == Driver(target).generate(PROMPTS[2:3], 15)
    assert driver.stats.drafted_tokens


def test_the_most_drafts_follow_the_block_and_the_batch(target, tmp_path):
    write_block(tmp_path, "dflash")

    def most_drafts(prompts, **keys):
        driver = Driver(target, {"model": str(tmp_path)} | keys)
        driver.generate(prompts, 8)
        plans = [x.draft_plan for x in driver.steps if x.decodes == len(prompts) and x.draft_plan]
        return max((plan.tokens for plan in plans), default=0)

    one, two = [[1]], [[1], [2]]
    assert most_drafts(one) == most_drafts(one, num_speculative_tokens=15) == 4
    schedule = {"num_speculative_tokens_per_batch_size": [[1, 1, 3], [2, 8, 0]]}
    assert (most_drafts(one, **schedule), most_drafts(two, **schedule)) == (3, 0)


def test_a_block_drafter_that_overflows_is_given_up(target, plain_replies, tmp_path):
    write_block(tmp_path, "dflash2")
    tensors = read(tmp_path)
    tensors["fc.weight"][0, 0] = torch.inf
    write(tmp_path, tensors)
    driver = Driver(target, {"model": str(tmp_path)})
    assert driver.generate(PROMPTS) == plain_replies
    assert driver.stats.non_finite_drafter_sequences == len(PROMPTS)


def make_pair(tmp_path, name):
    folder, drafter = tmp_path / "target", tmp_path / "drafter"
    if name in BLOCKS:
        make_eagle_target(folder)
        write_block(drafter, name)
    else:
        settings = CLUSTERS if name == "clusters" else {}
        Assistant(drafter, make_gemma(folder, "gemma4-small"), **settings)
    return folder, drafter


@pytest.mark.parametrize("name", ["dflash", "dflash2", "dspark-rnn", "assistant", "clusters"])
def test_other_weights_load_in_place(tmp_path, name):
    folder, drafter = make_pair(tmp_path, name)
    other, other_flag = retrained(folder), {"model": str(retrained(drafter))}
    driver, fresh = Recording(folder, {"model": str(drafter)}), Recording(other, other_flag)
    model = driver.runner.model
    assert not unlisted_tensors(model)
    erase(model)
    from_files(model, other, speculative_config=other_flag)
    assert contents(model) == contents(fresh.runner.model)
    assert driver.generate(prompts_of(9), 4) == fresh.generate(prompts_of(9), 4)
    assert driver.drafts[0].logits.equal(fresh.drafts[0].logits)


@pytest.mark.parametrize("name", ["dflash2", "dspark-rnn", "clusters"])
def test_random_weights_need_only_the_configs_and_may_be_quantized(tmp_path, name):
    folder, drafter = make_pair(tmp_path, name)
    (drafter / "model.safetensors").unlink()
    driver = Driver(folder, {"model": str(drafter), "quantization": "fp8"}, load_format="dummy")
    assert len(driver.generate([[1, 2]], 9)[0]) == 11 and driver.stats.drafted_tokens


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dflash2", "dspark-rnn", "clusters"])
def test_drafting_reads_nothing_on_the_host_and_replays_graphs(tmp_path, name):
    """Three sequences are padded to a graph of four. Memory that was never written is NaN."""
    folder, drafter = make_pair(tmp_path, name)
    if name in BLOCKS:  # two layers are enough, and quicker to interpret
        layers = tuple(f"model.layers.{n}." for n in range(2, 8))
        write(folder, {key: x for key, x in read(folder).items() if not key.startswith(layers)})
        edit_json(folder / "config.json", num_hidden_layers=2)
        edit_json(drafter / "config.json", aux_hidden_state_layer_ids=[1, 2])
    how = {"model": str(drafter), "num_speculative_tokens": 1}
    sizes, prompts = {"max_num_seqs": 4, "max_num_batched_tokens": 8}, prompts_of(2, 1, 1)

    def first_drafts(device=None):
        driver = Driver(folder, how, device, **sizes)
        return driver.generate(prompts, 4, spread=0), driver.proposed, driver.steps

    *expected, _ = first_drafts()
    with ReplayDevice().active() as device:
        *found, steps = first_drafts(device)
    assert found == expected and any(map(any, found[1]))
    assert device.replays >= len(steps) + sum(
        bool(step.draft_plan and step.draft_plan.sequences) for step in steps
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"aux_hidden_state_layer_ids": [2, 9]}, "the layers [2, 9]"),
        ({"mask_token_id": None}, "missing required field `mask_token_id`"),
        ({"mask_token_id": 259}, "within its vocabulary of 259"),
        ({"block_size": 1}, "block_size"),
        ({"markov_head_type": "lstm"}, "markov_head_type"),
        ({"attention_mode": "mla"}, "attention_mode"),
        ({"is_neox_style": False}, "is_neox_style"),
        ({"use_swa": True}, "no sliding_window"),
        ({"conv_kernel_size": 2, "conv_group_size": 5}, "conv_group_size"),
        ({"markov_rank": 0}, "holds markov_head.markov_w1.weight"),
    ],
)
def test_a_block_drafters_config_is_checked(target, tmp_path, settings, message):
    write_block(tmp_path, "dspark")
    edit_json(tmp_path / "config.json", **settings)
    assert message in refusal(target, {"model": str(tmp_path)})


def test_a_drafter_is_refused_for_another_model(tiny, target, tmp_path):
    write_block(tmp_path, "dspark")
    how = {"model": str(tmp_path)}
    assert "states of 32 values, and the model's have 64" in refusal(tiny.folder, how)
    assert "without -pp" in refusal(target, how, pipeline_parallel_size=2)
    assert "describes a block drafter" in refusal(target, how | {"method": "mtp"})
    whole_model = {"model": str(tiny.folder), "method": "mtp"}
    assert "describes a whole model" in refusal(target, whole_model)

    folder, drafter = make_pair(tmp_path, "clusters")
    how = {"model": str(drafter)}
    assert "only for Gemma 4" in refusal(tiny.folder, how)
    assert "it is a drafter" in refusal(drafter, None)
    assert "no sliding_attention layer" in refusal(folder, how, pipeline_parallel_size=4)
    make_gemma(other := tmp_path / "other", "gemma4-moe")
    assert "full_attention heads differ" in refusal(other, how)
    tensors = read(drafter)
    tensors["masked_embedding.token_ordering"][5] = 259
    write(drafter, tensors)
    with pytest.raises(ConfigError, match="outside a vocabulary of 259"):
        Driver(folder, how)
