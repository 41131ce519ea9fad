"""`--pooler-config`, with the keys of every version of vLLM."""

from typing import Any

from msgspec import Struct

from aioinfer.errors import ConfigError
from aioinfer.specs.messages import Pooling

_METHODS: dict[str, Pooling] = {"LAST": "last", "MEAN": "mean", "CLS": "cls"}
_METHOD_KEYS = ("seq_pooling_type", "pooling_type")
_NORMALIZE_KEYS = ("use_activation", "normalize")
_ACTIVATION_KEYS = ("use_activation", "activation", "softmax")
_PER_TOKEN = "a text gets one result, not one for each token"
_LONG = "a text longer than the model's context is refused, or truncated if the request asks"
_RAW = "a classifier's logits are not shifted or scaled"
_REFUSED = {
    "dimensions": "each request gives its own `dimensions`",
    "task": "--convert chooses between embedding and classifying",
    **dict.fromkeys(("tok_pooling_type", "step_tag_id", "returned_token_ids"), _PER_TOKEN),
    **dict.fromkeys(("enable_chunked_processing", "max_embed_len"), _LONG),
    **dict.fromkeys(("logit_bias", "logit_mean", "logit_sigma"), _RAW),
}


class PoolerConfig(Struct, frozen=True):
    """A field that is None leaves the choice to the checkpoint."""

    method: Pooling | None = None
    normalize: bool | None = None
    """Whether an embedding is scaled to length 1."""
    use_activation: bool | None = None
    """Whether a classifier's logits go through its softmax or sigmoid."""


def parse_pooler_config(stated: dict[str, Any]) -> PoolerConfig:
    for key, value in stated.items():
        _check(key, value)

    def first(keys: tuple[str, ...]) -> Any:
        return next((stated[key] for key in keys if key in stated), None)

    method = first(_METHOD_KEYS)
    return PoolerConfig(
        method and _METHODS[method.upper()], first(_NORMALIZE_KEYS), first(_ACTIVATION_KEYS)
    )


def _check(key: str, value: object) -> None:
    if key in _METHOD_KEYS:
        if not isinstance(value, str) or value.upper() not in _METHODS:
            raise ConfigError(
                f"--pooler-config has the {key} {value!r}, and it must be LAST, MEAN or CLS."
            )
    elif key in (*_NORMALIZE_KEYS, *_ACTIVATION_KEYS):
        if not isinstance(value, bool):
            raise ConfigError(f"--pooler-config needs true or false for {key}, not {value!r}.")
    elif key not in _REFUSED:
        raise ConfigError(
            f"--pooler-config has no key {key!r}. It takes pooling_type, normalize and "
            "use_activation."
        )
    elif value is not False:
        raise ConfigError(f"--pooler-config cannot set {key}: {_REFUSED[key]}. Remove it.")
