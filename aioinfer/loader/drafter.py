"""Checks that a draft model fits its target, and estimates what a draft costs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from msgspec.structs import replace

from aioinfer.checkpoint.files import one_line
from aioinfer.config.model import ModelConfig
from aioinfer.config.speculation import SpeculativeConfig
from aioinfer.errors import ConfigError, UnsupportedError
from aioinfer.loader.model_config import read_spec, with_quantization
from aioinfer.models.eagle3 import EAGLE3, Eagle3, Eagle3Spec
from aioinfer.models.network import ModelSpec
from aioinfer.models.registry import FAMILIES, manifest_of
from aioinfer.specs.messages import DraftSpec

_MAX_PADDING = 1024  # tokens by which two vocabularies of one tokenizer may differ
_LAUNCH_SHARE = 0.2  # kernel launches' share of a step's time. Reading weights is the rest.


def read_drafter_spec(flag: SpeculativeConfig, settings: dict[str, Any], source: str) -> ModelSpec:
    """`settings` is the content of the drafter's config.json, which `source` names."""
    is_eagle3 = Eagle3.describes(settings)
    if flag.method == ("draft_model" if is_eagle3 else EAGLE3):
        kind = "an EAGLE-3 drafter" if is_eagle3 else "no EAGLE-3 drafter"
        raise ConfigError(f"{source} describes {kind}. Leave the method {flag.method} out.")
    if is_eagle3:
        with _as_config_error(f"{source} cannot be served"):
            spec: ModelSpec = FAMILIES[EAGLE3].describe(FAMILIES[EAGLE3].parse(settings))
    else:
        spec = read_spec(settings, source)
    return with_quantization(spec, settings, flag.quantization, source)


def with_drafter(
    config: ModelConfig,
    flag: SpeculativeConfig,
    target: ModelSpec,
    settings: dict[str, Any],
    drafter: ModelSpec | None,
) -> ModelSpec:
    """Add a drafter to `target`, whose config.json is `settings`. None means its MTP module."""
    with _as_config_error("--speculative-config cannot be used"):
        if target.head != "tokens" or (drafter and drafter.head != "tokens"):
            raise UnsupportedError("both the model and its drafter must generate text")
        max_length = flag.max_model_len or target.max_length
        if drafter is None:
            draft_spec = DraftSpec(method="mtp", max_length=max_length)
        elif abs(drafter.vocab_size - target.vocab_size) > _MAX_PADDING:
            raise UnsupportedError(
                f"the drafter has {drafter.vocab_size} tokens and the model {target.vocab_size}, "
                "so they do not share a tokenizer"
            )
        elif isinstance(drafter, Eagle3Spec):
            aux_layers = _aux_hidden_layers(config, drafter, target, settings)
            draft_spec = DraftSpec(method="eagle3", max_length=max_length, aux_layers=aux_layers)
        else:
            draft_spec = DraftSpec(
                method="draft_model", max_length=min(max_length, drafter.max_length)
            )
        if drafter is not None:
            draft_spec = replace(
                draft_spec, encoded_spec=msgspec.msgpack.encode(drafter, order="deterministic")
            )
        target = replace(target, drafter=draft_spec)
        manifest_of(target)  # raises if the drafter's layers cannot be built
        return target


def with_draft_cost(target: ModelSpec, drafter: ModelSpec | None) -> ModelSpec:
    """Estimate the time of one draft, as a fraction of the target's step.

    A small batch's step reads each active weight once, and launches each layer's kernels.
    """
    manifest = manifest_of(target)
    alone = manifest_of(replace(target, drafter=None))
    assert target.drafter is not None and manifest.drafter is not None
    own = drafter or target
    draft_vocab_size = own.eagle3.draft_vocab_size if isinstance(own, Eagle3Spec) else None
    reads = (
        manifest.drafter.active_bytes + 2 * (draft_vocab_size or own.vocab_size) * own.hidden_size
    )
    weights = reads / (alone.active_bytes + 2 * target.vocab_size * target.hidden_size)
    layers = len(manifest.caches) / len(alone.caches) - 1
    cost = round((1 - _LAUNCH_SHARE) * weights + _LAUNCH_SHARE * layers, 4)
    return replace(target, drafter=replace(target.drafter, cost=cost))


def _aux_hidden_layers(
    config: ModelConfig, drafter: Eagle3Spec, target: ModelSpec, settings: dict[str, Any]
) -> tuple[int, ...]:
    if target.via_transformers or config.pipeline_parallel_size > 1:
        raise UnsupportedError("EAGLE-3 reads the states of aioinfer's own layers, without -pp")
    if {drafter.target_size, drafter.hidden_size} != {target.hidden_size}:
        raise UnsupportedError(
            f"the drafter was trained for hidden states of {drafter.target_size} values, and "
            f"the model's have {target.hidden_size}"
        )
    depth = FAMILIES[target.model_type].parse(settings).num_hidden_layers
    aux_layers = drafter.eagle3.aux_layers(depth)
    if len({*aux_layers} & {*range(depth)}) < len(aux_layers):
        raise UnsupportedError(
            f"the drafter reads the layers {list(aux_layers)}, which are not distinct ones of the "
            f"model's {depth}"
        )
    return aux_layers


@contextmanager
def _as_config_error(what: str) -> Iterator[None]:
    try:
        yield
    except (UnsupportedError, msgspec.ValidationError) as error:
        raise ConfigError(f"{what}: {one_line(error)}.") from error
