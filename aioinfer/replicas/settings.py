"""The settings of every replica but rank 0's own, which derive from host 0's flags."""

from msgspec.structs import replace

from aioinfer.config.model import ModelConfig
from aioinfer.config.server import Config

_HOSTS_OWN = """
    model download_dir tokenizer chat_template generation_config lora_modules
    gpu_memory_utilization kv_cache_memory_bytes kv_offloading_size max_cpu_loras
    kv_offloading_dir kv_offloading_dir_size kv_transfer_config"""
"""Folders and amounts of memory, which may differ from host to host."""


def for_replica(config: Config) -> Config:
    """Leave the adapters and the log of the start to rank 0, and keep the API keys off the wire."""
    return replace(
        config,
        enable_lora=bool(config.adapter_slots),
        lora_modules=(),
        lora_state=None,
        api_key=(),
        log_level="warning" if config.log_level == "info" else config.log_level,
    )


def on_host(host_0: Config, own: Config) -> Config:
    """Take all that shapes a reply from host 0, and the rest from this host's `own` flags."""
    shared = set(ModelConfig.__struct_fields__).difference(_HOSTS_OWN.split())
    if own.model != host_0.model:
        shared.remove("revision")
    if own.tokenizer != host_0.tokenizer:
        shared.remove("tokenizer_revision")
    return replace(own, **{name: getattr(host_0, name) for name in shared})
