"""The memory that one rank of a model takes, for a server that must divide it among models."""

from collections.abc import Callable
from typing import NamedTuple


class Footprint(NamedTuple):
    """Each figure is in bytes, for the rank that needs the most."""

    weights: int
    """The weights, and the adapters' slots."""
    step: int
    cache_bytes: Callable[[int], int]
    """The KV cache that one sequence of so many tokens needs."""
    max_length: int
    """The longest sequence that the model and its flags allow."""
    host_tables: int
    """The tables that stay in host memory, of all ranks together."""
