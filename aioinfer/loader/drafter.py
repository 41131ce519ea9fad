"""Checks that a drafter fits its target, and estimates what a draft costs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from aioinfer.checkpoint.files import one_line
from aioinfer.config.model import ModelConfig
from aioinfer.config.speculation import SpeculativeConfig
from aioinfer.errors import ConfigError, UnsupportedError
from aioinfer.loader.model_config import read_spec, with_quantization
from aioinfer.models import dflash_config
from aioinfer.models.dflash import DFlashSpec
from aioinfer.models.eagle3 import Eagle3, Eagle3Spec
from aioinfer.models.network import ModelSpec
from aioinfer.models.registry import FAMILIES, manifest_of
from aioinfer.specs.messages import DraftSpec
from aioinfer.specs.parallel import ParallelState

_MAX_PADDING = 1024  # tokens by which two vocabularies of one tokenizer may differ
_LAUNCH_SHARE = 0.2  # kernel launches' share of a step's time. Reading weights is the rest.


class _Kind(NamedTuple):
    """A kind of drafter that is a checkpoint of its own."""

    title: str
    methods: tuple[str, ...]
    model_type: str | None
    """The key of the drafter's family, or None for a model that could also be served alone."""


_ASSISTANT = _Kind("a Gemma 4 assistant", ("mtp", "draft_model"), "gemma4_assistant")


def read_drafter_spec(
    flag: SpeculativeConfig, settings: dict[str, Any], source: str, target: ModelSpec
) -> ModelSpec:
    """`settings` is the content of the drafter's config.json, which `source` names."""
    kind = _kind_of(settings)
    if flag.method not in (None, *kind.methods):
        raise ConfigError(
            f"{source} describes {kind.title}, which is no drafter for the method {flag.method}. "
            "Leave the method out."
        )
    if kind.model_type is None:
        spec = read_spec(settings, source)
    else:
        family = FAMILIES[kind.model_type]
        with _as_config_error(f"{source} cannot be served"):
            # A drafter with neither an embedding nor a head may leave its vocabulary unstated.
            spec = family.describe(family.parse({"vocab_size": target.vocab_size} | settings))
    return with_quantization(spec, settings, flag.quantization, source)


def _kind_of(settings: dict[str, Any]) -> _Kind:
    if dflash_config.describes(settings):
        return _Kind("a block drafter", ("dflash", "dspark"), "dflash")
    if Eagle3.describes(settings):
        return _Kind("an EAGLE-3 drafter", ("eagle3",), "eagle3")
    if settings.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant"):
        return _ASSISTANT
    return _Kind("a whole model", ("draft_model",), None)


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
            _check_hidden_size(target, drafter.hidden_size, drafter.target_size)
            aux_layers = _aux_layers(config, target, settings, drafter.eagle3.aux_layers)
            draft_spec = DraftSpec(method="eagle3", max_length=max_length, aux_layers=aux_layers)
        elif isinstance(drafter, DFlashSpec):
            block = drafter.dflash
            _check_hidden_size(target, drafter.hidden_size, block.target_hidden_size)
            if block.mask_token_id >= target.vocab_size:
                raise UnsupportedError(
                    "the drafter's mask_token_id is not among the model's tokens"
                )
            draft_spec = DraftSpec(
                method="dflash",
                max_length=max_length,
                aux_layers=_aux_layers(
                    config, target, settings, lambda _: block.aux_hidden_state_layer_ids
                ),
                block_size=block.block_size,
                block_drafts=block.num_drafts,
            )
        elif drafter.model_type == _ASSISTANT.model_type:
            if target.via_transformers:
                raise UnsupportedError("an assistant reads the KV cache of aioinfer's own layers")
            draft_spec = DraftSpec(method="mtp", max_length=max_length)
        else:
            draft_spec = DraftSpec(
                method="draft_model", max_length=min(max_length, drafter.max_length)
            )
        if drafter is not None:
            draft_spec = replace(
                draft_spec, encoded_spec=msgspec.msgpack.encode(drafter, order="deterministic")
            )
        target = replace(target, drafter=draft_spec)
        stages = config.pipeline_parallel_size
        last_stage = ParallelState(rank=stages - 1, pp_size=stages)
        manifest_of(target, last_stage)  # raises if the drafter's layers cannot be built
        return target


def with_draft_cost(target: ModelSpec, drafter: ModelSpec | None) -> ModelSpec:
    """Estimate the time of a drafter's pass, as a fraction of the target's step.

    A small batch's step reads each active weight once, and launches each layer's kernels.
    """
    manifest = manifest_of(target)
    alone = manifest_of(replace(target, drafter=None))
    assert target.drafter is not None and manifest.drafter is not None
    own = drafter or target
    draft_vocab_size = None
    if isinstance(own, Eagle3Spec):
        draft_vocab_size = own.eagle3.draft_vocab_size
    elif isinstance(own, DFlashSpec):
        draft_vocab_size = own.dflash.draft_vocab_size
    reads = (
        manifest.drafter.active_bytes + 2 * (draft_vocab_size or own.vocab_size) * own.hidden_size
    )
    weights = reads / (alone.active_bytes + 2 * target.vocab_size * target.hidden_size)
    launches = len(manifest.drafter.linears) / max(len(alone.linears), 1)
    cost = round((1 - _LAUNCH_SHARE) * weights + _LAUNCH_SHARE * launches, 4)
    return replace(target, drafter=replace(target.drafter, cost=cost))


def _check_hidden_size(target: ModelSpec, own_size: int, stated_size: int | None) -> None:
    for size in (stated_size or own_size, own_size):
        if size != target.hidden_size:
            raise UnsupportedError(
                f"the drafter was trained for hidden states of {size} values, and the model's "
                f"have {target.hidden_size}"
            )


def _aux_layers(
    config: ModelConfig,
    target: ModelSpec,
    settings: dict[str, Any],
    layers_for_depth: Callable[[int], tuple[int, ...]],
) -> tuple[int, ...]:
    if target.via_transformers or config.pipeline_parallel_size > 1:
        raise UnsupportedError(
            "this drafter reads the states of aioinfer's own layers, without -pp"
        )
    depth = FAMILIES[target.model_type].parse(settings).num_hidden_layers
    aux_layers = layers_for_depth(depth)
    if len({*aux_layers} & {*range(depth + 1)}) < len(aux_layers):
        raise UnsupportedError(
            f"the drafter reads the inputs of the layers {list(aux_layers)}, which are not "
            f"distinct ones of the model's {depth}"
        )
    return aux_layers


@contextmanager
def _as_config_error(what: str) -> Iterator[None]:
    try:
        yield
    except (UnsupportedError, msgspec.ValidationError) as error:
        raise ConfigError(f"{what}: {one_line(error)}.") from error
