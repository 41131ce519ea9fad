"""NaN fails its own sequence and no other: the real scheduler and runner, against transformers."""

import asyncio
import itertools
from array import array
from collections import deque

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModel

import aioinfer
from aioinfer.base.progress import Progress
from aioinfer.checkpoint.adapter import read_adapter
from aioinfer.config.server import Config
from aioinfer.engine.sequence import Sequence
from aioinfer.errors import NonFiniteError
from aioinfer.loader.find import find_checkpoint
from aioinfer.specs.messages import SamplingParams
from tests.checkpoint.folders import edit_json
from tests.families import FAMILIES
from tests.models.hybrid.making import HYBRIDS, make_hybrid
from tests.models.lora.making import make_adapter
from tests.multimodal.making import SeeingModel, user
from tests.quantization.models import make_quantized
from tests.speculation.driving import Driver, prompts_of
from tests.tiny import PAD, make_checkpoint

POISON = PAD
GREEDY = SamplingParams(temperature=0, biases={POISON: -100})
NGRAM = {"method": "ngram", "prompt_lookup_min": 1}
_arrivals = itertools.count()


def spoil(folder, name=("embed_tokens.weight", "embeddings.weight"), row=POISON, value=torch.nan):
    file = folder / "model.safetensors"
    tensors = {key: x.clone() for key, x in load_file(file).items()}
    [key] = [key for key in tensors if key.endswith(name)]
    tensors[key][row] = value
    save_file(tensors, file, {"format": "pt"})


def make_model(folder, name):
    if name in HYBRIDS:
        return make_hybrid(folder, name)
    family, settings = FAMILIES[name]
    return make_checkpoint(folder, family, **settings | {"tie_word_embeddings": False})


def sequence_of(prompt, new_tokens=4, **options):
    options = {"sampling": GREEDY, "order": (0, next(_arrivals))} | options
    return Sequence(tokens=array("i", prompt), max_length=len(prompt) + new_tokens, **options)


def run(driver, *arrivals):
    """Queue one list of sequences before each step. Return the sequences that fail."""
    scheduler, runner, arrivals = driver.scheduler, driver.runner, deque(arrivals)
    pending, failed = deque(), []
    while True:
        while len(pending) < 2:
            for sequence in arrivals.popleft() if arrivals else ():
                scheduler.add(sequence)
            if not (step := scheduler.schedule()):
                break
            runner.forward(step, lambda id, _: np.array(driver._prompts[id], np.int32))
            pending.append(runner.sample(step))
        if pending:
            failed += scheduler.confirm(pending.popleft().wait())
        elif not arrivals:
            return failed


def assert_right(model, *sequences):
    for each in sequences:
        prompt, reply = each.tokens[: each.prompt_length], each.tokens[each.prompt_length :]
        with torch.no_grad():
            logits = model(torch.tensor([each.tokens[:-1]])).logits[0, len(prompt) - 1 :]
        logits[:, POISON] -= 100
        assert each.finish_reason == "length" and list(reply) == logits.argmax(-1).tolist()


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("llama2", "auto"),
        ("llama2", "torch"),
        ("gemma3", "auto"),
        ("deepseek-v3", "auto"),
        ("deepseek-v3.2", "auto"),
        ("qwen3.5", "torch"),
    ],
)
def test_a_prefix_that_was_computed_beside_nan_reaches_nobody(tmp_path, name, kernels):
    model = make_model(tmp_path, name)
    spoil(tmp_path)
    sizes = {"max_num_batched_tokens": 48, "max_num_seqs": 4, "kv_offloading_size": 0.001}
    driver = Driver(tmp_path, kernels=kernels, **sizes)
    stem, other = prompts_of(18, 9)
    poisoned = sequence_of([*stem, POISON, 1])
    neighbour = sequence_of(other)
    same_step, next_step, later, last = (sequence_of([*stem, token]) for token in range(4))

    failed = run(driver, [poisoned, neighbour, same_step], [next_step], [], [later])
    failed += run(driver, [last])
    assert failed == [poisoned] and len(poisoned.tokens) == poisoned.prompt_length
    assert_right(model, neighbour, same_step, next_step, later, last)
    assert last.cached_tokens == 16 and not neighbour.is_isolated
    assert driver.stats.non_finite_sequences == 1


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("name", ["gpt-oss", "nemotron-3", "qwen3-next", "awq", "fp8-block"])
def test_no_kernel_carries_nan_to_another_sequence_of_the_step(tmp_path, name, kernels):
    is_quantized = name in ("awq", "fp8-block")
    model = (
        make_quantized(tmp_path, name, "mixtral") if is_quantized else make_model(tmp_path, name)
    )
    spoil(tmp_path)
    left, right = map(sequence_of, prompts_of(5, 6))
    poisoned = sequence_of([POISON, 1, 2, POISON])
    assert run(Driver(tmp_path, kernels=kernels), [left, poisoned, right]) == [poisoned]
    assert_right(model, left, right)
    assert not (left.is_isolated or right.is_isolated)


