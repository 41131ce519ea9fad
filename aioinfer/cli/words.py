"""Splits a command line into settings, also one that a document or a chat has typeset.

argparse cannot do this: it quotes keys in its errors, takes `-abc` after `--api-key` for a flag,
and has no dotted names.
"""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from aioinfer.cli.options import KEY_FLAG, Setting, Vocabulary
from aioinfer.cli.values import CLOSING_QUOTES, OPENING_QUOTES
from aioinfer.errors import ConfigError

_DASHES = r"\-\u2010-\u2015\u2212\ufe63\uff0d"
_HARD_SPACES = "\u00a0\u2007\u2009\u202f\u3000"  # a shell does not split at these
_FLAG = re.compile(
    rf"\s*(?P<dashes>[{_DASHES}]+)(?P<name>[A-Za-z][\w{_DASHES}]*)(?P<keys>\.[^=\s]+)?"
    r"(?:(?:=|\s+(?=\S))(?P<value>.*)|\s*)",
    re.DOTALL,
)


@dataclass
class CommandLine:
    settings: list[Setting] = field(default_factory=list)
    positionals: list[str] = field(default_factory=list)
    last_run: list[str] = field(default_factory=list)
    """The last positional arguments that stand side by side, with no flag between them."""
    open_lists: list[Setting] = field(default_factory=list)
    """The list flags whose last value may have been meant as a positional argument."""
    unknown: list[str] = field(default_factory=list)
    """A complaint about each name that is no flag."""


def plain_name(name: str) -> str:
    return re.sub(f"[_{_DASHES}]", "-", name.strip()).lstrip("-")


def read_command_line(arguments: Sequence[str], vocabulary: Vocabulary) -> CommandLine:
    return _Reader(arguments, vocabulary).read()


class _Reader:
    def __init__(self, arguments: Sequence[str], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._words = deque(piece for word in arguments for piece in self._unglue(word))
        self._line = CommandLine()

    def read(self) -> CommandLine:
        runs: list[list[str]] = [[]]
        while self._words:
            word = self._words.popleft()
            if word == "--":
                runs[-1] += self._words
                break
            if flag := _FLAG.fullmatch(word):
                self._read_flag(flag)
                runs.append([])
            elif not _is_debris(word):
                runs[-1].append(word)
        self._line.positionals = [word for run in runs for word in run]
        self._line.last_run = next(filter(None, reversed(runs)), [])
        return self._line

    def _read_flag(self, flag: re.Match[str]) -> None:
        if (name := self._name_of(flag)) is None:
            self._skip_unknown(plain_name(flag["name"]))
            return
        arity = self._vocabulary.arity(name)
        value = flag["value"]
        keys = tuple(flag["keys"].split(".")[1:]) if flag["keys"] else ()
        if re.fullmatch(r"O\d", flag["name"]):
            value = flag["name"][1]
        if arity == "switch":
            if value is None and self._words and self._words[0].lower() in ("true", "false"):
                value = self._words.popleft()
            self._line.settings.append(Setting(name, "true" if value is None else value, keys))
            return
        first = self._first_value(name) if value is None else value
        if name != KEY_FLAG:
            first = self._rejoin(first)
        others = list(self._other_values()) if arity == "many" and value is None else []
        setting = Setting(name, [first, *others] if arity == "many" else first, keys)
        self._line.settings.append(setting)
        if others:
            self._line.open_lists.append(setting)

    def _first_value(self, name: str) -> str:
        """Take a flag's first value, which may start with a dash, as a key or a number can."""
        flag = _FLAG.fullmatch(self._words[0]) if self._words else None
        if not self._words or (flag and (flag["dashes"] == "--" or self._name_of(flag))):
            raise ConfigError(
                f"--{name} needs a value. Write one that looks like a flag as --{name}=VALUE."
            )
        return self._words.popleft()

    def _other_values(self) -> Iterator[str]:
        while self._words and self._words[0] != "--" and not _FLAG.fullmatch(self._words[0]):
            if not _is_debris(word := self._words.popleft()):
                yield word

    def _rejoin(self, value: str) -> str:
        """Rejoin a value in typographic quotes, which the shell has split at its spaces."""
        if value.startswith(tuple(OPENING_QUOTES)):
            closing = tuple(CLOSING_QUOTES)
            while not value.endswith(closing) and self._words:
                if _FLAG.fullmatch(self._words[0]):
                    break
                value += f" {self._words.popleft()}"
        return value

    def _unglue(self, word: str) -> Iterator[str]:
        """Split at non-breaking spaces, but only a word that holds a flag or the command."""
        parts = re.split(f"[{_HARD_SPACES}]+", word)
        if len(parts) == 1 or not (parts[0] == "serve" or any(map(self._is_known, parts))):
            yield word
            return
        value = ""
        for part in parts:
            value = f"{value} {part}" if value else part
            if value and value.count("{") + value.count("[") <= value.count("}") + value.count("]"):
                yield value
                value = ""
        if value:
            yield value

    def _is_known(self, word: str) -> bool:
        return bool((flag := _FLAG.fullmatch(word)) and self._name_of(flag))

    def _name_of(self, flag: re.Match[str]) -> str | None:
        name = plain_name(flag["name"])
        return self._vocabulary.find("O" if re.fullmatch(r"O\d", name) else name)

    def _skip_unknown(self, name: str) -> None:
        """Report an unknown flag, and skip its values. Words near an API key are not shown."""
        follows_key = bool(self._line.settings) and self._line.settings[-1].name == KEY_FLAG
        self._line.unknown.append(
            f"The word after the value of --{KEY_FLAG} is not a flag, and is not shown in case it "
            f"is a key. {self._vocabulary.suggest(name)}"
            if follows_key
            else self._vocabulary.unknown(name)
        )
        is_near_key = follows_key or re.search("key|token", name)
        while self._words and not self._is_known(self._words[0]):
            if self._words[0].startswith("--") and not is_near_key:
                break
            self._words.popleft()


def _is_debris(word: str) -> bool:
    """Whether a word is the remains of a line continuation that had a space or a CR after it."""
    return word.isspace() or word.strip() == "\\"
