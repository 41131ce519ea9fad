"""Checks settings against each other. Flag parsing imports this, so it avoids slow imports."""

from aioinfer.config.server import Config
from aioinfer.errors import ConfigError

RUNTIME_LORA_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


def check_together(config: Config) -> None:
    """What no flag shows alone, and would otherwise fail only after a download."""
    _check_hosts(config)
    for name in config.adapter_sources:
        if name in config.model_names:
            raise ConfigError(
                f"--lora-modules has an adapter named {name!r}, which is the model's own name. "
                "Rename it."
            )
    if config.runner == "generate" and config.convert != "auto":
        raise ConfigError(
            f"--runner generate and --convert {config.convert} (or the --task that stands for "
            "one) contradict each other. Remove one: a chat model embeds without either."
        )
    for flag, value in (("--lora-root", config.lora_root), ("--lora-state", config.lora_state)):
        if value is not None and not config.allow_runtime_lora:
            raise ConfigError(
                f"{flag} is about adapters that clients load, which is not allowed. Add "
                f"--allow-runtime-lora, or --enable-lora with {RUNTIME_LORA_VARIABLE}=1."
            )


def _check_hosts(config: Config) -> None:
    hosts = config.nnodes
    if hosts > 1 and config.data_parallel_size > 1:
        raise ConfigError(
            "-dp is for the GPUs of one host, and cannot be combined with --nnodes. Start a "
            "server on each host, behind a router."
        )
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