def test_nor_to_another_text_of_an_encoders_step(tmp_path):
    model = make_checkpoint(tmp_path, "bert", AutoModel, num_key_value_heads=4)
    spoil(tmp_path, "word_embeddings.weight")
    options = {"pooling": "mean", "reads_cache": False, "may_be_chunked": False}
    texts = [1, 2, 3], [POISON, 4, POISON], [5, 6, 7, 8]
    left, poisoned, right = (sequence_of(text, 0, **options) for text in texts)
    assert run(Driver(tmp_path, max_model_len=16), [left, poisoned, right]) == [poisoned]
    for each in left, right:
        mean = model(torch.tensor([each.tokens])).last_hidden_state[0].mean(0).detach().numpy()
        assert np.frombuffer(each.vector, np.float32) == pytest.approx(mean, abs=1e-4)
        assert not each.is_isolated


def make_overflowing_adapter(model, folder):
    """Its weights are finite, and its activations are not."""
    make_adapter(model, folder)
    tensors = load_file(file := folder / "adapter_model.safetensors")
    save_file({key: 1e20 * x for key, x in tensors.items()}, file)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_nor_from_one_adapter_to_another(tiny, tmp_path, kernels):
    sound = make_adapter(tiny, tmp_path / "1")
    make_overflowing_adapter(tiny, tmp_path / "2")
    driver = Driver(tiny.folder, kernels=kernels, enable_lora=True)
    projections = find_checkpoint(Config(model=str(tiny.folder)), Progress()).projections
    for id in 1, 2:
        driver.runner.adapters.read(id, read_adapter(tmp_path / str(id), projections, 8))
    overflowing, plain, adapted = (
        sequence_of([1, 2, 3, 4, 5], adapter=id, cache_key=b"%r" % id) for id in (2, None, 1)
    )
    assert run(driver, [overflowing, plain, adapted]) == [overflowing]
    assert_right(tiny, plain)
    assert_right(sound, adapted)
    assert not (plain.is_isolated or adapted.is_isolated)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("poisoned")
    model = make_checkpoint(folder)
    spoil(folder)
    model.folder = folder
    return model


def test_the_blocks_of_a_client_that_has_left_are_dropped_too(llama):
    driver, [stem] = Driver(llama.folder, kernels="torch"), prompts_of(12)
    poisoned, clean = sequence_of([*stem, POISON]), sequence_of([*stem, 1])

    def leave():
        driver.scheduler.finish(poisoned, "abort")
        yield clean

    assert not run(driver, [poisoned], leave())
    assert_right(llama, clean)


def test_a_reply_fails_when_it_draws_the_token_and_not_if_that_is_its_last(llama):
    driver, forced = Driver(llama.folder), SamplingParams(temperature=0, biases={POISON: 100})
    goes_on = sequence_of([1, 2], sampling=forced)
    stops = sequence_of([1, 2], sampling=forced, stop_tokens=frozenset([POISON]))
    assert run(driver, [goes_on, stops]) == [goes_on]
    assert (list(stops.tokens), stops.finish_reason) == ([1, 2, POISON], "stop")


def test_pages_and_rows_that_held_nan_serve_the_next_sequences(llama):
    driver = Driver(llama.folder, NGRAM, kv_cache_memory_bytes=1 << 16)
    poisoned = [sequence_of([token, *[POISON] * 60]) for token in range(6)]
    assert run(driver, poisoned) == poisoned
    clean = [sequence_of(prompt * 2, 12) for prompt in prompts_of(3, 5, 7, 9)]
    assert not run(driver, clean)
    assert_right(llama, *clean)
    assert not any(each.is_isolated for each in clean)


