"""The command line, generated from `Config`."""

import argparse
import difflib
import re
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import msgspec
from msgspec import inspect

from aioinfer import __version__
from aioinfer.config import DEFAULT_MODEL, Config
from aioinfer.errors import ConfigError

_COMMANDS = ("serve", "doctor")
_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212"  # what word processors and chats make of -
_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


@dataclass(frozen=True)
class Invocation:
    command: str
    config: Config
    notices: list[str]
    json: bool


@dataclass(frozen=True)
class Flag:
    """One field of `Config`."""

    field: msgspec.structs.FieldInfo

    @property
    def name(self) -> str:
        return "--" + self.field.name.replace("_", "-")

    @property
    def meta(self) -> msgspec.Meta:
        meta: msgspec.Meta = typing.get_args(self.field.type)[-1]
        return meta

    @property
    def kind(self) -> inspect.Type:
        """Without its None."""
        kind = inspect.type_info(self.field.type)
        while isinstance(kind, inspect.Metadata | inspect.UnionType):
            kind = kind.type if isinstance(kind, inspect.Metadata) else kind.types[0]
        return kind

    @property
    def help(self) -> str:
        text, default = self.meta.description or "", self.field.default
        if isinstance(self.kind, inspect.LiteralType):
            text += f" One of {', '.join(map(str, self.kind.values))}."
        return (
            text
            if default is None or default is False or default == ()
            else f"{text} Default: {default}."
        )

    def convert(self, value: Any) -> Any:
        plain = value
        if self.field.name == "max_model_len" and str(value) in ("auto", "-1"):
            return None
        if isinstance(self.kind, inspect.IntType) and (
            size := re.fullmatch(r"(\d{1,18}(?:\.\d+)?)([kmgKMG])", str(value))
        ):
            plain = round(float(size[1]) * _MULTIPLES[size[2]])
        try:
            return msgspec.convert(plain, self.field.type, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            reason = str(error).replace("`", "").replace(" | null", "").removesuffix(", got str")
            if isinstance(self.kind, inspect.LiteralType):
                reason = f"Use one of {', '.join(map(str, self.kind.values))}"
            raise ConfigError(f"{self.name} cannot be {value!r}. {reason}.") from None


def all_flags() -> list[Flag]:
    return [Flag(field) for field in msgspec.structs.fields(Config)]


def parse(arguments: Sequence[str]) -> Invocation:
    words = [_respell(word) for word in arguments if word.strip()]
    command = words.pop(0) if words and words[0] in _COMMANDS else "serve"
    parser = _parser(command)
    namespace, unknown = parser.parse_known_args(words)
    _refuse_unknown(unknown, parser)
    given = vars(namespace)
    if (
        "positional" in given
        and given.setdefault("model", given["positional"]) != given["positional"]
    ):
        raise ConfigError(f"Two models are named: {given['positional']!r} and {given['model']!r}.")

    values = {
        f.field.name: f.convert(given[f.field.name]) for f in all_flags() if f.field.name in given
    }
    notices = [] if "model" in values else [f"No model was named, so this serves {DEFAULT_MODEL}"]
    return Invocation(command, Config(**values), notices, given.get("json", False))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message[0].upper()}{message[1:]}. See --help.")


def _parser(command: str) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="aioinfer",
        usage="aioinfer [serve | doctor] [MODEL] [flags]",
        description="Serve a model through OpenAI's API. `doctor` checks that this machine can.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("positional", nargs="?", metavar="MODEL", help="The same as --model.")
    parser.add_argument("--version", action="version", version=f"aioinfer {__version__}")
    if command == "doctor":
        parser.add_argument("--json", action="store_true", help="Print the findings as JSON.")
    groups: dict[str, Any] = {}
    for flag in all_flags():
        extra = flag.meta.extra or {}
        if extra["group"] not in groups:
            groups[extra["group"]] = parser.add_argument_group(extra["group"])
        how: dict[str, Any] = {"metavar": "X"}
        if isinstance(flag.kind, inspect.BoolType):
            how = {"action": argparse.BooleanOptionalAction}
        elif isinstance(flag.kind, inspect.VarTupleType):
            how["nargs"] = "+"
        names = filter(None, (flag.name, extra["short"]))
        groups[extra["group"]].add_argument(*names, help=flag.help.replace("%", "%%"), **how)
    return parser


def _respell(word: str) -> str:
    """Flags as they come back from a document: typographic dashes, and underscores."""
    match = re.fullmatch(rf"\s*([-{_DASHES}]+)([A-Za-z][-\w{_DASHES}]*)(=.*)?\s*", word, re.DOTALL)
    if match is None:
        return word
    name = re.sub(f"[_{_DASHES}]", "-", match[2])
    return f"{'-' if len(name) <= 2 else '--'}{name}{match[3] or ''}"


def _refuse_unknown(words: list[str], parser: argparse.ArgumentParser) -> None:
    if not words:
        return
    name = words[0].partition("=")[0]
    if not name.startswith("-"):
        raise ConfigError(f"{name!r} follows no flag, and a model is already named. See --help.")
    close = difflib.get_close_matches(name, parser._option_string_actions, 1)
    raise ConfigError(
        f"There is no flag {name}. " + (f"Did you mean {close[0]}?" if close else "See --help.")
    )
