"""Qwen3-VL's embedder and reranker, against transformers on prompts written by hand."""

import json

import numpy as np
import pytest
import torch

from aioinfer.checkpoint.pooling import PairTemplateSettings
from aioinfer.text.embedding import TextTemplate
from tests.checkpoint.folders import write_sentence_files
from tests.multimodal.making import END, IMAGE, START, SeeingModel, picture, user
from tests.servers import Server
from tests.text.templates import tokenizer_for
from tests.tiny import BOS

WIDE, TALL = picture(56, 30), picture(20, 44, 1)
FLAGS = "--dtype", "float32", "--block-size", 4, "--max-num-batched-tokens", 13
PAIR = (
    "{% for m in messages %}{{ {'system': 'I', 'query': 'Q', 'document': 'D'}[m.role] }}:"
    "{{ m.content }};{% endfor %}"
)
AS_RERANKER = {
    "architectures": ["Qwen3VLForSequenceClassification"],
    "classifier_from_token": ["n", "y"],
    "is_original_qwen3_reranker": True,
}


def content(*parts):
    return {"content": user(*parts)["content"]}


@torch.inference_mode()
def last_hidden_state(model, *parts):
    """For a prompt of BOS and then these texts and pictures."""
    tokens = [BOS]
    for part in parts:
        if isinstance(part, str):
            tokens += part.encode()
        else:
            tokens += [START, *[IMAGE] * (model.inputs([part])["image_grid_thw"].prod() // 4), END]
    ids = torch.tensor([tokens])
    inputs = {}
    if images := [part for part in parts if not isinstance(part, str)]:
        inputs = model.inputs(images) | {"mm_token_type_ids": (ids == IMAGE).int()}
    return model.model.model(ids, **inputs).last_hidden_state[0, -1]


def vector(model, *parts):
    state = last_hidden_state(model, "[system]Represent.[user]", *parts, "[assistant]")
    return (state / state.norm()).numpy()


def posted(server, path, **body):
    status, reply = server.call(path, body)
    assert status == 200, reply
    return reply


def make_embedder(folder):
    """With the files that Qwen publishes for sentence-transformers."""
    model = SeeingModel(folder, "qwen3-vl")
    write_sentence_files(
        folder,
        {"pooling_mode": "lasttoken"},
        modality_config={"text": {}, "image": {}, "message": {"format": "structured"}},
        processing_kwargs={"chat_template": {"add_generation_prompt": True}},
    )
    prompts = {"prompts": {"default": "Represent."}, "default_prompt_name": "default"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    return model


def check_cosines(server, model):
    documents = ["dogs", content(TALL), content("a ", WIDE, " b", TALL), content("text")]
    reply = posted(server, "/v1/score", queries=content(WIDE, "?"), documents=documents)
    sides = ["dogs"], [TALL], ["a ", WIDE, " b", TALL], ["text"]
    expected = [vector(model, WIDE, "?") @ vector(model, *side) for side in sides]
    np.testing.assert_allclose([each["score"] for each in reply["data"]], expected, atol=2e-4)


def test_the_embedder(tmp_path):
    model = make_embedder(tmp_path)

    def check(expected, **body):
        [found] = posted(server, "/v1/embeddings", **body)["data"]
        np.testing.assert_allclose(found["embedding"], expected, atol=2e-4)

    with Server(tmp_path, *FLAGS) as server:
        server.ready()
        check(vector(model, "a<image>b"), input="a<image>b")
        system = {"role": "system", "content": "Represent."}
        options = {"add_generation_prompt": True, "add_special_tokens": True}
        for parts in ["a"], ["a", WIDE], ["a", WIDE], ["a", picture(56, 30, 2)]:
            check(vector(model, *parts), messages=[system, user(*parts)], **options)
        check_cosines(server, model)
        server.await_idle()


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["-dp 2", "-pp 2"])
def test_the_embedder_on_two_ranks(flags, tmp_path):
    model = make_embedder(tmp_path)
    with Server(tmp_path, *FLAGS, *flags.split()) as server:
        check_cosines(server.ready(), model)


def test_the_reranker_with_vllms_flags(tmp_path):
    model = SeeingModel(tmp_path, "qwen3-vl")
    no, yes = model.model.lm_head.weight.detach()[[*b"ny"]]

    def score(query, document):
        state = last_hidden_state(model, "Q:", *query, ";D:", *document, ";")
        return (state @ (yes - no)).sigmoid().item()

    flags = "--runner", "pooling", "--hf-overrides", json.dumps(AS_RERANKER)
    flags += "--chat-template", PAIR, "--limit-mm-per-prompt", '{"image": 2}'
    with Server(tmp_path, *FLAGS, *flags) as server:
        documents = ["dogs", content(TALL, "<image>"), {"text": "cats"}, content(WIDE)]
        sides = ["dogs"], [TALL, "<image>"], ["cats"], [WIDE]
        for query, parts in ("pets", ["pets"]), (content("like ", WIDE), ["like ", WIDE]):
            reply = posted(server.ready(), "/rerank", query=query, documents=documents)
            results = sorted(reply["results"], key=lambda each: each["index"])
            expected = [score(parts, side) for side in sides]
            np.testing.assert_allclose([x["relevance_score"] for x in results], expected, atol=2e-4)
        assert results[0]["document"] == {"text": "dogs"}
        assert results[3]["document"] == {"multi_modal": documents[3]["content"]}

        cut = {"queries": "a", "documents": content("long", TALL), "max_tokens_per_doc": 2}
        [found] = posted(server, "/score", **cut)["data"]
        assert found["score"] == pytest.approx(score(["a"], ["lo", TALL]), abs=2e-4)

        for fields, cause in [
            ({"documents": content(b"not a picture")}, "Image 1"),
            ({"documents": content(WIDE), "truncate_prompt_tokens": 9}, "cannot be truncated"),
            ({"query": content(WIDE), "documents": content(TALL, TALL)}, "has 3 images"),
            ({"documents": {"content": [{"type": "file"}]}}, "`documents` has a part"),
            ({"documents": {}}, "either `text` or `content`"),
        ]:
            status, reply = server.call("/rerank", {"query": "a"} | fields)
            assert (status, reply["error"]["param"]) == (400, "documents")
            assert cause in reply["error"]["message"]
        server.await_idle()


def test_a_model_that_reads_only_text_refuses_images(tmp_path):
    make_embedder(tmp_path)
    with Server(tmp_path, "--language-model-only", "--omit-images") as server:
        for path, body in [
            ("/v1/embeddings", {"messages": [user(WIDE)]}),
            ("/v1/rerank", {"query": "a", "documents": content(WIDE)}),
        ]:
            status, reply = server.ready().call(path, body)
            assert status == 400 and "served for text alone" in reply["error"]["message"]


def test_a_prompt_that_is_written_out_is_not_put_into_the_template_again():
    tokenizer = tokenizer_for("<|turn|>{{ messages[0].content }}!", special=["<|turn|>"])
    template = TextTemplate(tokenizer, PairTemplateSettings())
    assert template("a") == template("<|turn|>a!") == "<|turn|>a!"
