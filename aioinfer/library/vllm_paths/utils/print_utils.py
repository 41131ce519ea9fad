"""The names of `vllm.utils.print_utils`."""

from collections.abc import Sequence

_SHOWN_VALUES = 4


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    """Print a vector's first values and its size."""
    shown = [*map(str, embeds[:_SHOWN_VALUES]), *["..."] * (len(embeds) > _SHOWN_VALUES)]
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")
