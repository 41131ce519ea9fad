"""Real encoders over HTTP, against transformers in float32."""

import numpy as np
import pytest
import torch
from langchain_openai import OpenAIEmbeddings
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.conftest import downloaded
from tests.servers import Server

MEAN = '{"pooling_type": "MEAN"}'
TEXTS = [
    "query: How tall is the Eiffel Tower?",
    "",
    "Naïve café owners in 東京 love 🦩.",
    "The tower is 330 metres tall, about the same height as an 81-storey building. " * 9,
    "word " * 2000,
    " " * 40_000 + "and then some words",
]


@pytest.mark.parametrize(
    ("name", "longest"),
    [("intfloat/e5-small-v2", 512), ("sentence-transformers/all-MiniLM-L6-v2", 256)],
)
def test_embedders(name, longest):
    folder = downloaded(name)
    inputs = AutoTokenizer.from_pretrained(folder)(
        TEXTS, padding=True, truncation=True, max_length=longest, return_tensors="pt"
    )
    with torch.no_grad():
        states = AutoModel.from_pretrained(folder)(**inputs).last_hidden_state
    expected = torch.nn.functional.normalize((states * inputs.attention_mask[..., None]).sum(1))
    with Server(name, "--dtype", "float32") as server:
        client = server.ready().client()
        for encoding in {}, {"encoding_format": "float"}:  # the SDK's default is base64
            reply = client.embeddings.create(
                model=name, input=TEXTS, extra_body={"truncate_prompt_tokens": -1}, **encoding
            )
            np.testing.assert_allclose([x.embedding for x in reply.data], expected, atol=1e-5)
            assert reply.usage.prompt_tokens == inputs.attention_mask.sum()

        status, refusal = server.call("/v1/embeddings", {"input": TEXTS[:5]})
        assert (status, refusal["error"]["code"]) == (400, "context_length_exceeded")
        assert f"is {longest} tokens, and input 4" in refusal["error"]["message"]
        _, ranking = server.call("/rerank", {"query": TEXTS[0], "documents": TEXTS[1:4]})
        assert ranking["results"][0]["index"] == 2
        assert ranking["results"][0]["relevance_score"] == pytest.approx(
            float(expected[0] @ expected[3]), abs=1e-4
        )
        langchain = OpenAIEmbeddings(
            base_url=f"{server.url}/v1",
            api_key="none",
            model=name,
            check_embedding_ctx_length=False,
        )
        np.testing.assert_allclose(langchain.embed_query(TEXTS[0]), expected[0], atol=1e-5)
        _, refusal = server.call("/v1/embeddings", {"input": [[100_000]]})
        assert "check_embedding_ctx_length=False" in refusal["error"]["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["answerdotai/ModernBERT-base", "sentence-transformers/all-mpnet-base-v2"]
)
def test_larger_encoders(name):
    folder, texts = downloaded(name), [*TEXTS[:4], TEXTS[3] * 2]  # past ModernBERT's window
    inputs = AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        states = AutoModel.from_pretrained(folder)(**inputs).last_hidden_state
    expected = torch.nn.functional.normalize((states * inputs.attention_mask[..., None]).sum(1))
    with Server(name, "--dtype", "float32", "--pooler-config", MEAN) as server:
        _, reply = server.ready().call("/v1/embeddings", {"input": texts, "normalize": True})
        np.testing.assert_allclose([x["embedding"] for x in reply["data"]], expected, atol=1e-5)


@pytest.mark.slow
def test_a_sentiment_classifier():
    folder = downloaded(name := "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    texts = ["A joy from start to end.", "I want my two hours back.", *TEXTS[:3]]
    inputs = AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits
    with Server(name, "--dtype", "float32") as server:
        _, reply = server.ready().call("/classify", {"input": texts, "use_activation": False})
        np.testing.assert_allclose([x["probs"] for x in reply["data"]], expected, atol=1e-4)
        assert [each["label"] for each in reply["data"][:2]] == ["POSITIVE", "NEGATIVE"]


def test_a_cross_encoder():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    folder = downloaded(name)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder)

    def expected(queries, texts, longest):
        inputs = tokenizer(
            queries, texts, padding=True, truncation=True, max_length=longest, return_tensors="pt"
        )
        with torch.no_grad():
            return model(**inputs).logits[:, 0].tolist()

    texts = [text for text in TEXTS[:5] if text]
    with Server(name, "--dtype", "float32") as server:
        for longest in 512, 24, 9:
            body = {"text_1": texts, "text_2": texts[::-1], "truncate_prompt_tokens": longest}
            _, reply = server.ready().call("/v1/score", body)
            scores = [each["score"] for each in reply["data"]]
            assert scores == pytest.approx(expected(texts, texts[::-1], longest), abs=1e-3)

        body = {"query": texts[0], "documents": texts[1:], "top_n": 2, "truncate_prompt_tokens": -1}
        results = server.call("/v1/rerank", body)[1]["results"]
        best = sorted(expected(texts[:1] * 3, texts[1:], 512), reverse=True)[:2]
        assert [each["relevance_score"] for each in results] == pytest.approx(best, abs=1e-3)
        assert results[0]["document"] == {"text": texts[2]} and results[0]["index"] == 1

        status, refusal = server.call("/v1/embeddings", {"input": "a"})
        assert status == 400
        assert refusal["error"]["message"].endswith("It serves /classify, /v1/score, /v1/rerank.")
