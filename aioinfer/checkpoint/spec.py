"""How a layer attends, in plain numbers."""

from msgspec import Struct


class AttentionSpec(Struct, frozen=True, kw_only=True):
    scale: float
    causal: bool = True
    window: int | None = None
    """A query sees the keys that are fewer than this many positions away."""
    soft_cap: float | None = None
    rope: int | None = 0
    """Which of the model's `ropes` turns its queries and keys, if any does."""
