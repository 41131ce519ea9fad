"""Four real models in one process, through OpenAI's SDK, with one replaced meanwhile."""

import base64
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.conftest import downloaded
from tests.multi_model.conftest import serve

pytestmark = pytest.mark.slow

QUERY = "How tall is the Eiffel Tower?"
TEXTS = ["Naïve café owners love flamingos.", "The Eiffel Tower is 330 metres tall."]


@torch.inference_mode()
def embeddings_of(folder):
    inputs = AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    states = AutoModel.from_pretrained(folder)(**inputs).last_hidden_state
    return torch.nn.functional.normalize((states * inputs.attention_mask[..., None]).sum(1))


@torch.inference_mode()
def scores_of(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer([QUERY] * len(TEXTS), TEXTS, padding=True, return_tensors="pt")
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    return model(**inputs).logits[:, 0].tolist()


def red_circle():
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((40, 40, 216, 216), "red")
    image.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def test_four_real_models_answer_rightly_while_one_is_replaced(real_model, tmp_path):
    embedder = downloaded("sentence-transformers/all-MiniLM-L6-v2")
    reranker = downloaded("cross-encoder/ms-marco-MiniLM-L6-v2")
    vision = downloaded("HuggingFaceTB/SmolVLM-256M-Instruct")
    vectors, scores = embeddings_of(embedder), scores_of(reranker)
    models = {
        "chat": real_model,
        "vision": (vision, {"mm-processor-kwargs": {"do_image_splitting": False}}),
        "embedder": embedder,
        "reranker": reranker,
    }
    flags = {"allow-runtime-models": True, "kv-cache-memory-bytes": "64M", "step-timeout": 240}
    with serve(tmp_path, models, **flags) as server:
        client = server.ready().client(timeout=240)

        def reply_to(model, content):
            messages = [{"role": "user", "content": content}]
            chunks = client.chat.completions.create(
                model=model, messages=messages, temperature=0, max_tokens=12, stream=True
            )
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks).lower()

        def chat():
            assert "paris" in reply_to("chat", "What is the capital of France?")

        def see():
            question = {"type": "text", "text": "What color is the circle?"}
            assert "red" in reply_to("vision", [red_circle(), question])

        def embed():
            reply = client.embeddings.create(model="embedder", input=TEXTS)
            np.testing.assert_allclose([each.embedding for each in reply.data], vectors, atol=1e-4)

        def rerank():
            body = {"model": "reranker", "query": QUERY, "documents": TEXTS}
            results = client.post("/rerank", body=body, cast_to=object)["results"]
            assert [each["index"] for each in results] == [1, 0]
            found = [each["relevance_score"] for each in results]
            assert found == pytest.approx(scores[::-1], abs=1e-2)

        is_replaced = threading.Event()

        def keep_asking(ask):
            while not is_replaced.is_set():
                ask()
            ask()

        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(keep_asking, ask) for ask in (chat, see, embed, rerank)]
            try:
                card = client.put("/models/chat", body={"max-model-len": 512}, cast_to=object)
            finally:
                is_replaced.set()
            for each in clients:
                each.result()
        assert card["max_model_len"] == 512 and server.descendants() == []
        assert [model.id for model in client.models.list()] == [*models]
