"""The start-up check of logits cannot be talked into passing."""

import dataclasses
import logging
import re

import pytest
import torch
from msgspec.structs import replace

from aioinfer.errors import ConfigError, FaultError
from aioinfer.kernels import reference
from aioinfer.kernels.selection import KernelCheck
from aioinfer.runner import logits_check
from aioinfer.runner.model_runner import ModelRunner
from aioinfer.runner.request_states import InputBuffers
from tests.kernels.replaying import PretendGpu
from tests.kernels.test_fallbacks import plant, start_and_answer

pytestmark = pytest.mark.offline


@pytest.fixture(autouse=True)
def only_the_logits_are_checked(monkeypatch):
    plant(monkeypatch, None, None)
    monkeypatch.setattr(KernelCheck, "fault", lambda *_: None)


def spoil_decodes(monkeypatch, spoil):
    """In the runner, which torch's kernels and Triton's share."""

    def compute(self, size, adapted, real=ModelRunner._compute):
        real(self, size, adapted)
        if size == 1:
            spoil(self.hidden[0])

    monkeypatch.setattr(ModelRunner, "_compute", compute)


def by_a_part(part):
    return lambda hidden: hidden.mul_(1 + part)


def test_decodes_that_forget_their_context_end_the_start(llama, monkeypatch):
    def advance(self, size, *rest, real=InputBuffers.advance):
        batches = real(self, size, *rest)
        if size > 1:
            return batches
        return [dataclasses.replace(x, seq_lens=x.seq_lens.clamp(max=1)) for x in batches]

    monkeypatch.setattr(InputBuffers, "advance", advance)
    with pytest.raises(FaultError, match=r"Even with torch's kernels.*at most 0\.25%"):
        start_and_answer(llama)


@pytest.mark.parametrize(
    ("settings", "cap"),
    [
        ({"dtype": "float32"}, "0.25%"),
        ({"dtype": "float16"}, "7.50%"),
        ({"dtype": "float16", "kv_cache_dtype": "fp8"}, "40.00%"),
    ],
)
def test_an_error_of_90_percent_passes_in_no_type(llama, monkeypatch, settings, cap):
    spoil_decodes(monkeypatch, by_a_part(0.9))
    with pytest.raises(FaultError, match=f"may explain at most {cap}"):
        llama.start(PretendGpu(), **settings)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_one_token_that_is_not_finite_ends_the_start(llama, monkeypatch, value):
    def logits(self, runner, parts, *rest, real=logits_check.LogitsCheck._logits):
        found = real(self, runner, parts, *rest)
        if len(parts) > 1:
            found[3, 0] = value  # which a median would not notice
        return found

    monkeypatch.setattr(logits_check.LogitsCheck, "_logits", logits)
    with pytest.raises(FaultError, match="not finite"):
        start_and_answer(llama)


def test_a_reference_that_overflows_ends_the_start(llama, monkeypatch):
    monkeypatch.setattr(reference, "activate", lambda *x, real=reference.activate: real(*x) * 1e9)
    with pytest.raises(ConfigError, match=r"not finite in float16.*--dtype bfloat16"):
        llama.start(PretendGpu(), dtype="float16")


def test_a_model_that_amplifies_rounding_gets_a_wider_tolerance_and_a_warning(
    llama, monkeypatch, caplog
):
    spoil_decodes(monkeypatch, by_a_part(0.002))
    fallbacks, _ = start_and_answer(llama)
    assert fallbacks.causes == {}
    [warning] = [each.message for each in caplog.records if each.levelno >= logging.WARNING]
    assert re.search(r"grows from 0.10% to 0.25%, of at most 0.25%.* by 0.20%", warning)


def test_a_sound_model_needs_no_widening(llama, caplog):
    start_and_answer(llama)
    assert "tolerance" not in caplog.text


def test_a_gpus_longer_request_finds_a_fault_of_large_steps(llama, monkeypatch):
    def activate(x, activation):
        return reference.activate(x, activation) * (-1 if len(x) >= 512 else 1)

    def init(self, *args, real=logits_check.LogitsCheck.__init__):
        real(self, *args[:-1], large_steps=True)

    plant(monkeypatch, "activate", activate)
    monkeypatch.setattr(logits_check.LogitsCheck, "__init__", init)
    long = dataclasses.replace(llama, spec=replace(llama.spec, max_length=1024))
    runner = long.start(PretendGpu(), max_num_batched_tokens=1024, kv_cache_memory_bytes=1 << 20)
    kernels = runner.model.kernels
    assert {kernels[x].activate for x in kernels if x.kernel == "activate"} == {reference.activate}


def test_a_kernel_that_raises_only_on_the_real_weights_falls_back(llama, monkeypatch):
    def activate(x, activation):
        raise RuntimeError("out of resource")

    plant(monkeypatch, "activate", activate)
    fallbacks, _ = start_and_answer(llama)
    assert fallbacks.causes == {"activate": "RuntimeError: out of resource"}
