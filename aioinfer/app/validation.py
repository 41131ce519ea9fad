"""Checks settings against each other. Flag parsing imports this, so it avoids slow imports."""

from aioinfer.config.server import Config
from aioinfer.errors import ConfigError

RUNTIME_LORA_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


def check_together(config: Config) -> None:
    """Refuse flags that contradict each other, before anything is downloaded."""
    _check_hosts(config)
    if config.api_key and config.keys_file:
        raise ConfigError(
            "--keys-file cannot be used with --api-key, AIOINFER_API_KEY or VLLM_API_KEY, since "
            "the file could not revoke those keys. Move them into the file."
        )
    if config.tensor_parallel_size % (dcp_size := config.decode_context_parallel_size):
        raise ConfigError(
            f"-dcp {dcp_size} needs a -tp that is a multiple of it, and -tp is "
            f"{config.tensor_parallel_size}. Decode context parallelism adds no ranks: it shares "
            "out the KV cache among those of -tp."
        )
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
        if value is not None and not (config.allow_runtime_lora or config.keys_file):
            raise ConfigError(
                f"{flag} is about adapters that clients load, which is not allowed. Add "
                f"--allow-runtime-lora, or --enable-lora with {RUNTIME_LORA_VARIABLE}=1."
            )


def _check_hosts(config: Config) -> None:
    hosts = config.nnodes
    if config.node_rank >= hosts:
        raise ConfigError(
            f"--node-rank {config.node_rank} needs --nnodes {config.node_rank + 1} or more: hosts "
            "are counted from 0."
        )
    replicas = config.data_parallel_size
    layout = f"-tp {config.tensor_parallel_size} -pp {config.pipeline_parallel_size}"
    if replicas == 1 and config.world_size % hosts:
        raise ConfigError(
            f"{layout} cannot be shared equally by --nnodes {hosts}. Most often, -pp is the number "
            "of hosts and -tp the GPUs in each."
        )
    has_whole_replicas = replicas % hosts == 0
    has_whole_hosts = hosts % replicas == 0 and config.world_size % (hosts // replicas) == 0
    if not (has_whole_replicas or has_whole_hosts):
        raise ConfigError(
            f"-dp {replicas} {layout} cannot be shared equally by --nnodes {hosts}. -dp counts the "
            "replicas on all hosts. Give each host the same number of whole replicas, or each "
            "replica the same number of whole hosts."
        )
    if config.headless and config.node_rank == 0:
        raise ConfigError("--headless is not for host 0, which serves HTTP. Set --node-rank.")
    if hosts > 1 and config.master_port == 0:
        raise ConfigError("--master-port cannot be 0: the other hosts have to know it.")
