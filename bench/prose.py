"""Real English that needs no download: the Python manual's topics, which `help()` shows."""

import random
from pydoc_data.topics import topics


def passages(lengths: list[int], seed: int = 0) -> list[str]:
    """Runs of so many words each, from random places."""
    words, rng = " ".join(topics.values()).split(), random.Random(seed)
    starts = [rng.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[at : at + length]) for at, length in zip(starts, lengths, strict=True)]
