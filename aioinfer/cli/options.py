"""Each field of `Config` as a flag: its name, how many values it takes, and what they mean."""

import difflib
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import inspect

from aioinfer.cli import values, vllm_flags
from aioinfer.cli.vllm_flags import Arity
from aioinfer.config.server import Config

KEY_FLAG = "api-key"
ADAPTERS_FLAG = "lora-modules"
MODELS_KEY = "models"
"""In a config file only. Its value is a list of settings for each model."""
_DEVICES_FLAG = "devices"
_MIN_ABBREVIATION = 4


@dataclass(frozen=True)
class Setting:
    """A flag as it was given, on the command line or in a file."""

    name: str
    """The flag's full name, without dashes. The name may be one of vLLM's, or start with `no-`."""
    value: Any
    """The value as text or a list of texts. A file may also give None or a mapping."""
    keys: tuple[str, ...] = ()
    """Where in a JSON object the value goes, as in `--hf-overrides.a.b`."""
    place: str = ""
    """The file and line, to start a message with."""


class Option:
    def __init__(self, field: msgspec.structs.FieldInfo) -> None:
        meta = typing.get_args(field.type)[-1]
        self.field = field.name
        self.name = field.name.replace("_", "-")
        self.default = field.default
        self.description: str = meta.description
        self.group: str = meta.extra["group"]
        self.short: str | None = meta.extra["short"]
        self._type = field.type
        kind = inspect.type_info(field.type)
        while isinstance(kind, inspect.Metadata | inspect.UnionType):  # unwrap `X | None`
            kind = kind.type if isinstance(kind, inspect.Metadata) else kind.types[0]
        self.kind = kind

    @property
    def arity(self) -> Arity:
        if isinstance(self.kind, inspect.BoolType):
            return "switch"
        is_list = isinstance(self.kind, inspect.VarTupleType) and self.name != _DEVICES_FLAG
        return "many" if is_list else "one"

    @property
    def takes_json(self) -> bool:
        return isinstance(self.kind, inspect.DictType | inspect.StructType)

    @property
    def guards(self) -> bool:
        """Whether the flag restricts access, so that a blank value must be an error."""
        return self.group == "access" or self.name == "lora-root"

    def convert(self, given: Any) -> Any:
        """Read the flag's value. A ValueError continues "--flag ", and never quotes an API key."""
        value = self._read(given)
        if isinstance(value, int | float):
            try:
                return msgspec.convert(value, self._type)
            except msgspec.ValidationError as error:
                bound = re.sub(r".*` ", "", str(error))
                raise ValueError(f"must be {bound}, and is {given!r}") from None
        return value

    def _read(self, given: Any) -> Any:
        if self.name == KEY_FLAG:
            return values.keys(given)
        if self.name == ADAPTERS_FLAG:
            return values.adapters(given)
        if self.name == _DEVICES_FLAG:
            return _device_numbers(given)
        if self.name == "limit-mm-per-prompt":
            return values.counts(given)
        if self.arity == "many":
            return values.names(given)
        if self.takes_json:
            return values.json_object(given)
        if self.arity == "switch":
            return values.boolean(given)
        text = values.tidy(values.single(given))
        meant = vllm_flags.SYNONYMS.get(self.name, {}).get(text.lower(), text)
        # An unset variable in `--ssl-certfile "$CERT"` must not turn TLS off.
        if self.default is None and (meant == "None" or (not meant and not self.guards)):
            return None
        match self.kind:
            case inspect.IntType():
                return values.integer(meant)
            case inspect.FloatType():
                return values.number(meant)
            case inspect.LiteralType(values=choices):
                return values.choice(meant, choices)
        if not meant and self.name != "host":  # an empty host means every interface
            raise ValueError("is empty")
        return given if self.name == "chat-template" and "{" in given else meant


class Vocabulary:
    """Every name that is understood: our own, and those of vLLM."""

    def __init__(self, extras: Mapping[str, Arity]) -> None:
        self.options = {option.name: option for option in all_options()}
        self.foreign = {flag.name: flag for flag in vllm_flags.foreign_flags()}
        self._arities: dict[str, Arity] = {
            "task": "one",
            **{name: flag.arity for name, flag in self.foreign.items()},
            **{name: self._arity_of(alias) for name, alias in vllm_flags.ALIASES.items()},
            **{name: option.arity for name, option in self.options.items()},
        }
        switches = [name for name, arity in self._arities.items() if arity == "switch"]
        self._arities |= {f"no-{name}": "switch" for name in switches}
        self._arities |= extras
        self._opposites: dict[str, str] = {}
        for name in switches:
            if (opposite := _opposite(name)) not in self._arities:
                self._opposites |= {opposite: f"no-{name}", f"no-{opposite}": name}
        self._shorts = {"h": "help", "i": "input-file", "o": "output-file", **vllm_flags.SHORTS}
        self._shorts |= {each.short[1:]: name for name, each in self.options.items() if each.short}

    def arity(self, name: str) -> Arity:
        return self._arities[name]

    def find(self, name: str) -> str | None:
        """Return a flag's full name. As in vLLM, a prefix of exactly one name stands for it.

        Flags that work come first, so that learning more of vLLM's spoils no abbreviation.
        `disable-x` is found as `no-enable-x`, and `enable-x` as `no-disable-x`.
        """
        if name in self._arities:
            return name
        if name in self._shorts:
            return self._shorts[name]
        if name in self._opposites:
            return self._opposites[name]
        longer = sorted(each for each in self._arities if each.startswith(name))
        longer = longer or sorted(
            meant for each, meant in self._opposites.items() if each.startswith(name)
        )
        if not longer or len(name) < _MIN_ABBREVIATION:
            return None
        if working := [each for each in longer if each.removeprefix("no-") not in self.foreign]:
            return working[0] if len(working) == 1 else None
        return longer[0] if longer[-1].startswith(longer[0]) else None

    def suggest(self, name: str) -> str:
        """Suggest the flags that are closest to the unknown `name`, in a sentence."""
        close = [each for each in self.options if name and each.startswith(name)][:3]
        known = [*self._arities, *self._opposites]
        close = close or difflib.get_close_matches(name.lower(), known, 1, cutoff=0.7)
        return f"Did you mean --{' or --'.join(close)}?" if close else "See --help."

    def unknown(self, name: str) -> str:
        if re.match("api-?key.", name):  # a key that has lost the space before it
            name = f"{KEY_FLAG}..."
        return f"There is no flag --{name}. {self.suggest(name)}"

    def _arity_of(self, alias: vllm_flags.Alias) -> Arity:
        return self.options[alias.name].arity


def _device_numbers(given: Any) -> tuple[int, ...]:
    """Read `0,1`, `[0, 1]` or a file's list."""
    text = ",".join(map(values.single, given if isinstance(given, list) else [given]))
    words = re.findall(r"[^\s,\[\]]+", values.tidy(text))
    if not (words and all(re.fullmatch("[0-9]{1,3}", word) for word in words)):
        raise ValueError(f"takes the numbers of GPUs, such as 0,1, and is {text[:200]!r}")
    return tuple(map(int, words))


def _opposite(name: str) -> str:
    """vLLM pairs every `enable-x` with a `disable-x`. Any other name is returned as it is."""
    first, dash, rest = name.partition("-")
    return {"enable": "disable", "disable": "enable"}.get(first, first) + dash + rest


def all_options() -> list[Option]:
    """List every flag by group. Some groups have settings of both the model and the server."""
    options = [Option(field) for field in msgspec.structs.fields(Config)]
    groups = [option.group for option in options]
    return sorted(options, key=lambda option: groups.index(option.group))
