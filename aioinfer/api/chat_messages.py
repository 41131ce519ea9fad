"""OpenAI's chat messages, and their translation to a `Conversation`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Protocol

from msgspec import UNSET, Meta, Struct, UnsetType, json

from aioinfer.api.notes import FILE_HINT, FILE_NOTE
from aioinfer.api.options import or_default
from aioinfer.api.tools import Tools
from aioinfer.errors import RequestError
from aioinfer.specs.media import Modality
from aioinfer.text.chat import Conversation, MediaItem, Message, ToolCall

_FILE_PARTS = ("file", "input_file")
_MEDIA_PARTS: dict[str, tuple[Modality, str]] = {
    "image_url": ("image", "image_url"),
    "input_image": ("image", "image_url"),
    "video_url": ("video", "video_url"),
    "audio_url": ("audio", "audio_url"),
    "input_audio": ("audio", "input_audio"),
}
"""For each type of content part, its kind of media and the field that has the file."""


class ImageUrl(Struct):
    url: str


class InputAudio(Struct):
    data: str
    format: str | None = None
    """Has no effect: a format is found from the content."""

    @property
    def url(self) -> str:
        return self.data if self.data.startswith("data:") else f"data:;base64,{self.data}"


class ContentPart(Struct):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[ContentPart] | None" = None
    """Anthropic's clients send a string, and Mistral's a list of text parts."""
    image_url: ImageUrl | str | None = None
    video_url: ImageUrl | str | None = None
    audio_url: ImageUrl | str | None = None
    input_audio: InputAudio | None = None

    @property
    def is_thinking(self) -> bool:
        return self.type in ("thinking", "redacted_thinking")

    def to_part(self, omit_files: bool) -> str | MediaItem:
        if omit_files and self.type in _FILE_PARTS:
            return FILE_NOTE
        # As in vLLM, a part may leave its type out.
        kind = self.type or next((x for _, x in _MEDIA_PARTS.values() if getattr(self, x)), None)
        if kind not in _MEDIA_PARTS:
            return self.to_text()
        modality, field = _MEDIA_PARTS[kind]
        if not (source := getattr(self, field)):
            article = "a" if modality == "video" else "an"
            message = f"`messages` has {article} {modality} part with no `{field}`."
            raise RequestError(message, "messages")
        return MediaItem(source if isinstance(source, str) else source.url, modality=modality)

    def to_text(self) -> str:
        if self.type not in (None, "text", "input_text", "output_text", "refusal"):
            raise RequestError(
                f"`messages` has a part of type {str(self.type)[:40]!r}. Only text, images, "
                f"video and audio are supported, and no files. {FILE_HINT}.",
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
        thinking_parts = []
        if self.role == "assistant":  # redacted thinking has no text, and is left out
            thinking_parts = [
                part for part in parts if isinstance(part, ContentPart) and part.is_thinking
            ]
            parts = [part for part in parts if isinstance(part, str) or not part.is_thinking]
            if self.refusal:
                parts = [*filter(None, parts), self.refusal]
        thinking = "\n".join(_text(part.thinking) for part in thinking_parts if part.thinking)
        return Message.of(
            "system" if self.role == "developer" else self.role,
            (part if isinstance(part, str) else part.to_part(omit_files) for part in parts),
            name=self.name,
            reasoning=self.reasoning or self.reasoning_content or thinking,
            tool_calls=[call.to_call() for call in self.tool_calls or ()],
            tool_call_id=self.tool_call_id,
        )

    def _check(self) -> None:
        """Require `content`.

        It may be null only in an assistant's or a tool's turn, where clients send null for an empty
        reply or result.
        """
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
        add_generation_prompt=or_default(options.add_generation_prompt, not continues),
        continue_final_message=continues,
        variables={name: value for name, value in variables.items() if value is not None}
        | (options.chat_template_kwargs or {}),
    )
