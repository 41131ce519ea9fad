"""What the models of one server have in common."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field

from aioinfer.actors.shared.devices import SharedDevices
from aioinfer.engine.turns import Turns


@dataclass(frozen=True)
class Sharing:
    devices: SharedDevices
    turns: defaultdict[int, Turns] = field(default_factory=lambda: defaultdict(Turns))
    """By device. Engines take turns with those whose first rank is on the same one."""
    tokenizer_lock: threading.Lock = field(default_factory=threading.Lock)
    """Loading a tokenizer imports parts of transformers, which two threads must not do at once."""
