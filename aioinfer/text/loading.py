"""Reads a tokenizer and its chat template, and checks them against the model."""

import json
import logging
import os
from contextlib import suppress
from functools import partial
from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import Any

import jinja2
import orjson
from tokenizers import AddedToken, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Backend

from aioinfer.checkpoint.files import (
    VOCABULARIES,
    decode,
    exists,
    expand,
    one_line,
    read_json,
    read_start,
    read_text,
)
from aioinfer.config.model import ModelConfig
from aioinfer.errors import ConfigError
from aioinfer.text.detection import detect
from aioinfer.text.tekken import ROLES, TEKKEN_FILE, VERSIONS, Tekken
from aioinfer.text.templates import DEEPSEEK_ENCODERS, deepseek_template, mistral_template
from aioinfer.text.tokenizer import Tokenizer
from aioinfer.text.vocabularies import (
    KIMI_CLASS,
    TIKTOKEN_FILE,
    convert_kimi,
    is_taken_for_sentencepiece,
    restore_pattern,
)

log = logging.getLogger(__name__)

_TOKENIZER_FILE = "tokenizer.json"
_TEMPLATE_FILE = "chat_template.jinja"
_OLD_TEMPLATE_FILE = "chat_template.json"
_CONVERTERS = {
    "sentencepiece": "sentencepiece",
    "google.protobuf": "protobuf",
    "tiktoken": "tiktoken",
}
"""The modules with which transformers reads a `.model` file, and their packages."""


def load_tokenizer(config: ModelConfig, folder: Path, vocab_size: int) -> Tokenizer:
    template = None if config.chat_template is None else _given_template(config.chat_template)
    settings = _optional_json(folder / "tokenizer_config.json")
    is_tekken = os.path.lexists(folder / TEKKEN_FILE) and not exists(folder / _TOKENIZER_FILE)
    tekken = Tekken.read(folder / TEKKEN_FILE) if is_tekken else None
    if any(os.path.lexists(folder / name) for name in VOCABULARIES):
        pretrained = _read_pretrained(folder, settings, tekken, config.trust_remote_code)
        _check_size(pretrained.backend_tokenizer, folder, vocab_size)
    elif config.load_format == "dummy" and config.tokenizer is None:
        pretrained = _stand_in(vocab_size)
    else:
        raise ConfigError(
            f"{config.tokenizer or config.model} has no tokenizer: none of "
            f"{', '.join(VOCABULARIES)}. Name one with --tokenizer."
        )
    pretrained.chat_template = _own_template(folder, pretrained.chat_template)
    if template is not None:
        pretrained.chat_template = template
    elif own := pretrained.chat_template:
        for name, text in (own if isinstance(own, dict) else {"default": own}).items():
            source = f"The {name} chat template in {folder}"
            _compile(text, source, "Fix it, or give another with --chat-template.")
    else:
        pretrained.chat_template = _built_in_template(config, folder, tekken)
    adds_eos = settings.get("add_eos_token") is True
    return Tokenizer(pretrained, adds_eos, *detect(pretrained, config))