@pytest.mark.parametrize("pooling", ["last", "mean", "cls"])
def test_an_embedding_fails_and_leaves_nothing_in_its_row(llama, pooling):
    driver, [text] = Driver(llama.folder, max_num_seqs=1), prompts_of(20)
    poisoned, clean = (
        sequence_of(tokens, 0, pooling=pooling, reads_cache=pooling == "last")
        for tokens in ([*text, POISON], text)
    )
    assert run(driver, [poisoned, clean]) == [poisoned]
    with torch.no_grad():
        hidden = llama.model(torch.tensor([text])).last_hidden_state[0]
    right = {"last": hidden[-1], "mean": hidden.mean(0), "cls": hidden[0]}[pooling]
    assert np.frombuffer(clean.vector, np.float32) == pytest.approx(right.numpy(), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "value"),
    [("lm_head.weight", torch.nan), ("lm_head.weight", torch.inf), ("embed_tokens.weight", 1e25)],
    ids=["NaN logit", "infinite logit", "a norm that overflows to zeros"],
)
def test_finite_hidden_states_are_not_enough(tmp_path, name, value):
    make_checkpoint(tmp_path)
    spoil(tmp_path, name, value=value)
    sequence = sequence_of([1, POISON], sampling=SamplingParams(allowed_bits=b"\6"))
    assert run(Driver(tmp_path), [sequence]) == [sequence]


def test_a_wrong_draft_that_is_nan_fails_nothing(llama, tmp_path):
    """The drafter's logits are NaN at one token, which it therefore always proposes."""
    make_checkpoint(tmp_path)
    spoil(tmp_path, "lm_head.weight")
    speculation = {"model": str(tmp_path), "num_speculative_tokens": 2}
    sequences = [sequence_of(prompt, 8) for prompt in prompts_of(5, 11)]
    assert not run(Driver(llama.folder, speculation, kernels="torch"), sequences)
    assert_right(llama, *sequences)
    assert all(each.is_isolated for each in sequences)


def test_nan_in_a_drafter_changes_no_reply_and_spoils_no_later_drafts(tmp_path, caplog):
    """The drafter is the model itself, but for one embedding, so its other drafts are all right."""
    model = make_checkpoint(tmp_path / "target")
    make_checkpoint(tmp_path / "drafter")
    spoil(tmp_path / "drafter")
    driver = Driver(tmp_path / "target", {"model": str(tmp_path / "drafter")}, kernels="torch")
    [stem], stats = prompts_of(12), driver.stats
    poisoned, clean = (sequence_of([*stem, token], 8) for token in (POISON, 1))
    assert not run(driver, [poisoned])
    assert stats.non_finite_drafter_sequences == caplog.text.count("without drafts") == 1

    wrong_drafts = stats.drafted_tokens - stats.accepted_tokens
    assert not run(driver, [clean])
    assert_right(model, poisoned, clean)
    assert clean.cached_tokens == 12 and stats.accepted_tokens > 3
    assert stats.drafted_tokens - stats.accepted_tokens == wrong_drafts


async def test_an_image_whose_features_overflow_fails_only_its_own_requests(tmp_path, caplog):
    """The vision encoder overflows on any blue. All the prompts share the blocks of their text."""
    SeeingModel(tmp_path, "smolvlm")
    edit_json(tmp_path / "preprocessor_config.json", image_mean=[0, 0, 0])
    spoil(tmp_path, "patch_embedding.weight", row=(slice(None), 2), value=3e38)
    async with aioinfer.open(tmp_path, dtype="float32", kernels="torch", block_size=4) as llm:

        async def describe(colour, salt="shared"):
            messages = [user("Say what this picture shows.", Image.new("RGB", (16, 16), colour))]
            return (await llm.chat(messages, max_tokens=6, temperature=0, cache_salt=salt)).text

        right = await describe("red", "alone")
        for _ in range(2):  # the second time, both images' features are in the encoder cache
            asked = map(describe, ["blue", "red"])
            blue, red = await asyncio.gather(*asked, return_exceptions=True)
            assert isinstance(blue, NonFiniteError) and red == right
    assert caplog.text.count("not finite") == 2
