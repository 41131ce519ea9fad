"""vLLM's own fields, routes and flags: each is honoured, or refused by name."""

import json
from itertools import accumulate

import pytest

from tests import reference
from tests.servers import Server
from tests.tiny import CHAT_TEMPLATE

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "hi"}]
GENERATING = {
    CHAT: {"messages": HI, "max_tokens": 2},
    TEXT: {"prompt": "hi", "max_tokens": 2},
    "/v1/responses": {"input": "hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": HI, "max_tokens": 2},
    "/invocations": {"prompt": "hi", "max_tokens": 2},
}
EVERYWHERE = {
    "kv_transfer_params": {"do_remote_decode": True},
    "ec_transfer_params": {"a": 1},
    "vllm_xargs": {"a": 1},
    "watermarking": True,
}
OPENAI_ONLY = {
    "repetition_detection": {"max_pattern_size": 4, "min_count": 2},
    "structured_outputs": {"json_object": True, "disable_any_whitespace": True},
}


@pytest.fixture(scope="module")
def flagged(tiny):
    flags = """--enable-force-include-usage --sse-keep-alive-interval 0.05 --max-num-seqs 1
        --responses-store-bytes 0 --calculate-kv-scales --dtype float32
        --kv-cache-memory-bytes 8M"""
    with Server(tiny.folder, *flags.split()) as server:
        yield server.ready()


@pytest.mark.parametrize("route", GENERATING)
def test_a_field_that_would_change_the_result_is_refused(server, route):
    fields = EVERYWHERE | ({} if route == "/v1/messages" else OPENAI_ONLY)
    for name, value in fields.items():
        status, reply = server.call(route, GENERATING[route] | {name: value})
        assert status == 400 and reply["error"]["message"].startswith(f"`{name}"), reply
    nothing = {name: type(value)() for name, value in fields.items()}
    assert server.call(route, GENERATING[route] | nothing)[0] == 200


def test_vllms_extra_fields_are_null_for_the_sdk(server):
    client = server.client(_strict_response_validation=True)
    [choice] = client.completions.create(model="", **GENERATING[TEXT]).choices
    assert choice.prompt_logprobs is choice.prompt_token_ids is choice.token_ids is None
    reply = client.chat.completions.create(model="", logprobs=True, **GENERATING[CHAT])
    [choice] = reply.choices
    assert reply.prompt_logprobs is reply.prompt_token_ids is reply.prompt_text is None
    assert choice.token_ids is choice.message.reasoning is choice.message.reasoning_content is None
    assert choice.message.to_dict()["refusal"] is choice.logprobs.to_dict()["refusal"] is None


def test_fields_that_are_honoured(server):
    body = GENERATING[CHAT] | {"request_id": "mine", "return_prompt_text": True}
    _, reply = server.call(CHAT, body)
    assert (reply["id"], reply["prompt_text"]) == ("chatcmpl-mine", "<s>[user]hi\n[assistant]")
    assert server.call(CHAT, body, headers={"X-Request-Id": "a"})[1]["id"] == "chatcmpl-a"
    body = GENERATING["/v1/messages"] | {"min_tokens": 3}
    assert "`min_tokens` is more" in server.call("/v1/messages", body)[1]["error"]["message"]


def test_usage_in_a_stream_counts_the_tokens_sent_so_far(server):
    body = {"messages": HI, "n": 3, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
    chunks = list(server.stream(CHAT, stream_options={"continuous_usage_stats": True}, **body))
    sent = accumulate(len(chunk["choices"][0].get("token_ids", ())) for chunk in chunks)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(sent)


def test_usage_can_be_forced_into_every_stream(flagged):
    chunks = list(flagged.stream(prompt="a", max_tokens=3, ignore_eos=True))
    assert all(chunk["usage"]["prompt_tokens"] == 2 for chunk in chunks)
    assert (chunks[-1]["choices"], chunks[-1]["usage"]["completion_tokens"]) == ([], 3)


@pytest.mark.parametrize("route", [CHAT, "/v1/responses", "/v1/messages"])
def test_a_stream_that_waits_is_kept_alive(flagged, route):
    endless = {"prompt": "a", "ignore_eos": True, "max_tokens": None, "stream": True}
    with flagged.open(TEXT, endless) as running:
        running.readline()
        with flagged.open(route, GENERATING[route] | {"stream": True}) as waiting:
            comments = (line for line in waiting if line.startswith(b":"))
            assert [next(comments), next(comments)] == [b": keep-alive\n"] * 2
            running.close()
            assert b"data: " in waiting.read()


def test_the_store_can_be_turned_off(flagged):
    _, response = flagged.call("/v1/responses", GENERATING["/v1/responses"])
    status, reply = flagged.call(f"/v1/responses/{response['id']}")
    assert (response["store"], status) == (False, 404)
    assert "--responses-store-bytes 0" in reply["error"]["message"]


def test_a_missing_feature_is_a_warning(flagged):
    flagged.await_log("WARNING --calculate-kv-scales is not supported")


def test_tokenizer_info_has_no_paths(server, tiny):
    _, info = server.call("/tokenizer_info")
    assert (info["chat_template"], info["eos_token"]) == (CHAT_TEMPLATE, "</s>")
    assert info["tokenizer_class"] and str(tiny.folder) not in json.dumps(info)


def test_pooling_gives_an_embedders_vectors(server):
    body = {"input": ["a", "bc"]}
    pooled, embedded = (server.call(path, body)[1] for path in ("/pooling", "/v1/embeddings"))
    assert [each["data"] for each in pooled["data"]] == [x["embedding"] for x in embedded["data"]]
    for name, value in ("task", "token_embed"), ("task", "classify"), ("padding", "max_length"):
        assert server.call("/pooling", body | {name: value})[1]["error"]["param"] == name


def test_invocations_choose_a_route_by_the_body(server):
    for body, kind in (
        (GENERATING[CHAT] | {"prompt": None}, "chat.completion"),
        (GENERATING[TEXT] | {"messages": None}, "text_completion"),
        ({"input": "a"}, "list"),
    ):
        assert server.call("/invocations", body)[1]["object"] == kind
    assert next(server.stream("/invocations", **GENERATING[CHAT]))["object"].endswith(".chunk")
    assert "`messages`, `prompt`, `input`" in server.call("/invocations", {})[1]["error"]["message"]
    headers = {"X-Amzn-SageMaker-Adapter-Identifier": "absent"}
    assert server.call("/invocations", GENERATING[TEXT], headers=headers)[0] == 404


def test_processed_logprobs_are_those_that_tokens_are_drawn_by(tiny):
    flags = "--logprobs-mode", "processed_logprobs", "--dtype", "float32"
    with Server(tiny.folder, *flags) as server:
        reply = server.ready().complete([1, 2, 3], max_tokens=1, logprobs=0, temperature=2, top_k=4)
    [choice], best = reply["choices"], reference.logprobs(tiny, [1, 2, 3])[-1].topk(4)
    right = (best.values / 2).log_softmax(0)[best.indices.tolist().index(choice["token_ids"][0])]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([right.item()], abs=1e-4)
