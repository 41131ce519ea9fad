"""Reads --nnodes, --node-rank and the master's address and port from torchrun's variables."""

from collections.abc import Mapping
from typing import Any

from aioinfer.errors import ConfigError


def adopt_torchrun(fields: dict[str, Any], environment: Mapping[str, str]) -> None:
    if "TORCHELASTIC_RUN_ID" not in environment or "LOCAL_WORLD_SIZE" not in environment:
        return
    if environment["LOCAL_WORLD_SIZE"] != "1":
        raise ConfigError(
            "Give torchrun --nproc-per-node 1: each host's first rank starts the others there."
        )
    stated = {
        "nnodes": int(environment["WORLD_SIZE"]),
        "node_rank": int(environment["RANK"]),
        "master_addr": environment["MASTER_ADDR"],
        "master_port": int(environment["MASTER_PORT"]),
    }
    for name, value in stated.items():
        if fields.setdefault(name, value) != value:
            raise ConfigError(
                f"--{name.replace('_', '-')} is {fields[name]}, but torchrun says {value}. Give "
                "that flag to torchrun alone."
            )
