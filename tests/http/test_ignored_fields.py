"""Each request field of the SDKs' and vLLM's works, gets a 400, or is listed here as harmless.

When a new SDK fails this, read the field's documentation, and then honour it, refuse it or list it.
"""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Literal, NotRequired, Required, get_args, get_origin

import anthropic.types as anthropic
import anthropic.types.beta as anthropic_beta
import openai.types as openai
import openai.types.beta as openai_beta
import pytest
from msgspec import inspect
from openai.types.responses.input_token_count_params import InputTokenCountParams
from typing_extensions import get_type_hints, is_typeddict

from aioinfer.api.pooling import PoolingOptions
from aioinfer.config.server import Config
from aioinfer.http.routes import model_routes

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
BODIES = {route.path: route.body for route in model_routes(Config()) if route.body}
SDKS = [
    (CHAT, openai.chat.completion_create_params.CompletionCreateParamsNonStreaming),
    (TEXT, openai.completion_create_params.CompletionCreateParamsNonStreaming),
    ("/v1/embeddings", openai.EmbeddingCreateParams),
    (RESPONSES, openai.responses.response_create_params.ResponseCreateParamsNonStreaming),
    (RESPONSES, openai_beta.response_create_params.ResponseCreateParamsNonStreaming),
    (f"{RESPONSES}/input_tokens", InputTokenCountParams),
    ("/v1/messages", anthropic.message_create_params.MessageCreateParamsNonStreaming),
    ("/v1/messages", anthropic_beta.message_create_params.MessageCreateParamsNonStreaming),
    ("/v1/messages/count_tokens", anthropic_beta.MessageCountTokensParams),
]

# A field is named with its parent's name before it, or with `*` for any parent.
NO_EFFECT = {
    "accounts, billing and the provider's own records": """
        .user .safety_identifier .metadata .store .speed .inference_geo .betas
        .access_programs .storage_routing .billing_policy .user_profile_id .workspace_id
        .diagnostics .server_timeout_minutes .session_id .lora_int_id""",
    "the prefix cache needs no hints": """
        *.cache_control *.prompt_cache_breakpoint .prompt_cache_key .prompt_cache_retention
        .prompt_cache_options prompt_cache_options.mode prompt_cache_options.ttl
        prompt_cache_options.comparison_response_id""",
    "speed or framing, and never the text": """
        .prediction .stream_interval stream_options.include_obfuscation
        tools.eager_input_streaming .spaces_between_special_tokens""",
    "only for a feature that is refused or left out": """
        .background_options .max_tool_calls .length_penalty .mm_payload .return_mm_kwargs
        .return_token_offsets .routed_experts_prompt_start *.caller *.toolset_name
        tools.output_schema input.execution input.agent resumption.type .is_3d_lora_weight""",
    "no model here declines a request, or signs its thoughts": """
        .fallbacks .fallback_credit_token thinking.block_binding content.data""",
    "a schema is enforced, and not shown, so it changes no count of tokens": """
        json_schema.description .response_format""",
    "a reasoning item holds its full text": "reasoning.summary reasoning.generate_summary",
    "a conversation that does not fit gets a 400, and is never cut": ".truncation",
    "the model's processor decides an image's size, and its bytes their format": """
        .image *.detail source.media_type""",
    "a model is free to cite nothing, and to wait for each result": "*.citations *.async",
    "the value gets a 400 for what it then lacks: a `function`, or an `image_url`": """
        tools.custom tool_calls.custom tool_choice.custom content.file_id output.file_id""",
    "says what an earlier reply was, or repeats another field": """
        input.status input.phase input.author input.recipient content.annotations
        content.logprobs tool_calls.type tool_choice.type tools.type""",
}
HARMLESS = {name for names in NO_EFFECT.values() for name in names.split()}

