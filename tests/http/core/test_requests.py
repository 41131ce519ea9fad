"""Bodies that are odd but fine, and bodies that are wrong."""

import gzip
import json

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from aioinfer.api.chat import ChatRequest
from aioinfer.api.completions import CompletionRequest
from aioinfer.api.pooling import EmbeddingRequest
from aioinfer.http.messages.request import MessagesRequest
from aioinfer.http.responses.request import ResponseRequest
from aioinfer.http.tokenization import DetokenizeRequest, TokenizeRequest
from tests.fuzz import fuzz
from tests.tiny import BOS

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "hi"}]
VALID = {
    CHAT: (ChatRequest, {"messages": HI, "max_tokens": 2}),
    TEXT: (CompletionRequest, {"prompt": "hi", "max_tokens": 2}),
    "/v1/embeddings": (EmbeddingRequest, {"input": "hi"}),
    "/v1/responses": (ResponseRequest, {"input": "hi", "max_output_tokens": 2}),
    "/v1/messages": (MessagesRequest, {"messages": HI, "max_tokens": 2}),
    "/tokenize": (TokenizeRequest, {"prompt": "hi"}),
    "/detokenize": (DetokenizeRequest, {"tokens": [1]}),
}


def rendered(server, **fields):
    body = {"messages": HI, "max_tokens": 1, "return_token_ids": True, **fields}
    status, reply = server.call(CHAT, body)
    assert status == 200, reply
    return bytes(reply["prompt_token_ids"][1:]).decode()


@pytest.mark.parametrize("route", VALID)
def test_null_for_every_optional_field_and_unknown_fields(server, route):
    kind, body = VALID[route]
    nulls = dict.fromkeys(kind.__struct_fields__)
    assert server.call(route, nulls | body | {"user": "u", "novel": {"a": [1]}})[0] == 200


def test_messages_in_all_their_forms(server):
    messages = [
        {
            "role": "developer",
            "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}],
        },
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "user", "content": "c", "name": "d"},
    ]
    harmless = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}}
    assert rendered(server, messages=messages, **harmless) == (
        "[system]a\nb\n[assistant]\n[user]c\n[assistant]"
    )


def test_template_options(server):
    assert rendered(server, add_generation_prompt=False) == "[user]hi\n"
    begun = [*HI, {"role": "assistant", "content": "Well"}]
    assert rendered(server, messages=begun, continue_final_message=True).endswith("[assistant]Well")
    assert rendered(server, chat_template_kwargs={"bos_token": "?!"}).startswith("![user]")
    body = {"messages": begun, "continue_final_message": True, "echo": True, "max_tokens": 1}
    _, reply = server.call(CHAT, body | {"logit_bias": {33: 100}})
    assert reply["choices"][0]["message"]["content"] == "Well!"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it(server, encoding):
    text = '{\r\n"prompt": "é",\r\n"max_tokens": "2", "n": 1.0, "return_token_ids": true}\r\n'
    _, reply = server.call(TEXT, text.encode(encoding))
    assert reply["choices"][0]["prompt_token_ids"] == [BOS, *"é".encode()]


