"""`--model-impl`: whether a checkpoint runs on our layers or on transformers'."""

import logging
from typing import Any

from aioinfer.checkpoint.files import one_line
from aioinfer.config.model import ModelConfig
from aioinfer.errors import ConfigError, UnsupportedError
from aioinfer.loader.model_config import read_spec
from aioinfer.models.network import TRANSFORMERS, ModelSpec
from aioinfer.models.registry import FAMILIES
from aioinfer.models.transformers_backend import TransformersSpec
from aioinfer.quantization import stated_in

log = logging.getLogger(__name__)


def choose_spec(config: ModelConfig, settings: dict[str, Any], source: str) -> ModelSpec:
    """`settings` is the content of a config.json, which `source` names."""
    # If one of our families refuses a model, the user gets its reason, and no fallback.
    is_ours = str(settings.get("model_type")) in FAMILIES
    if config.model_impl == "vllm" or (config.model_impl == "auto" and is_ours):
        return read_spec(settings, source)
    try:
        spec = _describe(config, settings)
    except UnsupportedError as error:
        try:
            ours = read_spec(settings, source)
        except ConfigError as refusal:
            raise ConfigError(
                f"{refusal} Nor can transformers' layers serve it: {one_line(error)}."
            ) from error
        log.warning("Using aioinfer's layers, and not transformers': %s.", one_line(error))
        return ours
    log.warning(
        "%s runs on transformers' layers, with aioinfer's paged attention. That is slower, with no "
        "CUDA graphs or fused kernels, and rules out -tp, -pp, LoRA and quantized weights. The "
        "logits are compared with the model's own once it has loaded.",
        spec.architecture,
    )
    return spec


def _describe(config: ModelConfig, settings: dict[str, Any]) -> TransformersSpec:
    """Check the model before the flags, since no flag could fix an unsupported model."""
    spec: TransformersSpec = FAMILIES[TRANSFORMERS].describe(settings)
    if stated_in(settings) is not None or config.quantization:
        raise UnsupportedError("they take no quantized weights")
    if config.adapter_slots:
        raise UnsupportedError("they take no LoRA adapters")
    if config.world_size > 1:
        raise UnsupportedError("they run on one rank, with no -tp or -pp")
    if (config.max_model_len or 0) > spec.max_length:
        raise UnsupportedError(f"--max-model-len is more than their {spec.max_length} positions")
    return spec
