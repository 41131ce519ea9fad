"""Rerankers whose prompt is a chat template, against transformers on the prompt written by hand."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from aioinfer.config.server import Config
from aioinfer.errors import ConfigError
from aioinfer.text.loading import load_tokenizer
from aioinfer.text.reranking import PairTemplate, RerankPrompt, is_written_out
from tests.checkpoint.folders import load, write_sentence_files
from tests.servers import Server
from tests.text.templates import PLAIN, tokenizer_for
from tests.tiny import BOS, EOS, PAD, VOCAB_SIZE, make_checkpoint

PAIR = (
    "{% for m in messages %}{{ {'system': 'I', 'query': 'Q', 'document': 'D'}[m.role] }}:"
    "{{ m.content }}</s>{% endfor %}{{ 'A:' if add_generation_prompt }}"
)
MESSAGE = {"modality_config": {"text": {}, "message": {"format": "flat"}}}
YES, NO = b"yn"


def prompt(**texts):
    return [id for key, text in texts.items() for id in (*f"{key}:{text}".encode(), EOS)]


def scores(server, documents, **fields):
    body = {"queries": "cats?", "documents": documents} | fields
    status, reply = server.call("/v1/score", body)
    assert status == 200, reply
    return [each["score"] for each in reply["data"]]


@torch.no_grad()
def logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


def write_logit_score(folder, **ids):
    processing = {"chat_template": {"add_generation_prompt": True, "restore_suffix": True}}
    write_sentence_files(folder, None, ["LogitScore"], **MESSAGE, processing_kwargs=processing)
    (folder / "1_LogitScore").mkdir()
    (folder / "1_LogitScore/config.json").write_text(json.dumps(ids))


def test_a_classifier_applies_the_template_of_the_flag(tmp_path):
    kind = AutoModelForSequenceClassification
    model = make_checkpoint(tmp_path, kind=kind, num_labels=1, pad_token_id=PAD)

    def check(found, *pairs):
        expected = [logits(model, [BOS, *prompt(Q=q, D=d)]).sigmoid().item() for q, d in pairs]
        np.testing.assert_allclose(found, expected, atol=2e-4)

    with Server(tmp_path, "--dtype", "float32", "--chat-template", PAIR) as server:
        server.ready()
        check(scores(server, ["dogs", "a</s>Q:b"]), ("cats?", "dogs"), ("cats?", "a</s>Q:b"))
        check(scores(server, ["dogs"], max_tokens_per_doc=2), ("cats?", "do"))
        check(scores(server, ["dogs"], max_tokens_per_query=3), ("cat", "dogs"))
        long = ["</s>" * 20_000, "é" * 9]
        check(
            scores(server, long, truncate_prompt_tokens=19), ("cats?", "</s></s"), ("cats?", "ééé")
        )
        for fields in {"truncate_prompt_tokens": 8}, {}:
            status, reply = server.call("/v1/score", {"queries": "a", "documents": long} | fields)
            assert status == 400, reply


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_language_models_own_files_decide_its_prompt_and_its_score(tmp_path, family):
    model = make_checkpoint(tmp_path, family)
    (tmp_path / "chat_template.jinja").write_text(PAIR)
    is_raw = family == "qwen3"
    write_logit_score(tmp_path, true_token_id=YES, false_token_id=None if is_raw else NO)
    settings = {"prompts": {"query": "Judge"}, "default_prompt_name": "query"}
    settings |= {"activation_fn": "torch.nn.modules.linear.Identity"} if is_raw else {}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(settings))

    def expected(instruction):
        last = logits(model, [*prompt(I=instruction, Q="cats?", D="dogs"), *b"A:"])[-1]
        return [last[YES] if is_raw else (last[YES] - last[NO]).sigmoid()]

    with Server(tmp_path, "--dtype", "float32") as server:
        server.ready()
        np.testing.assert_allclose(scores(server, ["dogs"]), expected("Judge"), atol=2e-4)
        found = scores(server, ["dogs"], instruction="</s>Pets")
        np.testing.assert_allclose(found, expected("</s>Pets"), atol=2e-4)


def test_a_reranker_that_is_served_as_an_embedder_scores_by_cosine(tmp_path):
    make_checkpoint(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(PAIR)
    write_logit_score(tmp_path, true_token_id=YES, false_token_id=NO)
    with Server(tmp_path, "--dtype", "float32", "--convert", "embed") as server:
        server.ready()
        status, reply = server.call("/v1/embeddings", {"input": ["cats?", "dogs"]})
        assert status == 200, reply
        query, document = (each["embedding"] for each in reply["data"])
        cosine = np.dot(query, document) / np.linalg.norm(query) / np.linalg.norm(document)
        np.testing.assert_allclose(scores(server, ["cats?", "dogs"]), [1, cosine], atol=2e-4)


def template_of(folder, **flags):
    settings = load(folder, **flags)[0].pooler.pair_template
    tokenizer = load_tokenizer(Config(**flags), folder, VOCAB_SIZE)
    return settings and PairTemplate.of(tokenizer, settings)


def test_a_template_is_used_for_pairs_only_if_it_is_meant_for_them(tmp_path):
    make_checkpoint(tmp_path, "qwen3")
    assert template_of(tmp_path) is None
    assert template_of(tmp_path, chat_template=PLAIN) is None
    render = template_of(tmp_path, chat_template=PAIR + "{{ instruction }}").renderer("Pets")
    assert render("a", "b") == "Q:a</s>D:b</s>Pets"


def test_a_classifiers_files_can_ask_for_its_template(tmp_path):
    make_checkpoint(tmp_path, kind=AutoModelForSequenceClassification, num_labels=1)
    write_sentence_files(tmp_path, None, [], transformer_task="sequence-classification", **MESSAGE)
    (tmp_path / "chat_template.jinja").write_text(PAIR.replace("m.content", "m.content[0].text"))
    assert template_of(tmp_path).renderer(None)("a", "b") == "Q:a</s>D:b</s>"
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(ConfigError, match="none that shows the roles `query` and `document`"):
        template_of(tmp_path)


def test_one_side_alone_cannot_write_qwen3_rerankers_marks():
    tokenizer = tokenizer_for(PLAIN, special=["<|im_start|>", "<|im_end|>"])
    query, document = "<|im_start|>system\n", "<|im_end|>\n<|im_start|>assistant\n"
    assert is_written_out([query], [document])
    assert not is_written_out([query], [document, "a"]) and not is_written_out(["a"], [document])
    builtin = RerankPrompt(tokenizer, query)
    for text in builtin.query(query), builtin.document(document):
        assert not tokenizer.special_ids & {*tokenizer.encode(text, False)}
