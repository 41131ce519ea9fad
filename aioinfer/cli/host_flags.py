"""The flags that spread one model over several hosts, and what torchrun says in their place."""

from collections.abc import Mapping
from typing import Any

from aioinfer.config import Config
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


def check_hosts(config: Config) -> None:
    hosts = config.nnodes
    if config.node_rank >= hosts:
        raise ConfigError(
            f"--node-rank {config.node_rank} needs --nnodes {config.node_rank + 1} or more: hosts "
            "are counted from 0."
        )
    if config.world_size % hosts:
        raise ConfigError(
            f"-tp {config.tensor_parallel_size} -pp {config.pipeline_parallel_size} cannot be "
            f"shared equally by --nnodes {hosts}. Most often, -pp is the number of hosts and -tp "
            "the GPUs in each."
        )
    if config.headless and config.node_rank == 0:
        raise ConfigError("--headless is not for host 0, which serves HTTP. Set --node-rank.")
    if hosts > 1 and config.master_port == 0:
        raise ConfigError("--master-port cannot be 0: the other hosts have to know it.")
