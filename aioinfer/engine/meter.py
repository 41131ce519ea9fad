"""The hook through which a server counts, and may limit, what a request takes from the engine."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from aioinfer.engine.request import Delta


class Meter(Protocol):
    def on_prompts(self, model_name: str, num_tokens: int) -> None:
        """Count prompts that are about to be queued, or raise to refuse them."""

    def on_deltas(self, deltas: "list[Delta]") -> None:
        """Count output as it is read."""


METER: ContextVar[Meter | None] = ContextVar("meter", default=None)
"""The server sets this in each request's task. Callers of the library are not metered."""
