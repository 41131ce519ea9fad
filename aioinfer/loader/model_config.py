"""Turns config.json into a `ModelSpec`, and refuses whatever would be computed wrongly."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from aioinfer.checkpoint.files import one_line
from aioinfer.checkpoint.patterns import PatternError
from aioinfer.errors import ConfigError, UnsupportedError
from aioinfer.models.family import Family
from aioinfer.models.network import TRANSFORMERS, Head, ModelSpec
from aioinfer.models.registry import FAMILIES, manifest_of
from aioinfer.quantization import read_quant_config, stated_in

_ROPE_KEYS = ("rope_scaling", "rope_parameters")  # in transformers' order of precedence
_ROPE_TYPE_KEYS = {"rope_type", "type"}
_SUB_CONFIGS = {"text_config", "vision_config"}
_GENERATES = re.compile("for(causallm|conditionalgeneration)$")


class _Identity(Struct):
    model_type: str | None = None
    architectures: list[str] | None = None


def with_overrides(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Replace top-level values. As in vLLM, those of `text_config` and its like are merged.

    RoPE has an older and a newer spelling. Where a file has one and the overrides the other,
    transformers would drop either the override or the model's `rope_theta`.
    """
    merged = settings | overrides
    for key in overrides.keys() & _SUB_CONFIGS:
        old, new = settings.get(key), overrides[key]
        if isinstance(old, dict) and isinstance(new, dict):
            merged[key] = with_overrides(old, _with_inner_values(old, new))
    if not overrides.keys() & {"rope_theta", *_ROPE_KEYS}:
        return merged
    old = _rope_in(settings)
    new = _rope_in(overrides)
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return merged  # for `read_spec` to refuse
    removed = not new and overrides.keys() & _ROPE_KEYS
    typed = new.keys() & _ROPE_TYPE_KEYS
    if "factor" in new and not typed and "factor" not in old:
        raise ConfigError(
            "--hf-overrides gives RoPE a factor, which does nothing without a rope_type such as "
            "'yarn' or 'linear'. Add one."
        )
    rope = dict(new) if removed or typed else old | new
    thetas = (each.get("rope_theta") for each in (new, overrides, old, settings))
    if (theta := next((each for each in thetas if each is not None), None)) is not None:
        rope["rope_theta"] = theta
    merged.pop("rope_scaling", None)
    return merged | {"rope_parameters": rope}


def _with_inner_values(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Complete each object in `overrides` with the values of the one that it overrides."""
    completed = dict(overrides)
    for key, new in overrides.items():
        old = _rope_in(settings) if key in _ROPE_KEYS else settings.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            if key in _ROPE_KEYS and new.keys() & _ROPE_TYPE_KEYS:
                old = {name: each for name, each in old.items() if name not in _ROPE_TYPE_KEYS}
            completed[key] = old | _with_inner_values(old, new)
    return completed


def _rope_in(settings: dict[str, Any]) -> Any:
    return next(filter(None, map(settings.get, _ROPE_KEYS)), {})


def read_spec(settings: dict[str, Any], source: str) -> ModelSpec:
    """`settings` is the content of a config.json, which `source` names."""
    try:
        family, head = _identify(settings)
        config = family.parse(settings)
        spec: ModelSpec = family.describe(config)
        if getattr(config, "is_causal", True) is False and not spec.encoder:
            raise UnsupportedError("is_causal is false, and this family attends only backwards")
        if spec.encoder and head == "tokens":
            head = None
        labels = config.num_labels if head == "labels" else 0
        if head == "labels" and not labels:
            raise UnsupportedError("it is a classifier, and its id2label is empty")
        return msgspec.structs.replace(spec, head=head, labels=labels)
    except (UnsupportedError, msgspec.ValidationError) as error:
        raise ConfigError(f"{source} cannot be served: {one_line(error)}.") from error


def with_quantization(
    spec: ModelSpec, settings: dict[str, Any], flag: str | None, source: str
) -> ModelSpec:
    """Add the quantization that `settings`, read from `source`, or --quantization (`flag`) sets."""
    if (stated := stated_in(settings)) is None and flag is None:
        return spec
    try:
        if not (family := FAMILIES[spec.model_type]).QUANTIZABLE:
            raise UnsupportedError("encoders and GPT-2 are not served quantized")
        manifest = manifest_of(spec)
        modules = [
            name.removesuffix(".weight")
            for name, tensor in manifest.tensors.items()
            if name.endswith(".weight") and len(tensor.shapes[0]) == 2
        ]
        matrices = manifest.matrices.values()
        quant_config = read_quant_config(stated, flag, matrices, modules, family.tensor_name)
        spec = msgspec.structs.replace(spec, quantization=quant_config)
        manifest_of(spec)  # raises if a layer's experts have two formats
        return spec
    except (UnsupportedError, PatternError) as error:
        raise ConfigError(f"{source} cannot be served: {one_line(error)}.") from error
    except msgspec.ValidationError as error:
        raise ConfigError(f"The quantization_config in {source} is wrong: {error}.") from error


def _identify(settings: dict[str, Any]) -> tuple[Family[Any], Head]:
    stated = msgspec.convert(settings, _Identity)
    model_type = stated.model_type
    architectures = stated.architectures
    known = "docs/models.md lists the families"
    if model_type != TRANSFORMERS and (family := FAMILIES.get(model_type or "")):
        if not family.heads:
            raise UnsupportedError("it is a drafter, which --speculative-config adds to its model")
        if family.multimodal and "text_config" not in settings:  # the language model, saved alone
            family = FAMILIES.get(f"{model_type}_text", family)
        heads = {_plain_class(name): head for name, head in family.heads.items()}
        for name in map(_plain_class, architectures or family.heads):
            if name in heads:
                return family, heads[name]
        known = f"The architectures of that type are {', '.join(family.heads)}"
    raise UnsupportedError(
        f"the architecture {', '.join(architectures or ['(unnamed)'])} with model_type "
        f"{model_type!r} is not known. {known}"
    )


def _plain_class(architecture: str) -> str:
    """Tools that add or strip a vision encoder often leave the class's name as it was."""
    return _GENERATES.sub("forgeneration", architecture.lower())
