"""The part of a runner that a rank reads besides its steps, for runners that have no model."""

from types import SimpleNamespace


class WeightlessRunner:
    model = SimpleNamespace(named_tensors=tuple)
    cache = SimpleNamespace(nbytes=0)
    adapters = None
