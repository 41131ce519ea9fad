"""Structured output, checked by jsonschema and by Python's own regular expressions."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from pydantic import BaseModel

from aioinfer.config.model import DEFAULT_MODEL
from tests.lifecycle.faults import inject
from tests.servers import Server
from tests.text.schemas import BOOLEAN, SCHEMAS, UNENFORCEABLE, record

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ASK = {"messages": [{"role": "user", "content": "Answer in JSON."}]}
PATTERN = "(ab|cd){3}-[0-9]{2,4}"


def with_schema(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    }


@pytest.mark.parametrize(("model", "n", "tokens"), [("server", 7, 200), ("real", 1, 64)])
def test_replies_over_varied_schemas_validate_unless_cut_by_length(request, model, n, tokens):
    server = request.getfixturevalue(model)

    def ask(schema):
        body = ASK | with_schema(schema) | {"n": n, "seed": 0, "max_tokens": tokens}
        status, reply = server.call(CHAT, body)
        assert status == 200, reply
        whole = [
            x["message"]["content"] for x in reply["choices"] if x["finish_reason"] != "length"
        ]
        for text in whole:
            jsonschema.validate(json.loads(text), schema)
        return len(whole)

    assert len(SCHEMAS) * 7 >= 200
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(ask, SCHEMAS.values())) > len(SCHEMAS) * n / 2


def test_a_model_that_wants_only_spaces_still_ends(real):
    body = ASK | with_schema(record(ok=BOOLEAN)) | {"logit_bias": {216: 100}, "max_tokens": 100}
    [choice] = real.call(CHAT, body)[1]["choices"]
    assert choice["finish_reason"] == "stop"
    assert isinstance(json.loads(choice["message"]["content"])["ok"], bool)


def test_the_sdk_parses_a_reply_into_its_model(real):
    class Capital(BaseModel):
        city: str
        is_large: bool

    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = real.client().chat.completions.parse(
        model=DEFAULT_MODEL, messages=question, response_format=Capital, temperature=0
    )
    assert reply.choices[0].message.parsed.city == "Paris"


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("json", record(ok=BOOLEAN), r'\s*\{\s*"ok"\s*:\s*(true|false)\s*\}'),
        ("json", '{"enum": [1, "é"]}', r'\s*(1|"é")'),
        ("regex", PATTERN, PATTERN),
        ("choice", ["yes", "no way"], "yes|no way"),
        ("grammar", 'root ::= "x" ("y" | "z") "!"', "x[yz]!"),
        ("grammar", 'start: "x" END\nEND: /[0-9]/', "x[0-9]"),
    ],
)
def test_vllms_fields_old_and_new(server, kind, value, pattern):
    for fields in {"structured_outputs": {kind: value}}, {f"guided_{kind}": value}:
        reply = server.complete("a", n=4, temperature=1, max_tokens=200, ignore_eos=True, **fields)
        for choice in reply["choices"]:
            assert re.fullmatch(pattern, choice["text"]) and choice["finish_reason"] == "stop"


def test_what_cannot_be_enforced_is_refused_by_name(server):
    for keyword, fields in [
        *((keyword, with_schema(schema)) for keyword, schema in UNENFORCEABLE),
        ("guided_regex", {"guided_regex": "("}),
        ("guided_json", {"guided_json": "{"}),
        ("two formats", {"guided_regex": "a", "response_format": {"type": "json_object"}}),
        ("min_tokens", {"guided_regex": "a", "min_tokens": 2}),
        ("whitespace_pattern", {"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}),
    ]:
        status, reply = server.call(TEXT, {"prompt": "a", **fields})
        assert status == 400 and keyword in reply["error"]["message"], reply


@pytest.mark.parametrize("flags", ["--spec-method ngram", "-tp 2 -pp 2"])
def test_masks_reach_the_sampling_ranks_beside_free_rows_and_preemption(server, tiny, flags):
    bound = {"guided_regex": "[a-c]{60}", "temperature": 1, "seed": 4, "n": 2, "max_tokens": 70}
    requests = [
        bound,
        {"max_tokens": 70, "logit_bias": {65: 100}},
        bound | {"guided_regex": PATTERN},
    ]
    expected = [server.tokens("abc", **fields) for fields in requests]
    pool = ["--kv-cache-memory-bytes", "32K" if "-pp" in flags else "128K", "--block-size", 4]
    with Server(tiny.folder, "--dtype", "float32", *flags.split(), *pool) as other:
        other.ready()
        with ThreadPoolExecutor() as threads:
            assert (
                list(threads.map(lambda x: other.tokens("abc", **x), requests * 2)) == expected * 2
            )
        assert other.metric("vllm:num_preemptions_total")
        other.await_idle()


def test_a_grammar_that_fails_midway_ends_only_its_own_request(tiny, tmp_path):
    panic = """
        from aioinfer.engine import masker

        @before(masker, "fill_masks")
        def panic(work, _):
            if any(tokens == [ord("x")] for _, tokens in work):
                raise BaseException("a panic")
        """
    with Server(tiny.folder, env=inject(tmp_path, panic)) as server, ThreadPoolExecutor() as pool:
        beside = pool.submit(server.ready().tokens, "a", max_tokens=200)
        status, reply = server.call(TEXT, {"prompt": "a", "guided_regex": "abxde"})
        assert status == 400 and "a panic" in reply["error"]["message"]
        assert len(beside.result()[0]) == 200
        assert server.complete("a", guided_regex="abc")["choices"][0]["text"] == "abc"
        server.await_idle()
