"""The one conversation type, which every chat-like API translates to."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, Self

from msgspec import Struct, json
from msgspec.structs import replace

from aioinfer.specs.media import Modality


class Tool(Struct, frozen=True, kw_only=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    """The JSON Schema of the tool's arguments."""
    strict: bool = False


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str
    """The arguments as the client sent them back, which may not be valid JSON."""


class MediaItem(Struct, frozen=True):
    """An image, a video or an audio clip in a message."""

    url: str
    at: int = 0
    """The item's offset in its message's `content`."""
    modality: Modality = "image"
    data: Any = None
    """From the library, in place of `url`: a file's bytes, or a video's `Frames`."""


class Message(Struct, frozen=True):
    role: str
    content: str
    name: str | None = None
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None
    media: Sequence[MediaItem] = ()

    @classmethod
    def of(cls, role: str, parts: Iterable[str | MediaItem], **fields: Any) -> Self:
        """Build a message from content parts. Adjacent texts are joined by line breaks."""
        texts: list[str] = []
        media: list[MediaItem] = []
        size = 0
        for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
            if is_text:
                texts.append("\n".join(map(str, run)))
                size += len(texts[-1])
            else:
                media += (replace(each, at=size) for each in run if isinstance(each, MediaItem))
        return cls(role, "".join(texts), media=tuple(media), **fields)

    def with_media_as(self, text_of: Callable[[MediaItem], str]) -> Self:
        """Return a copy in which each image is replaced by the text that `text_of` gives."""
        parts: list[str] = []
        start = 0
        for image in self.media:
            parts += self.content[start : image.at], text_of(image)
            start = image.at
        return replace(self, content="".join([*parts, self.content[start:]]), media=())


class Conversation(Struct, frozen=True, kw_only=True):
    messages: list[Message]
    tools: Sequence[Tool] = ()
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: dict[str, Any] = {}
    """The request's `chat_template_kwargs`, and its reasoning effort."""

    @property
    def media(self) -> list[MediaItem]:
        return [image for message in self.messages for image in message.media]

    @property
    def prefill(self) -> str:
        """The start of the reply, if the client wrote it and set `continue_final_message`."""
        return self.messages[-1].content if self.continue_final_message and self.messages else ""

    @property
    def size(self) -> int:
        """An estimate of the rendered prompt's length, in characters."""
        size = len(json.encode(self.variables)) if self.variables else 0
        # A template adds indentation or tags, and instructions on calling tools.
        if self.tools:
            size += 2 * len(json.encode(self.tools)) + 512
        longest_call = 0  # a template may repeat a call's name and id beside its result
        for message in self.messages:
            size += len(message.content) + len(message.name or "") + len(message.reasoning) + 16
            for call in message.tool_calls:
                size += len(call.id) + len(call.name) + len(call.arguments) + 64
                longest_call = max(longest_call, len(call.id) + len(call.name))
            if message.role == "tool":
                size += longest_call + len(message.tool_call_id or "") + 48
        return size
