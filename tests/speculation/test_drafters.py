"""A wrong drafter is only slow, so each one's logits are held against another implementation's."""

import pytest
import torch
from msgspec.structs import replace

from tests.checkpoint.folders import edit_json
from tests.kernels.driving import GREEDY
from tests.kernels.replaying import ReplayDevice
from tests.speculation.driving import Driver, Recording, prompts_of
from tests.speculation.making import (
    EAGLE_PROMPT,
    EAGLES,
    MTP_FAMILIES,
    MtpReference,
    NemotronMtp,
    make_eagle_target,
    make_mtp,
    write_eagle,
)
from tests.tiny import make_checkpoint
from tests.weights.checkpoints import read, write

MTP = {"method": "mtp", "num_speculative_tokens": 3}
PROMPTS = prompts_of(21, 3, 9, 1)


@pytest.mark.parametrize("name", MTP_FAMILIES)
def test_mtp_gives_transformers_logits_and_changes_no_token(tmp_path, name):
    make_mtp(tmp_path, name)
    reference, driver = MtpReference(tmp_path), Recording(tmp_path, MTP)
    assert driver.generate(PROMPTS) == Driver(tmp_path).generate(PROMPTS)
    assert 10 < driver.stats.accepted_tokens < driver.stats.drafted_tokens
    for each in driver.drafts[::3]:
        expected = reference.logits(each.tokens, each.drafts)
        torch.testing.assert_close(each.logits, expected, atol=2e-3, rtol=0)


