"""Reads the YAML file of `--keys-file`, and reads it again whenever it changes.

Any text in the file may be a secret in the wrong place, so an error never quotes the file.
"""

import asyncio
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

import yaml

from aioinfer.checkpoint.files import read_text
from aioinfer.cli import values
from aioinfer.cli.config_file import compose_yaml
from aioinfer.cli.words import plain_name
from aioinfer.errors import ConfigError
from aioinfer.http.core.keys import KeyEntry, Keyring, digest_of

log = logging.getLogger(__name__)

_FLAG = "--keys-file"
_POLL_SECONDS = 0.5
_MAX_NAME_LENGTH = 64
_MIN_WEIGHT = 0.001
_MAX_WEIGHT = 1000
_MAX_COUNT = 10**12
_LAYOUT = "expected `keys:`, and below it a list with `- name: NAME` and `key: SECRET` for each"


class KeysFile:
    """Keeps a keyring equal to the last good version of the file."""

    def __init__(self, path: str, keyring: Keyring) -> None:
        """Raise a ConfigError if the file cannot be used, since there is no good version yet."""
        self._path = path
        self._keyring = keyring
        text = read_text(path, _FLAG)
        keyring.replace(parse_keys(text, path))
        self._seen: str | None = text
        self._applied: str | None = text

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.poll()

    async def poll(self) -> None:
        """Apply a change once two reads agree, since half of a file may lack a key's limits.

        Contents are compared, not times, so that a renamed file or a moved link is noticed too.
        """
        text: str | None = None
        try:
            text = await asyncio.to_thread(read_text, self._path, _FLAG)
            if self._is_news(text):
                self._apply(await asyncio.to_thread(parse_keys, text, self._path))
        except ConfigError as error:
            if text is not None or self._is_news(None):
                self._keyring.is_stale = True
                log.error("%s The last good keys stay in force.", error)

    def _is_news(self, text: str | None) -> bool:
        """Whether a read agrees with the one before, and is new. None stands for a failed read."""
        is_news = text == self._seen and text != self._applied
        self._seen = text
        if is_news:
            self._applied = text
        return is_news

    def _apply(self, entries: list[KeyEntry]) -> None:
        before = {key.entry.digest: key.entry for key in self._keyring}
        after = {entry.digest: entry for entry in entries}
        changes = {
            "added": [x.name for x in entries if x.digest not in before],
            "changed": [x.name for x in entries if before.get(x.digest, x) != x],
            "revoked": [x.name for x in before.values() if x.digest not in after],
        }
        self._keyring.replace(entries)
        self._keyring.is_stale = False
        told = [f"{verb} {', '.join(names)}" for verb, names in changes.items() if names]
        log.info("Read the keys in %s again: %s", self._path, "; ".join(told) or "none changed")


def parse_keys(text: str, path: str) -> list[KeyEntry]:
    if (root := compose_yaml(text, path)) is None:
        raise ConfigError(f"{_FLAG} {path} is empty. To admit nobody, write `keys: []`.")
    try:
        return _entries(root)
    except _NodeError as error:
        raise ConfigError(f"{path}, line {error.line}: {error}.") from None


class _NodeError(Exception):
    def __init__(self, node: yaml.Node, message: str) -> None:
        super().__init__(message)
        self.line = node.start_mark.line + 1


def _entries(root: yaml.Node) -> list[KeyEntry]:
    if not (isinstance(root, yaml.MappingNode) and root.value):
        raise _NodeError(root, _LAYOUT)
    for index, (name, _) in enumerate(root.value):
        if index or _field_name(name) != "keys":
            raise _NodeError(name, f"{_LAYOUT}, and nothing else. Check the indentation")
    if not isinstance(listed := root.value[0][1], yaml.SequenceNode):
        raise _NodeError(listed, f"{_LAYOUT}. To admit nobody, write `keys: []`")

    entries = []
    lines: dict[str | bytes, int] = {}
    for node in listed.value:
        entries.append(entry := _entry(node))
        for what, value in ("name", entry.name), ("key", entry.digest):
            if value in lines:
                raise _NodeError(node, f"this entry has the same {what} as line {lines[value]}")
            lines[value] = node.start_mark.line + 1
    return entries


