"""Reads adapter_config.json, and refuses whatever is more than LoRA's two matrices."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from aioinfer.checkpoint.files import convert, read_json
from aioinfer.checkpoint.patterns import PatternError, look_up
from aioinfer.config.fields import Count
from aioinfer.errors import ConfigError

MERGE = "Merge the adapter into the model, and serve that"

_MAX_BYTES = 1 << 20
_Alpha = Annotated[float, Meta(ge=-1e6, le=1e6)]
_VARIANTS = {
    "use_dora": "DoRA",
    "modules_to_save": "replacing whole modules",
    "trainable_token_indices": "training single embeddings",
    "lora_bias": "a trained bias",
    "alora_invocation_tokens": "activated LoRA",
    "invocation_string": "activated LoRA",
    "layer_replication": "layer replication",
    "target_parameters": "adapting bare parameters",
}
_SUPPORTED_SWITCHES = {
    "use_rslora",
    *(f"{name}_config" for name in ("astra", "corda", "eva", "loftq", "lora_ga")),
    *("megatron_config", "runtime_config"),
}
"""PEFT turns variants on by `use_x` or `x_config`. Only these leave a plain LoRA to serve."""
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
"""Any other `init_lora_weights` subtracts the adapter's initial values from the base weights."""


class Scaling(NamedTuple):
    rank: int
    scale: float


class AdapterConfig(Struct):
    r: Count
    lora_alpha: _Alpha
    use_rslora: bool | None = None
    rank_pattern: dict[str, Count] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    task_type: str | None = None
    base_model_name_or_path: str | None = None

    def scalings(self, modules: Collection[str], path: Path) -> dict[str, Scaling]:
        """`modules` are named as in the model that was trained, since patterns may rely on it."""
        try:
            ranks = look_up(self.rank_pattern or {}, modules, self.r)
            alphas = look_up(self.alpha_pattern or {}, modules, self.lora_alpha)
        except PatternError as error:
            raise ConfigError(
                f"{path} cannot be served: in rank_pattern or alpha_pattern, {error}."
            ) from None
        return {
            module: Scaling(rank, alphas[module] / (math.sqrt(rank) if self.use_rslora else rank))
            for module, rank in ranks.items()
        }


def read_adapter_config(path: Path) -> AdapterConfig:
    settings = read_json(path, _MAX_BYTES)
    if reason := _refusal(settings):
        raise ConfigError(f"{path} cannot be served: {reason}.")
    return convert(settings, AdapterConfig, path)


def _refusal(settings: dict[str, Any]) -> str | None:
    kind = settings.get("peft_type", "LORA")
    if not isinstance(kind, str) or kind.strip().upper() != "LORA":
        return f"its peft_type is {_shown(kind)}, and only LORA is supported"
    for name, value in settings.items():
        switch = name.startswith("use_") or name.endswith("_config")
        if value and (name in _VARIANTS or (switch and name not in _SUPPORTED_SWITCHES)):
            what = _VARIANTS.get(name, "that variant of LoRA")
            return f"it sets {name:.80}, and {what} is not supported. {MERGE}"
    init = settings.get("init_lora_weights", True)
    if isinstance(init, dict | list) or str(init).lower() not in _PLAIN_INITS:
        return (
            f"init_lora_weights is {_shown(init)}, which changes the base model's weights too. "
            "Save it again with PEFT's path_initial_model_for_weight_conversion, or merge it"
        )
    return None


def _shown(value: object) -> str:
    return "not a name" if isinstance(value, dict | list) else f"{value!r:.80}"
