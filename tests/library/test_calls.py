"""`aioinfer.open` with one rank, in the test's own loop."""

import asyncio
import json

import numpy as np
import pytest
import pytest_asyncio
import torch

import aioinfer
from tests import reference
from tests.models.lora.making import make_adapter
from tests.text.templates import QWEN
from tests.tiny import make_scripted

pytestmark = pytest.mark.asyncio(loop_scope="module")
GREEDY = {"temperature": 0, "ignore_eos": True}
PROMPT = [*range(40)]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def llm(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    adapted = make_adapter(tiny, folder)
    flags = {"dtype": "float32", "max_num_seqs": 2, "lora_modules": {"a": folder}}
    async with aioinfer.open(tiny.folder, **flags) as llm:
        llm.adapted = adapted
        yield llm


async def test_streamed_and_whole_equal_transformers(llm, tiny):
    expected = reference.greedy(tiny, PROMPT, 12)
    stream = llm.generate(np.array(PROMPT), max_tokens=12, **GREEDY)
    pieces = [piece async for piece in stream]
    assert len(pieces) > 1 and [t for piece in pieces for t in piece.token_ids] == expected
    assert (pieces[-1].finish_reason, stream.usage.completion_tokens) == ("length", 12)

    reply = await llm.generate(PROMPT, max_tokens=12, n=2, logprobs=1, prompt_logprobs=0, **GREEDY)
    assert reply.text == "".join(piece.text for piece in pieces) == llm.tokenizer.decode(expected)
    tokens = PROMPT + expected
    truth = reference.logprobs(tiny, tokens)[range(len(tokens) - 1), tokens[1:]].tolist()
    for choice in reply.choices:
        assert [*choice.prompt_logprobs, *choice.logprobs] == pytest.approx(truth, abs=1e-3)
        assert [[*top] for top in choice.top_logprobs] == [[token] for token in expected]


async def test_chats_run_together_and_with_an_adapter(llm, tiny):
    turns = [{"role": "user", "content": "Hi"}]
    prompt = llm.tokenizer.apply_chat_template(turns, add_generation_prompt=True).input_ids
    llm.tokenizer("long", truncation=True, max_length=2)  # which changes that tokenizer for good
    replies = await asyncio.gather(
        llm.chat("Hi", max_tokens=6, **GREEDY), llm.chat(turns, model="a", max_tokens=6, **GREEDY)
    )
    for reply, model in zip(replies, (tiny, llm.adapted), strict=True):
        assert reply.choices[0].token_ids == reference.greedy(model, prompt, 6)


async def test_embed_and_post(llm, tiny):
    with torch.no_grad():
        last = tiny.model(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    vectors = await llm.embed([PROMPT, [1]])
    assert vectors.shape == (2, 64) and vectors.dtype == np.float32
    assert vectors[0] == pytest.approx((last / last.norm()).numpy(), abs=1e-4)
    assert (await llm.post("/tokenize", {"prompt": "a"}))["tokens"] == [256, 97]


async def test_leaving_a_stream_frees_its_row(llm):
    for _ in range(3):  # one more than there are rows
        async for _ in llm.generate("a", max_tokens=30_000, **GREEDY):
            break
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(llm.generate("a", max_tokens=30_000, **GREEDY), 0.05)
    assert (await asyncio.wait_for(llm.generate("a", max_tokens=2, **GREEDY), 10)).choices


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda llm: llm.generate("a", max_token=1), "Did you mean `max_tokens`"),
        (lambda llm: llm.generate("a", temperature=-1), "`temperature` is invalid"),
        (lambda llm: llm.generate("a", stop=object()), "holds a object"),
        (lambda llm: llm.generate("\ud800"), "half of a surrogate pair"),
        (lambda llm: llm.chat("a", model="b"), "'b' is not served"),
        (lambda llm: llm.embed([999]), "token id 999"),
        (lambda llm: llm.post("/nowhere", {}), "There is no route"),
        (lambda llm: llm.post("/v1/completions", {"prompt": "a", "stream": True}), "`stream`"),
        (lambda llm: llm.post("/v1/unload_lora_adapter", {"lora_name": "a"}), "runtime-lora"),
    ],
)
async def test_a_bad_request_is_a_typed_error(llm, call, words):
    with pytest.raises(aioinfer.RequestError, match=words):
        await call(llm)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"tensor_parallel": 2}, "Did you mean `tensor_parallel_size`"),
        ({"block_size": 3}, "--block-size must be"),
        ({"lora_root": "a"}, "allow-runtime-lora"),
        ({"max_model_len": 10**6}, "more than the 32768"),
    ],
)
async def test_a_bad_flag_is_a_typed_error(tiny, flags, words):
    with pytest.raises(aioinfer.ConfigError, match=words):
        async with aioinfer.open(tiny.folder, **flags):
            pass


async def test_thoughts_and_calls_and_use_after_closing(tmp_path):
    call = ['\n{"name": "add", "arguments": {"a"', ": 1}}\n"]
    pieces = ["<think>", "Hmm.", "</think>", "<tool_call>", *call, "</tool_call>"]
    make_scripted(tmp_path, pieces, template=QWEN)
    tools = [{"type": "function", "function": {"name": "add"}}]
    async with aioinfer.open(tmp_path) as llm:
        (whole,) = (await llm.chat("Hi", tools=tools, temperature=0)).choices
        parts = [piece async for piece in llm.chat("Hi", tools=tools, temperature=0)]
    assert (whole.reasoning, whole.finish_reason) == ("Hmm.", "tool_calls")
    calls = [each for piece in parts for each in piece.tool_calls]
    name, arguments = ("".join(getattr(c, field) for c in calls) for field in ("name", "arguments"))
    assert whole.tool_calls == [aioinfer.ToolCall(0, name, arguments)]
    assert ({c.index for c in calls}, name, json.loads(arguments)) == ({0}, "add", {"a": 1})
    with pytest.raises(aioinfer.UnavailableError):
        await llm.chat("Hi")
