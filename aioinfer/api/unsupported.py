"""Refuses the OpenAI, Anthropic and vLLM fields that would change the result but are unsupported.

A field of the type `Refused` gets a 400, unless its value leaves the feature off.
"""

from functools import cache
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import fields

from aioinfer.api.scheduling import Scheduling
from aioinfer.errors import RequestError

REFUSAL = "Not supported: refused unless it asks for nothing."
Refused = Annotated[Any, Meta(description=REFUSAL)]

_DISABLING_VALUES: dict[str, tuple[Any, ...]] = {
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "multi_agent": ({"enabled": False},),
    "padding": ("do_not_pad",),
    "repetition_detection": ({"max_pattern_size": 0, "min_pattern_size": 0, "min_count": 0},),
}
_ENABLED_BY_EMPTY_OBJECT = ("web_search_options",)
"""For these fields, `{}` turns the feature on with its default settings."""
_HINTS = {
    "background": "Wait for the reply, or stream it.",
    "chat_template": "A template is code. Use --chat-template.",
    "compaction": "Ask the model for a summary instead.",
    "container": "No tool runs on the server.",
    "context_management": "Shorten `input` instead.",
    "conversation": "Use `previous_response_id`.",
    "function_call": "Use `tool_choice`.",
    "functions": "Use `tools`.",
    "kv_transfer_params": "Prefill and decode are not disaggregated.",
    "mcp_servers": "No tool runs on the server.",
    "multi_agent": "No agent runs on the server.",
    "previous_input_messages": "Send them as `input`.",
    "prompt": "Send `instructions` and `input`.",
    "repetition_detection": "Bound the reply by `max_tokens`.",
    "thread": "Send the whole conversation as `messages`.",
    "web_search_options": "No tool runs on the server.",
}


class Extensions(Scheduling, kw_only=True):
    """vLLM's extra fields in every generation API."""

    kv_transfer_params: Refused = None
    ec_transfer_params: Refused = None
    vllm_xargs: Refused = None
    watermarking: Refused = None
    media_io_kwargs: Refused = None


def refuse_unsupported(body: Struct) -> None:
    for name in _refused_fields(type(body)):
        value = getattr(body, name)
        is_set = value or (value == {} and name in _ENABLED_BY_EMPTY_OBJECT)
        if is_set and value not in _DISABLING_VALUES.get(name, ()):
            raise unsupported(name, _HINTS.get(name, "Leave it out."))


def unsupported(name: str, hint: str) -> RequestError:
    field = name.partition(".")[0]
    return RequestError(f"`{name}` is not supported. {hint}", field, "unsupported_parameter")


@cache
def _refused_fields(kind: type[Struct]) -> list[str]:
    return [field.name for field in fields(kind) if field.type == Refused]