def _own_template(folder: Path, loaded: Any) -> Any:
    """The checkpoint's template, or its templates by name. `loaded` is what transformers found."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if os.path.lexists(folder / _TEMPLATE_FILE):
        paths = {"default": folder / _TEMPLATE_FILE, **paths}
    # The files are read again, since transformers would put a byte order mark into every prompt.
    if texts := {name: decode(read_start(path), path) for name, path in paths.items()}:
        return texts["default"] if texts.keys() == {"default"} else texts
    return loaded or _optional_json(folder / _OLD_TEMPLATE_FILE).get("chat_template")


def _built_in_template(config: ModelConfig, folder: Path, tekken: Tekken | None) -> str | None:
    """Return our template for a checkpoint whose publisher renders chats with Python code."""
    model_type = _optional_json(folder / "config.json").get("model_type")
    for name in (config.tokenizer_mode, model_type):
        if name in DEEPSEEK_ENCODERS:
            log.info("The checkpoint has no chat template, so the built-in %s is used.", name)
            return deepseek_template(name)
    if not os.path.lexists(folder / TEKKEN_FILE):
        return None
    tekken = tekken or Tekken.read(folder / TEKKEN_FILE)
    if tekken.version not in VERSIONS:
        log.warning("No chat template is built in for version %d of Mistral's.", tekken.version)
        return None
    log.info("The checkpoint has no chat template, so Mistral's v%d is used.", tekken.version)
    return mistral_template(tekken)


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if os.path.lexists(path) else {}


def _read_pretrained(
    folder: Path, settings: dict[str, Any], tekken: Tekken | None, trust_remote_code: bool
) -> Any:
    model_settings = _optional_json(folder / "config.json")
    try:
        if tekken:
            return _from_tekken(folder, settings, tekken)
        pretrained = _from_pretrained(folder, settings, model_settings, trust_remote_code)
    except ConfigError:
        raise
    except Exception as error:  # the loaders raise every type there is, `Exception` included
        raise _load_error(folder, error) from error
    if not hasattr(pretrained, "backend_tokenizer"):
        raise ConfigError(
            f"The tokenizer in {folder} is a {type(pretrained).__name__}, which is not built on "
            "the `tokenizers` library. Use a copy of the model that has a tokenizer.json."
        )
    restore_pattern(pretrained.backend_tokenizer, str(model_settings.get("model_type")))
    return pretrained


def _from_tekken(folder: Path, settings: dict[str, Any], tekken: Tekken) -> Any:
    from transformers import PreTrainedTokenizerFast

    special = set(tekken.special_texts)
    roles: dict[str, Any] = {
        role: text for role, text in ROLES.items() if text in special and role not in settings
    }
    return PreTrainedTokenizerFast.from_pretrained(
        folder, local_files_only=True, tokenizer_object=tekken.backend(), vocab_file="", **roles
    )


def _from_pretrained(
    folder: Path, settings: dict[str, Any], model_settings: dict[str, Any], trust_remote_code: bool
) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    as_stored = partial(PreTrainedTokenizerFast.from_pretrained, folder, local_files_only=True)
    has_json = exists(folder / _TOKENIZER_FILE)
    try:
        if settings.get("tokenizer_class") == KIMI_CLASS:
            if has_json:
                return as_stored()
            backend = convert_kimi(
                folder / TIKTOKEN_FILE, settings.get("added_tokens_decoder") or {}
            )
            return as_stored(tokenizer_object=backend, vocab_file="")  # skips a conversion
        pretrained = AutoTokenizer.from_pretrained(
            folder,
            config=_model_config(model_settings),
            trust_remote_code=trust_remote_code,
            local_files_only=True,
            mistral_format=False,  # mistral-common's tokenizer is not built on `tokenizers`
        )
        return as_stored() if is_taken_for_sentencepiece(pretrained) else pretrained
    except (UnicodeDecodeError, json.JSONDecodeError):  # transformers opens only plain UTF-8
        if not has_json:
            raise
        return _from_tokenizer_json(folder, settings, _model_config(model_settings))


def _from_tokenizer_json(folder: Path, settings: dict[str, Any], model_config: Any) -> Any:
    """Build the tokenizer from files that have a byte order mark or are UTF-16.

    A broken file also leads here, and `read_json` then names it, which transformers does not.
    """
    from transformers import TOKENIZER_MAPPING, PreTrainedTokenizerFast

    backend = Backend.from_str(json.dumps(read_json(folder / _TOKENIZER_FILE)))
    stated = _optional_json(folder / "special_tokens_map.json") | settings
    if not any(name.endswith("_token") for name in stated):  # GPT-2 and BERT rely on their class
        kind: Any = TOKENIZER_MAPPING.get(type(model_config), None) or PreTrainedTokenizerFast
        stated = {name: each.default for name, each in signature(kind).parameters.items()}
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in stated.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    added = {
        id: AddedToken(text)
        for text, id in _optional_json(folder / "added_tokens.json").items()
        if backend.token_to_id(text) is None
    }
    for id, token in (settings.get("added_tokens_decoder") or {}).items():
        added[int(id)] = AddedToken(**token)
    log.warning(
        "transformers cannot open the tokenizer's files in %s, since one is not plain UTF-8. The "
        "tokenizer is therefore tokenizer.json as it is stored, with no model's own adjustments.",
        folder,
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        added_tokens_decoder=added,
        chat_template=settings.get("chat_template"),
        **special_tokens,
    )


def _load_error(folder: Path, error: Exception) -> ConfigError:
    _optional_json(folder / _TOKENIZER_FILE)  # raises a better error if that file is the cause
    reason = one_line(error)
    if "trust_remote_code" in reason:
        reason = "it runs its own Python code. If you trust that, add --trust-remote-code"
    elif missing := _missing_converters(folder):
        reason = f"it has no tokenizer.json. To convert it, run `pip install {missing}`"
    return ConfigError(f"The tokenizer in {folder} cannot be loaded: {reason}.")


def _missing_converters(folder: Path) -> str:
    if exists(folder / _TOKENIZER_FILE) or not any(folder.glob("*.model")):
        return ""
    return " ".join(package for module, package in _CONVERTERS.items() if not _imports(module))


def _imports(module: str) -> bool:
    try:
        import_module(module)
    except ImportError:
        return False
    return True


def _model_config(settings: dict[str, Any]) -> Any:
    """Build a config with only the keys that choose the tokenizer's class.

    The rest of config.json may be invalid until --hf-overrides is applied.
    """
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    model_type = str(settings.get("model_type"))
    kind = CONFIG_MAPPING[model_type] if model_type in CONFIG_MAPPING else PreTrainedConfig  # noqa: SIM401
    model_config = kind()
    for name in settings.keys() & {"_name_or_path", "model_name", "tokenizer_class"}:
        setattr(model_config, name, settings[name])
    return model_config


def _check_size(backend: Backend, folder: Path, vocab_size: int) -> None:
    if (size := backend.get_vocab_size(with_added_tokens=False)) > vocab_size:
        raise ConfigError(
            f"The tokenizer in {folder} has {size:,} tokens and the model only {vocab_size:,}, so "
            "they do not belong together. Name the model's own with --tokenizer."
        )
    # Fine-tuning often adds a padding token without a row of weights, and no prompt holds it.
    added = sorted(backend.get_added_tokens_decoder().items())
    if beyond := [token.content for id, token in added if id >= vocab_size]:
        log.warning(
            "The tokenizer has %d added token(s) past the model's %d, starting with %r. A prompt "
            "that holds one cannot be served.",
            len(beyond),
            vocab_size,
            beyond[0],
        )


def _given_template(value: str) -> str:
    if _is_jinja(value) and not exists(expand(value)):
        _compile(value, "The template given as --chat-template", "Fix it.")
        return value
    text = read_text(value, "--chat-template")
    with suppress(ValueError, LookupError, TypeError):  # as in tokenizer_config.json
        text = str(orjson.loads(text)["chat_template"])
    if not _is_jinja(text):
        raise ConfigError(f"--chat-template {value} is not a template: it has no {{{{ or {{%.")
    _compile(text, value, "Fix it.")
    return text


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _compile(template: object, source: str, advice: str) -> None:
    """Compile a template as transformers does, which caches it for the first request."""
    from transformers.utils.chat_template_utils import render_jinja_template

    if not isinstance(template, str):
        raise ConfigError(f"{source} is not text. {advice}")
    try:
        render_jinja_template(conversations=[], chat_template=template)
    except jinja2.TemplateSyntaxError as error:
        reason = (error.message or "this is not valid Jinja").rstrip(".")
        raise ConfigError(f"{source}, line {error.lineno}: {reason}. {advice}") from None


def _stand_in(vocab_size: int) -> Any:
    """Make a tokenizer for dummy weights: the 256 bytes, then tokens that spell their own id."""
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*alphabet, *(f"<{id}>" for id in range(len(alphabet), vocab_size))]
    backend = Backend(models.BPE({token: id for id, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)