READ_TYPES = """
    text refusal image_url function json_object json_schema allowed_tools
    message input_text input_image output_text reasoning summary_text reasoning_text function_call
    function_call_output custom_tool_call custom_tool_call_output additional_tools item_reference
    tool_search tool_search_call tool_search_output agent_message encrypted_content
    namespace custom grammar
    image document search_result thinking redacted_thinking tool_use tool_result tool_reference
    base64 url content enabled disabled adaptive between_tools auto any tool none
    clear_thinking_20251015 thinking_turns all"""
"""Their fields are checked one by one. A value of any other `type` must get a 400, or be hosted."""
HOSTED_TYPES = """
    web_search web_fetch code_execution code_interpreter file_search image_generation mcp clock
    program advisor tool_search_tool server_tool_use bash_code_execution text_editor_code_execution
    multi_agent_call fallback"""

_GENERATING = """
    model stream temperature top_p top_k min_tokens cache_salt watermarking kv_transfer_params
    ec_transfer_params vllm_xargs mm_payload return_mm_kwargs"""
_OPENAI = f"""{_GENERATING} frequency_penalty presence_penalty repetition_penalty logit_bias seed
    stop user min_p stop_token_ids include_stop_str_in_output ignore_eos skip_special_tokens
    spaces_between_special_tokens structured_outputs priority request_id session_id
    thinking_token_budget"""
_COMPLETIONS = f"""{_OPENAI} logprobs max_tokens n response_format stream_options use_beam_search
    length_penalty truncate_prompt_tokens truncation_side prompt_logprobs logprob_token_ids
    allowed_token_ids bad_words echo add_special_tokens return_tokens_as_token_ids return_token_ids
    return_weight_versions routed_experts_prompt_start return_token_offsets repetition_detection
    stream_interval"""
_MEDIA = "media_io_kwargs mm_processor_kwargs"
_TEMPLATE = """messages add_generation_prompt continue_final_message add_special_tokens
    chat_template chat_template_kwargs"""
_POOLING = f"""{_MEDIA} cache_salt model user truncate_prompt_tokens padding truncation_side
    request_id priority use_activation add_special_tokens"""
_VECTORS = f"{_POOLING} {_TEMPLATE} input encoding_format embed_dtype endianness dimensions"
_PAIRS = f"{_POOLING} max_tokens_per_query max_tokens_per_doc instruction chat_template_kwargs"
VLLM_0_36 = {
    CHAT: f"""{_COMPLETIONS} {_MEDIA} {_TEMPLATE} top_logprobs max_completion_tokens tools
        tool_choice reasoning_effort include_reasoning parallel_tool_calls documents
        return_prompt_text""",
    TEXT: f"{_COMPLETIONS} prompt suffix prompt_embeds",
    RESPONSES: f"""{_OPENAI} {_MEDIA} background include input instructions max_output_tokens
        max_tool_calls metadata parallel_tool_calls previous_response_id prompt reasoning
        include_reasoning service_tier store text tool_choice tools top_logprobs truncation
        prompt_cache_key prompt_cache_options prompt_cache_retention safety_identifier
        enable_response_messages previous_input_messages chat_template_kwargs""",
    "/v1/messages": f"""{_GENERATING} messages max_tokens metadata output_config thinking
        stop_sequences system tool_choice tools chat_template_kwargs""",
    "/v1/embeddings": _VECTORS,
    "/pooling": f"{_VECTORS} task",
    "/classify": f"{_POOLING} {_TEMPLATE} input",
    "/v1/score": f"{_PAIRS} data_1 data_2 queries documents items text_1 text_2",
    "/v1/rerank": f"{_PAIRS} query documents top_n return_documents",
    "/tokenize": f"""{_MEDIA} {_TEMPLATE} model prompt return_token_strs reasoning_effort documents
        response_format tools""",
    "/detokenize": "model tokens",
    "/v1/load_lora_adapter": "lora_name lora_path load_inplace is_3d_lora_weight",
    "/v1/unload_lora_adapter": "lora_name lora_int_id",
}


def is_harmless(parent, name):
    return bool({f"{parent}.{name}", f"*.{name}"} & HARMLESS)