def _entry(node: yaml.Node) -> KeyEntry:
    if not isinstance(node, yaml.MappingNode):
        raise _NodeError(node, f"{_LAYOUT}, with a space after each `:`")
    fields: dict[str, Any] = {}
    for name_node, value_node in node.value:
        if (name := _field_name(name_node)) not in _READERS:
            guesses = get_close_matches(name, _READERS, 1)
            hint = f"Did you mean `{guesses[0]}`" if guesses else f"Use {', '.join(_READERS)}"
            raise _NodeError(name_node, f"a key has no such field. {hint}")
        if name in fields:
            raise _NodeError(name_node, f"`{name}` is set for the second time. Is a `-` missing")
        try:
            fields[name] = _READERS[name](value_node)
        except ValueError as error:
            raise _NodeError(name_node, f"`{name}` {error}") from None
    digests = [fields.pop(name) for name in ("key", "sha256") if name in fields]
    if "name" not in fields or len(digests) != 1:
        raise _NodeError(node, "an entry needs a `name`, and either a `key` or a `sha256`")
    return KeyEntry(digest=digests[0], **{k.replace("-", "_"): v for k, v in fields.items()})


def _field_name(node: yaml.Node) -> str:
    return plain_name(values.tidy(node.value)) if isinstance(node, yaml.ScalarNode) else ""


def _text(node: yaml.Node) -> str:
    """A blank value is an error, or a half-written line would lift a limit."""
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError("takes a single value. Put one that starts with [ or { in quotes")
    if not node.tag.startswith("tag:yaml.org"):
        raise ValueError("starts with !, so it needs quotes")
    if node.tag.endswith(":null") or not node.value.strip():
        raise ValueError("is empty. Give it a value, or remove the line")
    return str(node.value).strip()


def _name(node: yaml.Node) -> str:
    name = values.tidy(_text(node))
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
        raise ValueError(f"must be 1 to {_MAX_NAME_LENGTH} visible characters, on one line")
    return name


def _key(node: yaml.Node) -> bytes:
    if not re.fullmatch(r"[!-~]+", secret := _text(node)):
        raise ValueError("must be ASCII, with no spaces and no typographic quotes")
    return digest_of(secret)


def _sha256(node: yaml.Node) -> bytes:
    # `sha256sum` prints a dash after the digits, for standard input.
    if not (found := re.fullmatch(r"([0-9a-fA-F]{64})(\s+-)?", values.tidy(_text(node)))):
        raise ValueError("must be the 64 hexadecimal digits of `printf %s KEY | sha256sum`")
    if (digest := bytes.fromhex(found[1])) in (digest_of(""), digest_of("\n")):
        raise ValueError("is the hash of an empty key. Was a shell variable unset")
    return digest


def _weight(node: yaml.Node) -> float:
    text = values.tidy(_text(node))
    with suppress(ValueError):
        if _MIN_WEIGHT <= (weight := values.number(text)) <= _MAX_WEIGHT:
            return weight
    raise ValueError(f"must be a number from {_MIN_WEIGHT} to {_MAX_WEIGHT}, such as 2 or 0.5")


def _count(node: yaml.Node) -> int:
    text = values.tidy(_text(node))
    if re.fullmatch(r"\d+\.\d{3}", text):  # some write 200.000 for 200000
        raise ValueError("is ambiguous. Write it with no point")
    with suppress(ValueError):
        if 0 < (count := values.integer(text)) <= _MAX_COUNT:
            return count
    raise ValueError("must be a positive whole number, such as 16 or 200k. For no limit, remove it")


def _models(node: yaml.Node) -> tuple[str, ...]:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    names = tuple(values.tidy(_text(item)) for item in items)
    if not isinstance(node, yaml.SequenceNode) and re.search(r"[,;\s]", names[0]):
        raise ValueError("takes a list, such as [chat, embedder]")
    return names


def _admin(node: yaml.Node) -> bool:
    text = _text(node)
    try:
        return values.boolean(text)
    except ValueError:
        raise ValueError("must be true or false") from None


_READERS: dict[str, Callable[[yaml.Node], object]] = {
    "name": _name,
    "key": _key,
    "sha256": _sha256,
    "weight": _weight,
    "max-concurrent-requests": _count,
    "tokens-per-minute": _count,
    "models": _models,
    "admin": _admin,
}
