"""What the models of one server have in common."""

from collections import defaultdict
from dataclasses import dataclass, field

from aioinfer.actors.shared.devices import SharedDevices
from aioinfer.engine.turns import Turns


@dataclass(frozen=True)
class Sharing:
    devices: SharedDevices
    turns: defaultdict[int, Turns] = field(default_factory=lambda: defaultdict(Turns))
    """By device. Engines take turns with those whose first rank is on the same one."""
