"""Decides from a checkpoint's files and the flags which head is served, and how it pools."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from aioinfer.checkpoint.files import convert, one_line
from aioinfer.checkpoint.pooling import Activation, Dense, PairTemplateSettings, Pooler
from aioinfer.checkpoint.sentence_files import SentenceFiles, read_sentence_files
from aioinfer.config.model import ModelConfig
from aioinfer.config.pooler import PoolerConfig
from aioinfer.errors import ConfigError
from aioinfer.models.network import Head, ModelSpec
from aioinfer.models.registry import FAMILIES

log = logging.getLogger(__name__)


class _CrossEncoder(Struct):
    activation_fn: str | None = None


class _Classifier(Struct):
    id2label: dict[int, str | int | float | bool] | None = None
    pad_token_id: int | None = None
    problem_type: (
        Literal["regression", "single_label_classification", "multi_label_classification"] | None
    ) = None
    sentence_transformers: _CrossEncoder | None = None
    sbert_ce_default_activation_function: str | None = None


class _Answers(Struct):
    """vLLM's settings for a language model that reranks."""

    classifier_from_token: Annotated[tuple[str, ...], Meta(max_length=2)] | None = None


def settle_purpose(
    config: ModelConfig, spec: ModelSpec, settings: dict[str, Any], folder: Path, source: str
) -> tuple[ModelSpec, Pooler]:
    """Choose the head and the pooler. `settings` is the content of the config.json at `source`."""
    flag = config.pooler_config or PoolerConfig()
    files = None if config.runner == "generate" else read_sentence_files(folder, flag.method)
    answers: tuple[str | int, ...] | None = convert(
        settings, _Answers, source
    ).classifier_from_token
    if answers and not spec.encoder:
        head: Head = "tokens"
    else:
        head = _head(config, spec, embeds=bool(files and files.method), source=source)
    length = files.max_length if files else None
    spec = msgspec.structs.replace(
        spec,
        head=head,
        labels=spec.labels if head == "labels" else 0,
        tied_head=spec.tied_head and head == "tokens",
        default_length=length if length and length < spec.max_length else spec.default_length,
    )
    pooler = Pooler(
        method=flag.method or FAMILIES[spec.model_type].pooling(spec),
        lowercase=bool(files and files.lowercase),
        pair_template=_pair_template(config, files, head),
        text_template=files.text_template if files and head is None else None,
    )
    if head == "tokens":
        # Nothing in Qwen3-Reranker's first files sets it apart from a chat model of its family.
        is_qwen3 = spec.model_type == "qwen3"
        answers = answers or (files and files.answers) or (("no", "yes") if is_qwen3 else ())
        activation: Activation = (
            "sigmoid" if answers and flag.use_activation is not False else "identity"
        )
        if files and files.answers and flag.use_activation is None:
            activation = _activation(_classifier(settings, source), files, 1, source)
        pooler = replace(pooler, answers=answers, qwen3_prompt=is_qwen3, activation=activation)
    if head == "labels":
        stated = _classifier(settings, source)
        raw = flag.use_activation is False
        return spec, replace(
            pooler,
            normalize=False,
            labels=_labels(stated, spec.labels, source),
            activation="identity" if raw else _activation(stated, files, spec.labels, source),
            padding=None if spec.encoder else stated.pad_token_id,
        )
    if files and files.method:
        _check_widths(spec.hidden_size, files.dense, folder)
        pooler = replace(pooler, method=files.method, dense=files.dense, normalize=files.normalize)
        if not spec.encoder and "auto_map" in settings and "is_causal" not in settings:
            log.warning(
                "This embedder has code of its own, which is not run. If that attends in both "
                """directions, pass --hf-overrides '{"is_causal": false}'."""
            )
    return spec, pooler if flag.normalize is None else replace(pooler, normalize=flag.normalize)


def _head(config: ModelConfig, spec: ModelSpec, embeds: bool, source: str) -> Head:
    if config.runner == "generate":
        if spec.head == "tokens" or (spec.head is None and spec.tied_head and not spec.encoder):
            return "tokens"
        kind = "an encoder" if spec.encoder else "a classifier" if spec.head else "a bare backbone"
        raise ConfigError(
            f"{source} describes {kind}, which cannot generate text. Remove --runner generate "
            "(or --task generate), or name a chat model."
        )
    if config.convert == "classify":
        if spec.head == "labels":
            return "labels"
        raise ConfigError(
            f"{source} describes a model with no classification head, and none is made from "
            "another. Name a ...ForSequenceClassification checkpoint, or remove --convert "
            "(or --task)."
        )
    if embeds or config.convert == "embed":
        return None
    return None if config.runner == "pooling" and spec.head == "tokens" else spec.head


def _pair_template(
    config: ModelConfig, files: SentenceFiles | None, head: Head
) -> PairTemplateSettings | None:
    """Use a reranker's template only if its files ask for it, as many inherit a chat model's."""
    declared = files.pair_template if files else None
    if config.chat_template is None or head is None:
        return declared
    if declared is None:
        return PairTemplateSettings(is_from_flag=True, must_name_roles=head == "tokens")
    options = {name: x for name, x in declared.options.items() if name != "chat_template"}
    return replace(declared, options=options)  # that option picks one of the checkpoint's own


def _check_widths(width: int, layers: tuple[Dense, ...], folder: Path) -> None:
    for layer in layers:
        outputs, inputs = layer.weight.shape
        if inputs != width:
            raise ConfigError(
                f"{folder} cannot be served: a Dense module takes {inputs} values, not {width}."
            )
        width = outputs


def _classifier(settings: dict[str, Any], source: str) -> _Classifier:
    try:
        return msgspec.convert(settings, _Classifier, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{source} cannot be served: {one_line(error)}.") from error


def _labels(stated: _Classifier, count: int, source: str) -> tuple[str, ...]:
    if not stated.id2label or len(stated.id2label) != count:  # `num_labels` then overrules it
        return tuple(f"LABEL_{number}" for number in range(count))
    if stated.id2label.keys() != {*range(count)}:
        raise ConfigError(f"{source} cannot be served: id2label must count from 0 to {count - 1}.")
    return tuple(str(stated.id2label[number]) for number in range(count))


def _activation(
    stated: _Classifier, files: SentenceFiles | None, labels: int, source: str
) -> Activation:
    """Choose a classifier's activation. As in vLLM, `problem_type` wins over a named function."""
    usual: Activation = "softmax" if labels > 1 else "sigmoid"
    match stated.problem_type:
        case "regression":
            return "identity"
        case "multi_label_classification":
            return "sigmoid"
        case "single_label_classification":
            return usual
    name = (
        (files.activation if files else None)
        or (stated.sentence_transformers or _CrossEncoder()).activation_fn
        or stated.sbert_ce_default_activation_function
    )
    if not name:
        return usual
    known: dict[str, Activation] = {"Identity": "identity", "Sigmoid": "sigmoid", "Softmax": usual}
    if name.startswith("torch.") and (activation := known.get(name.rpartition(".")[2])):
        return activation
    raise ConfigError(
        f"{source} cannot be served: its scores go through {name}, which is not torch's "
        f"""{", ".join(known)}. For logits, pass --pooler-config '{{"use_activation": false}}'."""
    )