def test_tokenize_and_detokenize(real, real_tokenizer):
    _, reply = real.call("/tokenize", {"prompt": " Paris é", "return_token_strs": True})
    assert reply["tokens"] == real_tokenizer(" Paris é").input_ids
    assert reply["token_strs"] == real_tokenizer.tokenize(" Paris é")
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 8192)
    assert real.call("/detokenize", {"tokens": reply["tokens"]})[1] == {"prompt": " Paris é"}
    expected = real_tokenizer.apply_chat_template(HI, add_generation_prompt=True).input_ids
    assert real.call("/tokenize", {"messages": HI})[1]["tokens"] == expected
    assert real.call("/tokenize", {"prompt": " a" * 20_000})[1]["count"] == 20_000


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("route", "field", "value"),
    [
        *((TEXT, "prompt", x) for x in ([-1], [259], [[1], [2**64]], [], [[]], [1, "a"], 5, None)),
        (TEXT, "prompt", "a\ud800b"),
        (TEXT, "prompt", "\udc00"),
        (TEXT, "prompt", "a" * 2048),
        (TEXT, "prompt", "a" * 5_000_000),
        (TEXT, "prompt", ["a"] * 2049),
        *((TEXT, "logit_bias", x) for x in ({"259": 1}, {"-1": 1}, {"a": 1}, {"1": "nan"})),
        (TEXT, "stop_token_ids", [259]),
        (TEXT, "allowed_token_ids", [-1]),
        (TEXT, "allowed_token_ids", []),
        (TEXT, "seed", 2**64),
        (TEXT, "priority", 2**63),
        (TEXT, "temperature", -1),
        (TEXT, "temperature", "nan"),
        (TEXT, "top_p", 1.5),
        (TEXT, "max_tokens", -1),
        (TEXT, "min_tokens", 3),
        (TEXT, "n", 0),
        (TEXT, "logprobs", 21),
        (TEXT, "stop", ["a"] * 65),
        (TEXT, "stop", "a" * 1025),
        (TEXT, "stop", ["ok", "\ud83d"]),
        (TEXT, "truncate_prompt_tokens", 0),
        (TEXT, "best_of", 3),
        (TEXT, "suffix", "x"),
        (TEXT, "use_beam_search", True),
        (TEXT, "unknown", nested(70)),
        (CHAT, "messages", []),
        (CHAT, "messages", [{"role": "robot", "content": "a"}]),
        (CHAT, "messages", [{"content": "a"}]),
        (CHAT, "messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
        (CHAT, "messages", [{"role": "user", "content": "a" * 5_000_000}]),
        (CHAT, "top_logprobs", 2),
        (CHAT, "tools", [{"type": "function"}]),
        (CHAT, "tool_choice", "required"),
        (CHAT, "response_format", {"type": "json_schema"}),
        (CHAT, "chat_template", "{{ 1 }}"),
        (CHAT, "chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
        (CHAT, "chat_template_kwargs", {"a": nested(70)}),
        ("/detokenize", "tokens", [259]),
        ("/tokenize", "prompt", None),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_field_is_named(server, route, field, value):
    status, reply = server.call(route, VALID[route][1] | {field: value})
    assert (status, reply["error"]["param"]) == (400, field), reply
    assert reply["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (b"", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"prompt": "a", "n": 1,}', "trailing comma"),
        (b'{"n": 1, "prompt": "caf\xe9"}', "`prompt` is not UTF-8"),
        (b'{"prompt": ' + b"[" * 100_000, "`prompt` is nested more than 64 deep"),
        (b'{"prompt": [' + b"[]," * 1_000_000 + b"[]]}", "arrays and objects"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_body_is_explained(server, body, complaint):
    status, reply = server.call(TEXT, body)
    assert status == 400 and complaint in reply["error"]["message"]


def test_brackets_in_strings_are_not_nesting(server):
    assert server.complete('\\"[{' * 100, max_tokens=1)["usage"]["prompt_tokens"] == 401


def test_compressed_bodies(server):
    def post(data):
        return server.call(TEXT, data, headers={"Content-Encoding": "gzip"})[0]

    assert post(gzip.compress(b'{"prompt": "a"}')) == 200
    assert post(gzip.compress(b" " * (64 << 20))) == 413
    assert post(b"not gzip") == 400


def test_unknown_routes_and_methods_answer_in_the_same_shape(server):
    for path, status in (("/nothing", 404), (TEXT, 405), ("/v1/models/other", 404)):
        answer = server.call(path)
        assert answer[0] == status and answer[1]["error"]["message"]


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-2, 4),
    st.sampled_from(
        [0.5, 1e-30, 1e30, 258, 259, 2**31, 2**63, -(2**63), 2**64, "1", "inf", "left"]
    ),
    st.text(st.characters(), max_size=3),
)
KEYS = st.sampled_from(["1", "257", "role", "content", "type", "text", "include_usage", "tokenize"])
VALUES = st.one_of(
    SCALARS,
    st.recursive(
        SCALARS, lambda x: st.lists(x, max_size=3) | st.dictionaries(KEYS, x), max_leaves=5
    ),
)


def plausible(kind):
    """Values that pass the type check far more often than arbitrary ones, to get further in."""
    info = msgspec.inspect
    match kind:
        case info.UnionType():
            return st.one_of([plausible(each) for each in kind.types])
        case info.Metadata():
            return plausible(kind.type)
        case info.IntType():
            return st.sampled_from([1, 2, 3, 257, kind.ge or 0, kind.le or 0])
        case info.FloatType():
            return st.sampled_from([1e-300, 1e-5, 0.5, 1, kind.ge or 0, kind.le])
        case info.BoolType():
            return st.booleans()
        case info.StrType():
            return st.text(max_size=3)
        case info.LiteralType():
            return st.sampled_from(kind.values)
        case info.ListType():
            return st.lists(plausible(kind.item_type), min_size=1, max_size=3)
        case info.DictType():
            return st.dictionaries(plausible(kind.key_type), plausible(kind.value_type), max_size=2)
        case info.StructType():
            return st.deferred(lambda: plausible_struct(kind))
    return st.none()


def plausible_struct(kind):
    required = {f.encode_name: plausible(f.type) for f in kind.fields if f.required}
    optional = {f.encode_name: plausible(f.type) for f in kind.fields if not f.required}
    tag = {kind.tag_field: st.just(kind.tag)} if kind.tag_field else {}
    return st.fixed_dictionaries(required | tag, optional=optional)


@st.composite
def requests(draw):
    route = draw(st.sampled_from([CHAT, TEXT, *VALID]))
    kind, body = VALID[route]
    fields = {f.name: f.type for f in msgspec.inspect.type_info(kind).fields if f.name != "model"}
    names = st.sampled_from(sorted(fields))
    body = body | {
        name: draw(plausible(fields[name])) for name in draw(st.sets(names, max_size=10))
    }
    return route, body | draw(st.just({}) | st.dictionaries(names, VALUES, max_size=2))


def test_no_body_gets_a_5xx_or_loses_a_block(server):
    statuses = []

    @fuzz(1200)
    @given(requests())
    @example(("/v1/responses", {"input": [{"id": "0"}]}))
    def check(request):
        route, body = request
        if body.get("max_tokens") in (None, 257, 258, 259) or body.get("max_completion_tokens"):
            body = body | {"max_tokens": 3, "max_completion_tokens": None}  # for speed alone
        body |= {"max_output_tokens": 3, "previous_response_id": None}
        with server.open(route, body) as response:
            statuses.append(response.status)
            reply = response.read()
            if response.status == 404:  # a reference needs no `type`, so any item's id may be one
                error = json.loads(reply)["error"]
                ids = [repr(item.get("id")) for item in body["input"]]
                assert error["code"] == "item_not_found", reply
                assert any(f"The item {id} is not" in error["message"] for id in ids), reply
            else:
                assert response.status in (200, 400), reply
            assert (b'"error":{' in reply) == (response.status != 200), reply

    check()
    assert statuses.count(200) > 100 and statuses.count(400) > 100
    server.await_idle()
    assert "ERROR" not in server.log
