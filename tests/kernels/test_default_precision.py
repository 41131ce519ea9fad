"""What a CPU's default promises: bfloat16's accuracy, and the same reply in any batch."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from aioinfer.kernels.native import Native
from tests.kernels.backends import ON_GPU
from tests.models.test_bfloat16 import STORY
from tests.models.test_parity import Rig, random_prompts
from tests.tiny import make_checkpoint

pytestmark = pytest.mark.skipif(ON_GPU, reason="the C kernels are for a CPU")

FLAGS = {"dtype": "auto", "kv_cache_memory_bytes": 32 << 20, "max_model_len": 256}


def logprobs_of(rig, prompts, count):
    return list(rig.run(prompts, count).values())


@pytest.fixture(scope="module")
def bfloat16_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bfloat16")
    make_checkpoint(folder, "mistral", sliding_window=70).bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "half"])
def test_every_16_bit_type_takes_the_defaults_path(bfloat16_folder, dtype):
    prompts = random_prompts(20)
    [default] = logprobs_of(Rig(bfloat16_folder, dtype="auto"), prompts, 3)
    rig = Rig(bfloat16_folder, dtype=dtype)
    assert any(isinstance(each, Native) for each in rig.runner.model.kernels.values())
    assert torch.equal(logprobs_of(rig, prompts, 3)[0], default)


def test_logits_do_not_depend_on_the_batch_the_chunks_or_the_prefix_cache(bfloat16_folder):
    prompts = random_prompts(150, 1, 17, 64, 33)
    rig = Rig(bfloat16_folder, dtype="auto")
    alone = [logprobs_of(rig, [prompt], 10)[0] for prompt in prompts]
    cached = logprobs_of(rig, prompts, 10)
    together = logprobs_of(Rig(bfloat16_folder, dtype="auto"), prompts, 10)
    chunked = logprobs_of(Rig(bfloat16_folder, dtype="auto", max_num_batched_tokens=7), prompts, 10)
    for others in cached, together, chunked:
        assert all(map(torch.equal, alone, others))


@pytest.fixture(scope="module")
def real_run(real_model, real_tokenizer):
    """Prompts that end at many places of a text, and the default's logprobs for each."""
    tokens = real_tokenizer(STORY).input_ids
    prompts = [tokens[:length] for length in range(len(tokens), 4, -3)]
    return tokens, prompts, logprobs_of(Rig(real_model, **FLAGS), prompts, 3)


@torch.inference_mode()
def test_the_real_model_is_at_least_as_accurate_as_transformers_bfloat16(
    real_model, real_run, record_property
):
    tokens, prompts, found = real_run
    ends = [len(prompt) - 1 for prompt in prompts]
    exact, theirs = (
        AutoModelForCausalLM.from_pretrained(real_model, dtype=dtype)(torch.tensor([tokens]))
        .logits[0]
        .float()
        .log_softmax(-1)
        for dtype in (torch.float32, torch.bfloat16)
    )
    likeliest = exact[ends].topk(20).indices
    ours = torch.stack([logprobs[0] for logprobs in found])
    our_error, their_error = (
        (each - exact[ends]).gather(1, likeliest).abs().mean() for each in (ours, theirs[ends])
    )
    record_property("mean error", f"{our_error:.4f}, and in transformers {their_error:.4f}")
    assert our_error <= their_error


def test_the_real_model_gives_the_same_logits_alone_and_in_a_batch(real_model, real_run):
    _, prompts, together = real_run
    rig = Rig(real_model, **FLAGS)
    for index in -1, -12:
        assert torch.equal(logprobs_of(rig, [prompts[index]], 3)[0], together[index])
