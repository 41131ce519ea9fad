"""Reads the files in which sentence-transformers says how a checkpoint embeds."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from safetensors import SafetensorError, safe_open

from aioinfer.checkpoint.files import (
    convert,
    exists,
    is_inside,
    one_line,
    read_json,
    read_json_value,
)
from aioinfer.checkpoint.identity import identify
from aioinfer.checkpoint.pooling import Dense, PairTemplateSettings
from aioinfer.checkpoint.tensors import SINGLE_FILE
from aioinfer.config.fields import Count
from aioinfer.errors import ConfigError
from aioinfer.specs.messages import Pooling

MODULES = "modules.json"
BACKBONE = "sentence_bert_config.json"
_MODEL = "config_sentence_transformers.json"
_BACKBONES = (BACKBONE, "sentence_roberta_config.json", "sentence_xlm-roberta_config.json")
FILES = (MODULES, _MODEL, *_BACKBONES)

_METHODS: dict[str, Pooling] = {"cls": "cls", "mean": "mean", "lasttoken": "last"}
_OLDER_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_CHAIN = re.compile("Transformer(, LogitScore|, Pooling(, Dense)*(, Normalize)?)?")
_DENSE_ACTIVATIONS = {"torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Tanh"}
_HARMLESS_ARGUMENTS = {
    *("attn_implementation", "device_map", "dtype", "torch_dtype", "trust_remote_code"),
    *("model_max_length", "padding_side", "use_fast"),
}
_OVERRIDE = """To pool anyway, pass --pooler-config '{"pooling_type": "MEAN"}', or CLS or LAST."""


@dataclass(frozen=True, kw_only=True)
class SentenceFiles:
    method: Pooling | None = None
    """None for a cross-encoder, which has no Pooling module."""
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    lowercase: bool = False
    max_length: int | None = None
    answers: tuple[int, ...] = ()
    """The ids of "no", if any, and "yes", for a language model that is asked about each pair."""
    pair_template: PairTemplateSettings | None
    text_template: PairTemplateSettings | None = None
    activation: str | None
    """The name of the torch class that turns logits into scores."""


class _Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The module's class, without its path if it is sentence-transformers', as those move."""
        own = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if own else self.type


class _Pooling(Struct):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _Dense(Struct):
    in_features: Count
    out_features: Count
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None
    use_residual: bool = False


class _LogitScore(Struct):
    true_token_id: Annotated[int, Meta(ge=0)]
    false_token_id: Annotated[int, Meta(ge=0)] | None = None


class _Processing(Struct):
    chat_template: dict[str, Any] | None = None


class _Modality(Struct):
    method_output_name: str | None = None


class _Backbone(Struct):
    max_seq_length: Count | None = None
    do_lower_case: bool | None = None
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, _Modality] = {}
    processing_kwargs: _Processing | None = None


