"""What must be the same on every host, and the wording of any difference."""

from collections.abc import Mapping
from importlib.metadata import version

import msgspec

from aioinfer.actors.protocol import Opened
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError
from aioinfer.version import __version__

_FLAGS = """
    nnodes tensor_parallel_size pipeline_parallel_size data_parallel_size
    decode_context_parallel_size
    load_format dtype quantization max_model_len
    hf_overrides runner convert max_lora_rank max_num_seqs max_num_batched_tokens block_size
    kv_cache_dtype speculative_config device kernels enforce_eager startup_timeout step_timeout
    shutdown_timeout enable_torch_symm_mem logprobs_mode model_impl"""
"""The flags that ranks act on together. Folders and amounts of memory may differ."""


def facts_of(config: Config) -> dict[str, str]:
    values = {f"--{name.replace('_', '-')}": getattr(config, name) for name in _FLAGS.split()}
    values["the number of adapter slots"] = config.adapter_slots
    values["whether the KV cache is offloaded"] = config.offloads
    values["whether --kv-offloading-dir is set"] = bool(config.kv_offloading_dir)
    values["whether --kv-cache-memory-bytes is set"] = config.kv_cache_memory_bytes is not None
    versions = {"aioinfer's version": __version__, "torch's version": version("torch")}
    return versions | {name: _text(value) for name, value in values.items()}


def differences(ours: Mapping[str, str], theirs: Mapping[str, str], host: int) -> str:
    """Name each fact that differs. The result is empty if the hosts agree."""
    return "; ".join(
        f"{name} is {value} on host 0 and {theirs.get(name, 'unknown')} on host {host}"
        for name, value in ours.items()
        if theirs.get(name) != value
    )


def check_devices(devices: Mapping[int, Opened]) -> None:
    """Compare a device of each host, since `--device auto` may find a GPU on only some hosts."""
    (leader, ours), *followers = devices.items()
    for host, theirs in followers:
        if ours.backend != theirs.backend:  # gloo would wait for NCCL in vain
            raise ConfigError(
                f"The hosts do not agree: the device is {ours.device_name} on host {leader} and "
                f"{theirs.device_name} on host {host}. Run `aioinfer doctor` where it is the CPU."
            )


def spec_differences(leaders: bytes, own: bytes) -> str:
    theirs, ours = (msgspec.msgpack.decode(spec) for spec in (leaders, own))
    return ", ".join(name for name, value in ours.items() if value != theirs.get(name))


def _text(value: object) -> str:
    if isinstance(value, dict):
        return msgspec.json.encode(value, order="sorted").decode()
    if isinstance(value, float):
        return f"{value:g}"
    return "unset" if value is None else str(value)
