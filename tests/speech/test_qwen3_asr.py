"""A tiny Qwen3-ASR over HTTP, in both published layouts, against transformers and its processor."""

import base64
import shutil

import pytest
import torch

from tests.multimodal.files import audio_file
from tests.servers import Server
from tests.speech.making import babble, make_qwen3_asr, post_form, to_qwens_own_layout
from tests.weights.checkpoints import assert_reloads

pytestmark = pytest.mark.offline

pytest.importorskip("transformers.models.qwen3_asr")

FLAGS = "--dtype", "float32", "--max-num-batched-tokens", 24, "--kv-cache-memory-bytes", 1 << 22


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return make_qwen3_asr(tmp_path_factory.mktemp("qwen3_asr"))


@pytest.fixture(scope="module")
def server(qwen):
    with Server(qwen[0].folder, *FLAGS, "--served-model-name", "asr") as server:
        yield server.ready()


def transcribe(server, samples, **fields):
    return server.client().audio.transcriptions.create(
        model="asr",
        file=audio_file(samples),
        extra_body={"max_completion_tokens": 8, "ignore_eos": True},
        **fields,
    )


@torch.no_grad()
def assert_greedy(qwen, inputs, tokens, logprob):
    """`logprob` is the mean over the tokens."""
    model, _ = qwen
    ids = torch.cat([inputs.pop("input_ids"), torch.tensor([tokens[:-1]])], 1)
    del inputs["attention_mask"]
    expected = model(input_ids=ids, **inputs).logits[0, -len(tokens) :].log_softmax(-1)
    chosen = expected[range(len(tokens)), tokens]
    assert len(tokens) == 8 and (expected.amax(-1) - chosen).max() < 1e-3
    assert logprob == pytest.approx(float(chosen.mean()), abs=2e-4)


def assert_transcribes(server, qwen, samples, **fields):
    [segment] = transcribe(server, samples, response_format="verbose_json", **fields).segments
    assert (segment.start, segment.end) == (0, len(samples) / 16000)
    inputs = qwen[1].apply_transcription_request(samples, **fields)
    assert_greedy(qwen, inputs, segment.tokens, segment.avg_logprob)


@pytest.mark.parametrize(
    ("seconds", "fields"),
    [(0.2, {"language": "de"}), (3, {"language": "en", "prompt": "Names: Ada"}), (5.37, {})],
)
def test_it_equals_transformers_chunked_and_cached(server, qwen, seconds, fields):
    hits = server.metric("vllm:prefix_cache_hits_total")
    for _ in range(2):
        assert_transcribes(server, qwen, babble(seconds), **fields)
    assert server.metric("vllm:prefix_cache_hits_total") >= hits + 32


def test_clips_with_the_same_placeholders_share_no_block(server, qwen):
    """Only the first block, which ends before the clip's first token, can be a hit."""
    assert_transcribes(server, qwen, babble(4, seed=1))
    hits = server.metric("vllm:prefix_cache_hits_total")
    assert_transcribes(server, qwen, babble(4, seed=2))
    assert server.metric("vllm:prefix_cache_hits_total") == hits + 16


def test_it_hears_audio_in_a_chat(server, qwen):
    samples = babble(2.5)
    audio = {"data": base64.b64encode(audio_file(samples)).decode(), "format": "wav"}
    messages = [{"role": "user", "content": [{"type": "input_audio", "input_audio": audio}]}]
    body = {"max_tokens": 8, "temperature": 0, "logprobs": True, "return_token_ids": True}
    status, reply = server.call("/v1/chat/completions", body | {"messages": messages})
    assert status == 200, reply
    [choice] = reply["choices"]
    logprob = sum(each["logprob"] for each in choice["logprobs"]["content"]) / 8
    assert_greedy(qwen, qwen[1].apply_transcription_request(samples), choice["token_ids"], logprob)


def test_it_does_not_translate(server):
    status, refusal = post_form(server, audio_file(babble(1)), "translations")
    assert status == 400 and "only transcribes" in refusal


@pytest.mark.slow
def test_qwens_own_layout_on_two_ranks(qwen, tmp_path):
    to_qwens_own_layout(folder := shutil.copytree(qwen[0].folder, tmp_path / "own"))
    with Server(folder, *FLAGS, "-tp", 2, "--served-model-name", "asr") as server:
        assert_transcribes(server.ready(), qwen, babble(3.3), language="fr")


def test_weights_load_in_place(qwen, tmp_path):
    assert_reloads(shutil.copytree(qwen[0].folder, tmp_path / "model"))
