"""How a layer attends, in plain numbers."""

from msgspec import Struct

_EVERY_KEY = 2**30


class AttentionSpec(Struct, frozen=True, kw_only=True):
    scale: float
    causal: bool = True
    window: int | None = None
    """A query sees the keys that are fewer than this many positions away."""
    soft_cap: float | None = None
    rope: int | None = 0
    """The index in the model's `ropes` of this layer's RoPE, or None if it has none."""
    whole_images: bool = False
    """An image's tokens also see the rest of that image, however far ahead."""

    @property
    def behind(self) -> int:
        """How many keys before its own a query sees."""
        return min(self.window or _EVERY_KEY, _EVERY_KEY) - 1

    @property
    def ahead(self) -> int:
        """How many keys after its own a query sees."""
        if self.causal:
            return 0
        return _EVERY_KEY - 1 if self.whole_images else self.behind
