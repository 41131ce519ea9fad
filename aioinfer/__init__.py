"""An OpenAI-compatible LLM server for bare-metal GPU machines, and its engine as a library."""

from importlib import import_module
from typing import TYPE_CHECKING

from aioinfer.errors import (
    AioinferError,
    ConfigError,
    FaultError,
    OverloadedError,
    RequestError,
    UnavailableError,
)
from aioinfer.version import __version__ as __version__

__all__ = [
    "LLM",
    "AioinferError",
    "Choice",
    "ConfigError",
    "FaultError",
    "OverloadedError",
    "Reply",
    "RequestError",
    "Stream",
    "ToolCall",
    "UnavailableError",
    "open",
]

if TYPE_CHECKING:
    from aioinfer.library import LLM, Choice, Reply, Stream, ToolCall, open
else:

    def __getattr__(name: str) -> object:
        """Late, so that the command takes its port and prints its help without these imports."""
        if name not in __all__:
            raise AttributeError(f"module 'aioinfer' has no attribute {name!r}")
        return getattr(import_module("aioinfer.library"), name)