def test_nemotrons_mtp_gives_the_logits_of_transformers_blocks(tmp_path):
    reference, driver = NemotronMtp(tmp_path), Recording(tmp_path, MTP)
    assert driver.generate(PROMPTS) == Driver(tmp_path).generate(PROMPTS)
    assert 10 < driver.stats.accepted_tokens < driver.stats.drafted_tokens
    for each in driver.drafts[::5]:
        expected = reference.logits(each.tokens, each.drafts)
        torch.testing.assert_close(each.logits, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", EAGLES)
def test_eagle3_gives_the_logits_of_the_speculators_library(tmp_path, name):
    make_eagle_target(target := tmp_path / "target")
    expected = write_eagle(tmp_path, name)
    driver = Recording(target, {"model": str(tmp_path), "num_speculative_tokens": 3})
    driver.generate([EAGLE_PROMPT], 8, GREEDY)
    torch.testing.assert_close(driver.drafts[0].logits, expected, atol=2e-3, rtol=0)
    assert driver.generate(PROMPTS) == Driver(target).generate(PROMPTS)
    assert driver.stats.accepted_tokens > 5


def first_logits(target, drafter):
    driver = Recording(target, {"model": str(drafter), "num_speculative_tokens": 3})
    driver.generate([EAGLE_PROMPT], 8, GREEDY)
    return driver.drafts[0].logits


def test_eagle3s_nested_layer_ids_name_the_layers_outputs(tmp_path):
    make_eagle_target(target := tmp_path / "target")
    expected = write_eagle(tmp_path, "original")  # which reads the inputs of layers 2, 4 and 5
    nested = {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}
    edit_json(tmp_path / "config.json", eagle_config=nested)
    torch.testing.assert_close(first_logits(target, tmp_path), expected, atol=2e-3, rtol=0)


def test_eagle3_reads_the_last_layers_output(tmp_path):
    """The drafter reads layer 7's input, which is the last output once that layer is cut off."""
    make_eagle_target(target := tmp_path / "target")
    expected = write_eagle(tmp_path, "qwen3")
    first_token = Driver(target).generate([EAGLE_PROMPT], 1, GREEDY)[0][-1]
    write(target, {key: x for key, x in read(target).items() if ".layers.7." not in key})
    edit_json(target / "config.json", num_hidden_layers=7)
    driver = Recording(target, {"model": str(tmp_path), "num_speculative_tokens": 3})
    driver.generate([EAGLE_PROMPT], 8, replace(GREEDY, biases={first_token: 100}))
    torch.testing.assert_close(driver.drafts[0].logits, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_eagle3_without_a_head_uses_its_tokens_rows_of_the_targets(tmp_path, name):
    head = make_eagle_target(target := tmp_path / "target").lm_head.weight.detach()
    write_eagle(tmp_path, name)
    tensors = read(tmp_path)
    rows = head[tensors["t2d"]] if "t2d" in tensors else head
    write(tmp_path, tensors | {"lm_head.weight": rows})
    expected = first_logits(target, tmp_path)
    write(tmp_path, {key: x for key, x in tensors.items() if key != "lm_head.weight"})
    torch.testing.assert_close(first_logits(target, tmp_path), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen3", {"vocab_size": 256}), ("mistral", {"sliding_window": 8})]
)
def test_a_draft_model_gives_its_own_logits(tiny, tmp_path, family, settings):
    model = make_checkpoint(tmp_path, family, hidden_size=32, **settings)
    driver = Recording(tiny.folder, {"model": str(tmp_path), "num_speculative_tokens": 3})
    assert driver.generate(PROMPTS) == Driver(tiny.folder).generate(PROMPTS)
    assert 10 < driver.stats.accepted_tokens < driver.stats.drafted_tokens
    for each in driver.drafts:
        tokens = torch.tensor([each.tokens + each.drafts[:-1]]).clamp(max=model.vocab_size - 1)
        expected = model(tokens).logits[0, -len(each.drafts) :]
        torch.testing.assert_close(each.logits, expected, atol=2e-3, rtol=0)


def test_a_model_that_drafts_for_itself_is_never_wrong(tiny):
    """Not after falling behind in a crowd, nor after a preemption, nor after a prefix hit."""
    how = {"model": str(tiny.folder), "disable_by_batch_size": 2}
    sizes = {"max_num_seqs": 4, "kv_cache_memory_bytes": 200 << 10}
    driver, plain = Driver(tiny.folder, how, **sizes), Driver(tiny.folder)
    prompts = prompts_of(30, 2, 17, 40, 5)
    for _ in range(3):
        replies = driver.generate(prompts[::-1], 12)
        assert replies == plain.generate(prompts[::-1], 12)
        prompts = [reply[:50] for reply in replies]
    stats = driver.stats
    assert stats.accepted_tokens == stats.drafted_tokens > 30 and stats.preemptions
    assert any(step.sampled > 2 and not step.draft_plan for step in driver.steps)


def test_a_prefix_hit_spares_the_draft_model_too(tiny):
    driver = Driver(tiny.folder, {"model": str(tiny.folder)})
    driver.generate(prompts_of(41), 8)
    driver.steps.clear()
    driver.generate(prompts_of(41), 8)
    _, start, count = memoryview(driver.steps[0].draft_plan.reads).cast("i")
    assert (start, count) == (40, 2)
    assert driver.stats.accepted_tokens == driver.stats.drafted_tokens > 0


@pytest.mark.slow
@pytest.mark.parametrize("method", ["draft_model", "mtp", "eagle3"])
def test_drafting_reads_nothing_on_the_host_and_replays_graphs(tmp_path, method):
    how = MTP | {"method": method, "model": None if method == "mtp" else str(tmp_path)}
    if method == "eagle3":
        write_eagle(tmp_path, "llama")
        make_eagle_target(tmp_path := tmp_path / "target")
    else:
        make_mtp(tmp_path, "glm4.5")
    eager, prompts = Driver(tmp_path, how, max_num_batched_tokens=8), prompts_of(5, 2)
    replies, device = eager.generate(prompts, 6), ReplayDevice()
    with device.active():
        graphed = Driver(tmp_path, how, device, max_num_batched_tokens=8)
        assert graphed.generate(prompts, 6) == replies
    passes = sum(
        1 + 2 * (step.draft_plan.tokens if step.draft_plan and step.draft_plan.sequences else 0)
        for step in graphed.steps
    )
    assert device.replays >= passes and graphed.stats.accepted_tokens
