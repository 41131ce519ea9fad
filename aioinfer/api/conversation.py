"""Turns any API's `Conversation` into the engine's `Request`, or counts its tokens."""

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from aioinfer.api.options import Options
from aioinfer.app.assembly import Model
from aioinfer.engine.request import OutputSpec, Request
from aioinfer.errors import RequestError
from aioinfer.loader.media_settings import NO_SETTINGS, MediaSettings
from aioinfer.text.chat import Conversation, Message


async def chat_request(
    model: Model,
    conversation: Conversation,
    spec: OutputSpec,
    options: Options,
    field: str = "messages",
    logprobs: int | None = None,
) -> Request:
    """Render and tokenize a conversation, and build the engine's request for it.

    `field` is the body's field that holds the conversation, which errors name.
    """
    try:
        prompt = await model.chats.prompt(
            _without_excluded_tools(model, conversation, spec),
            bool(options.add_special_tokens),  # a template writes its own BOS
            options.truncation(model),
            options.media_settings,
        )
    except RequestError as error:
        error.param = field if error.param == "messages" else error.param
        raise
    request = options.to_request(model, [prompt.tokens], field, logprobs, options.prompt_logprobs)
    request = replace(request, media=prompt.media)
    variables = (model.config.default_chat_template_kwargs or {}) | conversation.variables
    switch = variables.get("enable_thinking", variables.get("thinking"))
    spec = dataclasses.replace(
        spec,
        thinking_token_budget=options.thinking_budget(),
        enable_thinking=switch if isinstance(switch, bool) else None,
        prefill=conversation.prefill,
    )
    # The images count against the pixel budget while the grammar waits to be compiled.
    with model.chats.pixels.reserve(request.media_bytes):
        return await model.structured_outputs.for_chat(request, spec)


def _without_excluded_tools(
    model: Model, conversation: Conversation, spec: OutputSpec
) -> Conversation:
    if spec.tool_choice == "none" and model.config.exclude_tools_when_tool_choice_none:
        return replace(conversation, tools=())
    return conversation


def effort_variables(effort: str | None) -> dict[str, object]:
    """Template variables for an effort. Most templates only have a switch for thinking."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def drop_old_reasoning(messages: Sequence[Message], turns: int) -> list[Message]:
    """Drop the reasoning that comes before the user's last `turns` messages."""
    starts = [index for index, message in enumerate(messages) if message.role == "user"]
    start = starts[-turns] if turns <= len(starts) else 0
    return [*(replace(message, reasoning="") for message in messages[:start]), *messages[start:]]


async def count_tokens(
    model: Model,
    conversation: Conversation,
    spec: OutputSpec,
    media_settings: MediaSettings = NO_SETTINGS,
) -> int:
    """Count a conversation's prompt tokens, even if they are more than `max_model_len`."""
    shown = _without_excluded_tools(model, conversation, spec)
    return len(await model.chats.encode_for_counting(shown, False, media_settings))
