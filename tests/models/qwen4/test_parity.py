"""Qwen4 and Qwen3.8-Flash-Next, through the scheduler and the runner, against transformers."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.checkpoint.folders import edit_json
from tests.kernels.replaying import ReplayDevice
from tests.models.qwen4.making import NO_ROUTING, TABLE, Mtp, make_qwen4, quantize_table
from tests.models.test_parity import Rig, assert_equal, random_prompts
from tests.speculation.driving import Driver, Recording, prompts_of
from tests.tiny import EOS
from tests.weights.checkpoints import assert_reloads, read, write

CHUNKED = {"block_size": 4, "max_num_batched_tokens": 21}  # chunks for both kinds of scan
MTP = {"method": "mtp", "num_speculative_tokens": 3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_qwen4(tmp_path_factory.mktemp("qwen4"))


@pytest.mark.parametrize("name", ["qwen4", "qwen4-moe", "flash-next", "odd"])
def test_alone_batched_cached_chunked_and_preempted(name, tmp_path):
    model = make_qwen4(tmp_path, name)
    *prompts, long = random_prompts(1, 17, 16, 33, 70)
    rig = Rig(tmp_path)
    assert_equal(rig.run([long], 6), model)
    assert_equal(outputs := rig.run([*prompts, long], 6), model)
    assert list(outputs)[-1].cached_tokens == 64

    rig = Rig(tmp_path, cache_tokens=75, **CHUNKED)
    assert_equal(rig.run([long], 4), model)
    assert_equal(rig.run(prompts, 40), model)
    assert rig.stats.preemptions


def test_ngrams_end_at_the_end_of_a_text(model):
    prompt = [EOS, 5, 6, EOS, 7, EOS, EOS, 8, 9, 10, EOS]
    assert_equal(Rig(model.folder, max_num_batched_tokens=3).run([prompt], 3), model)


def test_runs_that_are_longer_than_a_block(model):
    rig = Rig(model.folder, block_size=2, max_num_batched_tokens=7)
    for cached in 0, 30:
        assert_equal(outputs := rig.run(random_prompts(31), 4), model)
        assert next(iter(outputs)).cached_tokens == cached


def test_prompts_come_back_from_the_host(model):
    rig = Rig(model.folder, cache_tokens=60, kv_offloading_size=0.01, **CHUNKED)
    first, *others = random_prompts(41, 50, 51, 52)
    for prompt in first, *others:
        rig.run([prompt], 1)
    assert_equal(outputs := rig.run([first], 4), model)
    assert next(iter(outputs)).cached_tokens == 40


def test_small_steps_are_replayed_from_tapes(tmp_path):
    make_qwen4(tmp_path).bfloat16().save_pretrained(tmp_path)
    taped, eager = (Rig(tmp_path, dtype="auto", enforce_eager=each) for each in (False, True))
    first, second = random_prompts(14, 14)
    taped.run([first], 2)
    taped.runner.model.layers = None  # so that only a tape can run
    [found], [expected] = (rig.run([second], 12).values() for rig in (taped, eager))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_fp8_in_blocks_with_an_fp8_table(tmp_path):
    """As Qwen publishes it, with smaller blocks. The gates and the indexer are left whole."""
    model = make_qwen4(tmp_path)
    quantize_table(model, "float8")
    tensors = read(tmp_path)
    for key, weight in list(tensors.items()):
        if re.search(r"(\.(q|k|v|o|out|gate|up|down)_proj|in_proj_(qkv|z))\.weight", key):
            scales = torch.max_pool2d(weight.abs()[None], 16)[0] / 448
            spread = torch.kron(scales, torch.ones(16, 16))
            tensors[key] = (weight / spread).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = scales
    dense = read(tmp_path) | {
        key: tensors[key].float() * torch.kron(scales, torch.ones(16, 16))
        for name, scales in tensors.items()
        if (key := name.removesuffix("_scale_inv")) != name
    }
    dense = {key: each for key, each in dense.items() if TABLE not in key}
    write(tmp_path, dense | {f"{TABLE}.weight": model.get_submodule(TABLE).weight.data})
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")

    write(tmp_path, tensors)
    whole = [
        key[:-7] for key in dense if key.endswith(".weight") and f"{key}_scale_inv" not in tensors
    ]
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    quantization |= {"weight_block_size": [16, 16], "modules_to_not_convert": whole}
    edit_json(tmp_path / "config.json", quantization_config=quantization)
    assert_equal(Rig(tmp_path).run(random_prompts(20), 3), model)


@pytest.mark.parametrize("format", ["float8", "nvfp4"])
def test_a_quantized_table(format, tmp_path):
    model = make_qwen4(tmp_path)
    quantize_table(model, format)
    assert_equal(Rig(tmp_path).run(random_prompts(20), 3), model)


def test_a_table_in_one_tensor(tmp_path):
    model = make_qwen4(tmp_path)
    tensors = {key: each for key, each in read(tmp_path).items() if TABLE not in key}
    write(tmp_path, tensors | {f"{TABLE}.weight": model.get_submodule(TABLE).weight.data})
    assert_equal(Rig(tmp_path).run(random_prompts(20), 3), model)


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_other_weights_load_in_place(format, tmp_path):
    model = make_qwen4(tmp_path / "model")
    if format:
        quantize_table(model, format)
    assert_reloads(model.folder)


def test_mtp_gives_the_references_logits_and_changes_no_token(tmp_path):
    model = make_qwen4(tmp_path, **NO_ROUTING)
    mtp = Mtp(model)
    mtp.save(tmp_path)
    prompts, driver = prompts_of(21, 3), Recording(tmp_path, MTP)
    assert driver.generate(prompts) == Driver(tmp_path).generate(prompts)
    assert 5 < driver.stats.accepted_tokens < driver.stats.drafted_tokens
    for each in driver.drafts[::6]:
        expected = mtp.logits(model, each.tokens, each.drafts)
        torch.testing.assert_close(each.logits, expected, atol=2e-3, rtol=0)


@pytest.mark.slow
def test_graphs_hold_every_step_with_mtp(tmp_path):
    """Triton's kernels are emulated, on a device that fails any read on the host."""
    Mtp(
        make_qwen4(tmp_path, num_hidden_layers=2, full_attention_interval=2, ple_layer_ids=[1])
    ).save(tmp_path)
    prompts, device = prompts_of(13, 2), ReplayDevice()
    replies = Driver(tmp_path, max_num_batched_tokens=8).generate(prompts, 3)
    with device.active():
        graphed = Driver(tmp_path, MTP, device, max_num_batched_tokens=8)
        assert graphed.generate(prompts, 3) == replies
    assert device.replays > len(graphed.steps) and graphed.stats.drafted_tokens
