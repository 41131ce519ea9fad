"""GET /server_info and /get_world_size: the settings that trainers check, under vLLM's names."""

import platform
from importlib.metadata import version
from typing import Any, Literal

from aiohttp import web
from msgspec import Struct

from aioinfer.app.assembly import Model
from aioinfer.http.core.exchange import Exchange, json_response
from aioinfer.http.training.control import query_of
from aioinfer.version import __version__


class InfoQuery(Struct):
    config_format: Literal["text", "json"] = "text"


class WorldQuery(Struct):
    include_dp: bool = True


class ServerInfo(Struct):
    vllm_config: dict[str, Any] | str
    vllm_env: dict[str, Any]
    system_env: dict[str, str]


class WorldSize(Struct):
    world_size: int


async def server_info(exchange: Exchange, model: Model) -> web.Response:
    settings = _settings_of(model)
    as_json = query_of(exchange, InfoQuery).config_format == "json"
    environment = {
        "VLLM_SERVER_DEV_MODE": model.config.server_dev_mode,
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": model.config.allow_runtime_lora,
    }
    system = {
        "aioinfer_version": __version__,
        "torch_version": version("torch"),
        "python_version": platform.python_version(),
    }
    return json_response(ServerInfo(settings if as_json else str(settings), environment, system))


async def world_size(exchange: Exchange, model: Model) -> web.Response:
    config = model.config
    replicas = config.data_parallel_size if query_of(exchange, WorldQuery).include_dp else 1
    return json_response(WorldSize(config.world_size * replicas))


def _settings_of(model: Model) -> dict[str, Any]:
    """The settings are listed one by one, so that no key or other secret is ever among them."""
    config = model.config
    spec = model.checkpoint.spec
    limits = model.engine.limits
    dtypes = {"auto": spec.dtype, "half": "float16", "float": "float32"}
    lora = {"max_lora_rank": config.max_lora_rank, "max_loras": config.adapter_slots}
    return {
        "model_config": {
            "model": config.model,
            "served_model_name": config.model_names[0],
            "dtype": f"torch.{dtypes.get(config.dtype, config.dtype)}",
            "seed": config.seed,
            "max_model_len": limits.max_length,
            "quantization": spec.quantization and type(spec.quantization.format).__name__.lower(),
            "max_logprobs": config.max_logprobs,
            "logprobs_mode": config.logprobs_mode,
            "return_sampling_mask": False,
            "enable_sleep_mode": True,
        },
        "cache_config": {
            "block_size": limits.block_size,
            "cache_dtype": config.kv_cache_dtype,
            "enable_prefix_caching": config.enable_prefix_caching,
            "gpu_memory_utilization": config.gpu_memory_utilization,
        },
        "parallel_config": {
            "tensor_parallel_size": config.tensor_parallel_size,
            "pipeline_parallel_size": config.pipeline_parallel_size,
            "data_parallel_size": config.data_parallel_size,
            "world_size": config.world_size,
        },
        "scheduler_config": {
            "max_num_seqs": limits.max_num_seqs // config.data_parallel_size,
            "max_num_batched_tokens": limits.max_num_batched_tokens,
        },
        "lora_config": lora if config.adapter_slots else None,
        "weight_transfer_config": None,
    }
