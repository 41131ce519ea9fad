"""OpenAI's chat messages as a `Conversation`, and any API's `Conversation` as a `Request`."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Protocol

from msgspec import UNSET, Meta, Struct, UnsetType, json
from msgspec.structs import replace

from aioinfer.app.assembly import Model
from aioinfer.engine.request import OutputSpec, Request
from aioinfer.errors import RequestError
from aioinfer.http.core.notes import FILE_CURE, FILE_NOTE
from aioinfer.http.core.options import Options, given
from aioinfer.http.core.tools import Tools
from aioinfer.text.chat import Conversation, Image, Message, ToolCall

_FILE_PARTS = ("file", "input_file", "input_audio", "audio_url", "video_url")


class ImageUrl(Struct):
    url: str


class ContentPart(Struct):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[ContentPart] | None" = None
    """Anthropic's is a string, and Mistral's a list of text parts."""
    image_url: ImageUrl | str | None = None

    @property
    def is_thought(self) -> bool:
        return self.type in ("thinking", "redacted_thinking")

    def to_part(self, omit_files: bool) -> str | Image:
        if omit_files and self.type in _FILE_PARTS:
            return FILE_NOTE
        if self.type not in ("image_url", "input_image") and (self.type or not self.image_url):
            return self.to_text()
        if not (url := self.image_url):
            raise RequestError("`messages` has an image part with no `image_url`.", "messages")
        return Image(url if isinstance(url, str) else url.url)

    def to_text(self) -> str:
        if self.type not in (None, "text", "input_text", "output_text", "refusal"):
            raise RequestError(
                f"`messages` has a part of type {str(self.type)[:40]!r}. Only text and images are "
                f"supported, and no video, audio or files. {FILE_CURE}.",
                "messages",
            )
        if self.text is None and self.refusal is None:
            raise RequestError("`messages` has a part with no `text`.", "messages")
        return self.text or self.refusal or ""


def _text(content: str | Sequence[str | ContentPart]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part if isinstance(part, str) else part.to_text() for part in content)


class PastFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(Struct):
    function: PastFunction
    id: str | None = None

    def to_call(self) -> ToolCall:
        arguments = self.function.arguments or ""
        text = arguments if isinstance(arguments, str) else json.encode(arguments).decode()
        return ToolCall(self.id or "", self.function.name, text)


class InputMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[str | ContentPart] | UnsetType | None = UNSET
    refusal: str | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None

    def to_message(self, omit_files: bool = False) -> Message:
        self._check()
        parts = self.content if isinstance(self.content, list) else [self.content or ""]
        thoughts = []
        if self.role == "assistant":  # a redacted thought has no `thinking`, and is left out
            thoughts = [part for part in parts if isinstance(part, ContentPart) and part.is_thought]
            parts = [part for part in parts if isinstance(part, str) or not part.is_thought]
            if self.refusal:
                parts = [*filter(None, parts), self.refusal]
        thought = "\n".join(_text(part.thinking) for part in thoughts if part.thinking)
        return Message.of(
            "system" if self.role == "developer" else self.role,
            (part if isinstance(part, str) else part.to_part(omit_files) for part in parts),
            name=self.name,
            reasoning=self.reasoning or self.reasoning_content or thought,
            tool_calls=[call.to_call() for call in self.tool_calls or ()],
            tool_call_id=self.tool_call_id,
        )

    def _check(self) -> None:
        """Clients send a `content` of null for an empty reply or result, but for no other turn."""
        if self.function_call:
            raise RequestError("`messages` has a `function_call`. Use `tool_calls`.", "messages")
        if self.audio:
            raise RequestError("`messages` has `audio`, and no audio is stored.", "messages")
        others = self.tool_calls, self.refusal, self.reasoning, self.reasoning_content
        if self.role == "assistant" and any(others):
            return
        if self.content is UNSET or (
            self.content is None and self.role not in ("assistant", "tool")
        ):
            raise RequestError(f"`messages` has a {self.role} turn with no `content`.", "messages")


Messages = Annotated[list[InputMessage], Meta(min_length=1, max_length=8192)]


class TemplateOptions(Protocol):
    tools: Tools | None
    chat_template_kwargs: dict[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None


def to_conversation(
    messages: Messages, options: TemplateOptions, *, omit_files: bool = False, **variables: Any
) -> Conversation:
    continues = bool(options.continue_final_message)
    if continues and options.add_generation_prompt:
        raise RequestError(
            "`continue_final_message` and `add_generation_prompt` cannot both be true.",
            "continue_final_message",
        )
    return Conversation(
        messages=[message.to_message(omit_files) for message in messages],
        tools=[tool.to_tool() for tool in options.tools or ()],
        add_generation_prompt=given(options.add_generation_prompt, not continues),
        continue_final_message=continues,
        variables={name: value for name, value in variables.items() if value is not None}
        | (options.chat_template_kwargs or {}),
    )


async def chat_request(
    model: Model,
    conversation: Conversation,
    spec: OutputSpec,
    options: Options,
    field: str = "messages",
    logprobs: int | None = None,
) -> Request:
    """`field` is what the API calls the conversation."""
    try:
        prompt = await model.chats.prompt(
            _as_shown(model, conversation, spec),
            bool(options.add_special_tokens),  # a template writes its own BOS
            options.truncation(model),
            options.mm_processor_kwargs,
        )
    except RequestError as error:
        error.param = field if error.param == "messages" else error.param
        raise
    request = options.to_request(model, [prompt.tokens], field, logprobs, options.prompt_logprobs)
    request = replace(request, images=prompt.images)
    budget = None if options.thinking_token_budget == -1 else options.thinking_token_budget
    variables = (model.config.default_chat_template_kwargs or {}) | conversation.variables
    switch = variables.get("enable_thinking", variables.get("thinking"))
    spec = dataclasses.replace(
        spec,
        thinking_token_budget=budget,
        enable_thinking=switch if isinstance(switch, bool) else None,
        prefill=conversation.prefill,
    )
    with model.chats.pixels.reserve(request.pixel_bytes):  # a grammar may have to wait its turn
        return await model.structured_outputs.for_chat(request, spec)


def _as_shown(model: Model, conversation: Conversation, spec: OutputSpec) -> Conversation:
    if spec.tool_choice == "none" and model.config.exclude_tools_when_tool_choice_none:
        return replace(conversation, tools=())
    return conversation


def effort_variables(effort: str | None) -> dict[str, object]:
    """Most templates know only whether to think, and not how hard."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def with_recent_thoughts(messages: Sequence[Message], turns: int) -> list[Message]:
    """Drop the reasoning that stands before the last `turns` messages of the user."""
    starts = [at for at, message in enumerate(messages) if message.role == "user"]
    start = starts[-turns] if turns <= len(starts) else 0
    return [*(replace(message, reasoning="") for message in messages[:start]), *messages[start:]]


async def count_tokens(
    model: Model,
    conversation: Conversation,
    spec: OutputSpec,
    image_settings: dict[str, Any] | None = None,
) -> int:
    """Also of a prompt that is too long for the model, which is when a client most needs to ask."""
    shown = _as_shown(model, conversation, spec)
    return len(await model.chats.count_out(shown, False, image_settings))