class _Model(Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    activation_fn: str | None = None

    @property
    def default_prompt(self) -> str:
        return (self.prompts or {}).get(self.default_prompt_name or "") or ""


def module_files(folder: Path) -> list[str]:
    """List the files that modules.json refers to, which are needed besides `FILES`."""
    modules = _modules(folder) if exists(folder / MODULES) else []
    configs = [_config_of(x) for x in modules if x.kind in ("Pooling", "Dense", "LogitScore")]
    return configs + [str(Path(x.path, SINGLE_FILE)) for x in modules if x.kind == "Dense"]


def read_sentence_files(folder: Path, method: Pooling | None) -> SentenceFiles | None:
    """Return None if there is no modules.json.

    A `method` from --pooler-config replaces the checkpoint's pooling, which is then not checked.
    """
    if not (exists(folder / MODULES) or (folder / MODULES).is_symlink()):
        return None
    modules = _modules(folder)
    _check_chain(modules, folder / MODULES)
    path = next(filter(exists, (folder / name for name in _BACKBONES)), folder / BACKBONE)
    settings = _optional(path)
    backbone = convert(settings, _Backbone, path)
    model = convert(_optional(folder / _MODEL), _Model, folder / _MODEL)
    if modules[-1].kind == "LogitScore":
        return SentenceFiles(
            answers=_answers(folder / _config_of(modules[-1])),
            pair_template=_pair_template(backbone, model),
            activation=model.activation_fn,
        )
    pools = len(modules) > 1
    pair_template = None if pools else _pair_template(backbone, model)
    if not pools and backbone.transformer_task != "sequence-classification":
        raise ConfigError(
            f"{folder / MODULES} cannot be served: it has no Pooling module, and is not a "
            "classifier. Use a checkpoint that gives one vector for a text."
        )
    text_template = _pair_template(backbone, model) if pools and method is None else None
    has_template = "message" in backbone.modality_config
    _check_arguments(settings, {"chat_template"} if has_template else set(), path)
    if method is None and not pair_template:
        _check_text(backbone, path)
        _check_model(model, has_template, folder / _MODEL)
        method = _method(folder / _config_of(modules[1])) if pools else None
    return SentenceFiles(
        method=method if pools else None,
        dense=read_dense_modules(folder),
        normalize=modules[-1].kind == "Normalize",
        lowercase=bool(backbone.do_lower_case),
        max_length=backbone.max_seq_length or _tokenizer_limit(folder),
        pair_template=pair_template,
        text_template=text_template,
        activation=model.activation_fn,
    )


def read_dense_modules(folder: Path) -> tuple[Dense, ...]:
    modules = _modules(folder) if exists(folder / MODULES) else []
    return tuple(_dense(folder / each.path) for each in modules if each.kind == "Dense")


def _answers(path: Path) -> tuple[int, ...]:
    stated = convert(read_json(path), _LogitScore, path)
    return tuple(id for id in (stated.false_token_id, stated.true_token_id) if id is not None)


def _pair_template(backbone: _Backbone, model: _Model) -> PairTemplateSettings | None:
    if "message" not in backbone.modality_config:
        return None
    options = dict((backbone.processing_kwargs or _Processing()).chat_template or {})
    options.pop("restore_suffix", None)  # truncation always keeps the template's own text
    return PairTemplateSettings(options=options, system_prompt=model.default_prompt)


def _modules(folder: Path) -> list[_Module]:
    modules = convert(read_json_value(folder / MODULES), list[_Module], folder / MODULES)
    if not all(is_inside(module.path) for module in modules):
        raise ConfigError(f"{folder / MODULES} has a path outside its own folder. Fix it.")
    return modules


def _config_of(module: _Module) -> str:
    return str(Path(module.path, "config.json"))


def _check_chain(modules: list[_Module], path: Path) -> None:
    if not _CHAIN.fullmatch(kinds := ", ".join(module.kind for module in modules)):
        raise ConfigError(
            f"{path} cannot be served: its modules are {kinds or 'none'}, and only "
            "Transformer, Pooling, Dense and Normalize are computed, in that order. Use another "
            "checkpoint, or --runner generate to serve a chat model without them."
        )
    if Path(modules[0].path) != Path():
        raise ConfigError(
            f"{path} has its Transformer in {modules[0].path}, as early sentence-transformers "
            "saved it. Save it again with a current version."
        )


def _check_arguments(settings: dict[str, Any], applied: set[str], path: Path) -> None:
    """Refuse arguments that sentence-transformers would pass to the model or the tokenizer."""
    for name, value in settings.items():
        if name.endswith(("_args", "_kwargs")) and isinstance(value, dict):
            for key in value:
                if key not in _HARMLESS_ARGUMENTS | applied and value[key] not in (None, {}):
                    raise ConfigError(
                        f"{path} cannot be served: it sets {key} in {name}, which is not applied "
                        "here and may change the result. Remove it if it does not."
                    )


def _check_text(backbone: _Backbone, path: Path) -> None:
    text = backbone.modality_config.get("text", _Modality())
    if text.method_output_name not in (None, "last_hidden_state", "logits"):
        reason = f"it pools {text.method_output_name}, not last_hidden_state"
        raise ConfigError(f"{path} cannot be served: {reason}. {_OVERRIDE}")


def _check_model(model: _Model, has_template: bool, path: Path) -> None:
    if (prompt := model.default_prompt) and not has_template:
        reason = f"it puts {prompt!r} before each text, which here is for the client to do"
    elif model.truncate_dim:
        reason = "it has a truncate_dim, which here is for the client to send as `dimensions`"
    else:
        return
    raise ConfigError(f"{path} cannot be served: {reason}. {_OVERRIDE}")


def _method(path: Path) -> Pooling:
    settings = read_json(path)
    stated = convert(settings, _Pooling, path)
    modes = [stated.pooling_mode] if isinstance(stated.pooling_mode, str) else stated.pooling_mode
    if modes is None:
        switches = {
            name.removeprefix("pooling_mode_"): value
            for name, value in settings.items()
            if name.startswith("pooling_mode_")
        }
        if wrong := [name for name, value in switches.items() if value not in (True, False, None)]:
            raise ConfigError(f"{path} has a bad value: pooling_mode_{wrong[0]} is not a boolean.")
        modes = [_OLDER_MODES.get(name, name) for name, on in switches.items() if on] or ["mean"]
    if len(modes) != 1 or modes[0] not in _METHODS:
        raise ConfigError(
            f"{path} cannot be served: it pools by {' and '.join(modes) or 'nothing'}, and only "
            f"one of {', '.join(_METHODS)} is supported. {_OVERRIDE}"
        )
    if not stated.include_prompt and modes != ["lasttoken"]:
        raise ConfigError(
            f"{path} cannot be served: include_prompt is false, and a request does not say where "
            f"its prompt ends. {_OVERRIDE}"
        )
    return _METHODS[modes[0]]


def _dense(folder: Path) -> Dense:
    path = folder / "config.json"
    file = folder / SINGLE_FILE
    stated = convert(read_json(path), _Dense, path)
    if stated.use_residual or stated.activation_function not in _DENSE_ACTIVATIONS:
        feature = "a residual" if stated.use_residual else stated.activation_function
        raise ConfigError(f"{path} cannot be served: it has {feature}, and only Tanh is applied.")
    try:
        files = {str(file): identify(file)}
        with safe_open(file, framework="pt") as stored:  # numpy has no bfloat16
            weight, *bias = (
                stored.get_tensor(f"linear.{name}").float().numpy().copy()
                for name in (("weight", "bias") if stated.bias else ("weight",))
            )
    except (SafetensorError, OSError) as error:
        raise ConfigError(
            f"{file} cannot be read ({one_line(error)}). A Dense module needs its weights as "
            "safetensors: save the checkpoint again with a current sentence-transformers."
        ) from error
    shape = stated.out_features, stated.in_features
    if weight.shape != shape or any(each.shape != shape[:1] for each in bias):
        raise ConfigError(f"{file} holds a matrix of {weight.shape}, and {path} calls for {shape}.")
    is_tanh = stated.activation_function.endswith("Tanh")
    return Dense(weight, next(iter(bias), None), is_tanh, files)


def _tokenizer_limit(folder: Path) -> int | None:
    """Read `model_max_length`, where newer sentence-transformers keep `max_seq_length`."""
    limit = _optional(folder / "tokenizer_config.json").get("model_max_length")
    return limit if isinstance(limit, int) and limit > 1 else None


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if exists(path) else {}
