"""The names of `vllm.utils.print_utils`."""

from collections.abc import Sequence

_SHOWN_VALUES = 4


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    """Print a vector's first values and its size."""
    shown = [str(value) for value in embeds[:_SHOWN_VALUES]]
    if len(embeds) > _SHOWN_VALUES:
        shown.append("...")
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")
