"""Other people's clients, against the real model."""

import json

import aiohttp
import openai
import pytest
from langchain_openai import ChatOpenAI
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from aioinfer.config.model import DEFAULT_MODEL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ASK = {"model": DEFAULT_MODEL, "messages": QUESTION, "temperature": 0, "max_completion_tokens": 24}


def test_the_ready_line_has_a_command_that_works(real):
    import subprocess

    assert f"serves {DEFAULT_MODEL}" in real.log
    command = real.await_log(r"Try: (curl .*)")[1]
    reply = subprocess.run(command, shell=True, check=True, capture_output=True).stdout
    assert json.loads(reply)["choices"][0]["message"]["content"]


def test_openai_replies_are_valid_in_its_own_types(real):
    client = real.client(_strict_response_validation=True)
    raw = client.chat.completions.with_raw_response.create(**ASK, logprobs=True, top_logprobs=2)
    reply = ChatCompletion.model_validate_json(raw.text, strict=True)
    [choice] = reply.choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    assert len(choice.logprobs.content) == reply.usage.completion_tokens
    assert raw.request_id in reply.id

    raw = client.completions.with_raw_response.create(
        model=DEFAULT_MODEL, prompt="The capital of France is", temperature=0, logprobs=1
    )
    assert (
        Completion.model_validate_json(raw.text, strict=True).choices[0].text.startswith(" Paris")
    )
    [card] = client.models.list()
    assert isinstance(card, Model) and client.models.retrieve(DEFAULT_MODEL) == card
    assert (card.id, card.root, card.parent, card.max_model_len) == (card.id, card.id, None, 8192)


def test_openais_stream_accumulator(real):
    ask = ASK | {"n": 2, "temperature": 1, "seed": 1, "logprobs": True}
    client = real.client()
    with client.chat.completions.stream(**ask, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        final = stream.current_completion_snapshot
    whole = client.chat.completions.create(**ask)
    for ours, theirs in zip(final.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert [x.token for x in ours.logprobs.content] == [
            x.token for x in theirs.logprobs.content
        ]
    assert final.usage.total_tokens == whole.usage.total_tokens


async def test_openais_async_client_and_its_errors(real):
    async with real.client(openai.AsyncOpenAI) as client:
        stream = await client.chat.completions.create(**ASK, stream=True)
        assert "Paris" in "".join([chunk.choices[0].delta.content async for chunk in stream])
        with pytest.raises(openai.NotFoundError) as caught:
            await client.chat.completions.create(**ASK | {"model": "gpt-4"})
        assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
        long = [{"role": "user", "content": "a " * 8192}]
        with pytest.raises(openai.BadRequestError) as caught:
            await client.chat.completions.create(**ASK | {"messages": long})
        assert caught.value.code == "context_length_exceeded"
        assert caught.value.body["message"].startswith(
            "This model's maximum context length is 8192"
        )


@pytest.mark.parametrize("version", [aiohttp.HttpVersion10, aiohttp.HttpVersion11])
async def test_a_stream_as_a_plain_client_sees_it(real, version):
    body = ASK | {"stream": True, "n": 2, "stream_options": {"include_usage": True}}
    async with (
        aiohttp.ClientSession(version=version) as session,
        session.post(f"{real.url}/v1/chat/completions", json=body) as response,
    ):
        assert response.content_type == "text/event-stream"
        *events, done, end = (await response.text()).split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    *chunks, last = (ChatCompletionChunk.model_validate_json(event[6:]) for event in events)
    assert last.choices == [] and last.usage.completion_tokens > 2
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    for index in (0, 1):
        first, *rest = (c.choices[0].delta for c in chunks if c.choices[0].index == index)
        assert first.role == "assistant" and rest[0].content
        assert {delta.role for delta in rest} == {None}


def test_continuous_usage(real):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(
        real.stream(prompt="a", max_tokens=4, return_token_ids=True, stream_options=options)
    )
    seen = 0
    for chunk in chunks:
        seen += sum(len(choice["token_ids"]) for choice in chunk["choices"])
        assert chunk["usage"]["completion_tokens"] == seen


def test_langchain(real):
    chat = ChatOpenAI(
        base_url=f"{real.url}/v1", api_key="none", model=DEFAULT_MODEL, temperature=0, max_tokens=24
    )
    reply = chat.invoke(QUESTION)
    assert "Paris" in reply.content and reply.usage_metadata["output_tokens"] > 0
    first, *rest = chat.stream(QUESTION, stream_usage=True)
    streamed = sum(rest, first)
    assert streamed.content == reply.content
    assert streamed.usage_metadata["total_tokens"] == reply.usage_metadata["total_tokens"]