def declared(ours):
    """The fields of all structs that a value of ours may be or hold. Empty if it is opaque."""
    match ours:
        case inspect.StructType():
            return {field.encode_name: field.type for field in ours.fields}
        case inspect.UnionType():
            return {name: kind for each in ours.types for name, kind in declared(each).items()}
        case inspect.ListType():
            return declared(ours.item_type)
        case inspect.Metadata():
            return declared(ours.type)
    return {}


@cache
def fields_of(theirs):
    return get_type_hints(theirs, include_extras=True)


def shapes(hint):
    """Each type that a hint admits, and whether it stands in a list."""
    origin, arguments = get_origin(hint), get_args(hint)
    if hasattr(hint, "__value__"):
        yield from shapes(hint.__value__)
    elif origin in (Required, NotRequired, Annotated):
        yield from shapes(arguments[0])
    elif origin in (None, Literal) or (isinstance(origin, type) and issubclass(origin, Mapping)):
        yield hint, False
    elif "Union" in str(origin):
        yield from (shape for each in arguments for shape in shapes(each))
    else:
        yield from ((kind, True) for kind, _ in shapes(arguments[0]))


def sample(hint):
    """A value with only what is required, and its `type`."""
    kind, is_listed = next(shapes(hint))
    if is_typeddict(kind):
        fields = fields_of(kind).items()
        value = {n: sample(x) for n, x in fields if n == "type" or get_origin(x) is Required}
    elif get_origin(kind) is Literal:
        value = get_args(kind)[0]
    else:
        value = {str: "a", int: 1, float: 1, bool: False}.get(kind, {})
    return [value] if is_listed else value


def walk(hint, ours, parent="", in_body=lambda value: value):
    """Yield each field that is not declared, and each type that is not read, in a whole body."""
    for theirs, is_listed in shapes(hint) if (own := declared(ours)) else ():
        if not is_typeddict(theirs):
            continue

        def body_with(theirs=theirs, is_listed=is_listed, **fields):
            value = sample(theirs) | fields
            return in_body([value] if is_listed else value)

        if (kind := sample(theirs).get("type", "text")) not in READ_TYPES.split():
            yield parent, kind, body_with()
            continue
        for name, inner in fields_of(theirs).items():
            if name not in own:
                yield parent, name, None
            else:
                yield from walk(inner, own[name], name, lambda x, n=name, b=body_with: b(**{n: x}))


@pytest.mark.parametrize(("route", "theirs"), SDKS, ids=[each.__module__ for _, each in SDKS])
def test_no_field_or_type_of_an_sdk_is_ignored(server, route, theirs):
    ignored, tried = set(), set()
    common = {"model": "tiny", "max_tokens": 1}
    for parent, name, body in walk(theirs, inspect.type_info(BODIES[route])):
        if body is None:
            ignored |= set() if is_harmless(parent, name) else {f"{parent}.{name}"}
        elif (parent, name) not in tried and not name.startswith(tuple(HOSTED_TYPES.split())):
            tried.add((parent, name))
            if server.call(route, {"input": "a"} | body | common)[0] != 400:
                ignored.add(f"the type {name} in {parent}")
    assert not ignored


def test_the_walk_finds_a_nested_field_that_is_ignored():
    found = {each[:2] for each in walk(SDKS[0][1], inspect.type_info(BODIES[CHAT]))}
    assert {("", "user"), ("image_url", "detail"), ("content", "input_audio")} <= found
    assert not {("", "temperature"), ("messages", "refusal")} & found


@pytest.mark.parametrize("route", VLLM_0_36)
def test_no_field_of_vllm_is_ignored(route):
    unknown = set(VLLM_0_36[route].split()) - declared(inspect.type_info(BODIES[route])).keys()
    if issubclass(BODIES[route], PoolingOptions):  # which refuse images
        unknown.discard("mm_processor_kwargs")
    assert not {name for name in unknown if not is_harmless("", name)}
