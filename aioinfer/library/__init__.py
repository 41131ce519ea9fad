"""The engine inside an application's own event loop. `aioinfer` itself exports these names."""

from aioinfer.library.llm import LLM
from aioinfer.library.opening import open
from aioinfer.library.stream import Choice, Reply, Stream, ToolCall

__all__ = ["LLM", "Choice", "Reply", "Stream", "ToolCall", "open"]
