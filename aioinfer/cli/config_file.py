"""Reads the YAML file of `--config` into settings.

YAML's own typing would turn the name `1.10` into 1.1 and `no` into False, so this reads its nodes
and leaves each value as text for the flag to interpret.
"""

import re
from contextlib import suppress
from typing import Any

import orjson
import yaml

from aioinfer.checkpoint.files import read_text
from aioinfer.cli import values
from aioinfer.cli.options import ADAPTERS_FLAG, MODELS_KEY, Setting, Vocabulary
from aioinfer.cli.words import plain_name
from aioinfer.errors import ConfigError

_TAG = "tag:yaml.org,2002:"
_PASTED_SPACES = re.compile(r"(?m)^[ \xa0]+|(?<=[:-])\xa0+")


def read_config_file(path: str, vocabulary: Vocabulary) -> list[Setting]:
    text = read_text(path, "--config")
    if not text.strip():  # after a failed copy, the server would start without its API keys
        raise ConfigError(f"--config {path} is empty.")
    try:
        return _File(path, vocabulary).settings(compose_yaml(text, path))
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply.") from None


def compose_yaml(text: str, path: str) -> yaml.Node | None:
    """Return a file's root node, or None if it has none."""
    text = _PASTED_SPACES.sub(lambda found: " " * len(found[0]), text)
    try:
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
        return root
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{path}, {_explain(error)}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}, line {line}: remove the control character.") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply.") from None


def _explain(error: yaml.MarkedYAMLError) -> str:
    """Describe a YAML error without quoting its line, which may hold an API key."""
    problem = ", ".join(filter(None, (error.context, error.problem)))
    problem = re.sub(r" '[^'<]{3,}'", "", problem)
    if r"'\t'" in problem:
        problem = "it has a tab where only spaces are allowed"
    elif "'`'" in problem:
        problem = "it has a backtick. Remove the ``` lines of a pasted block, or quote the value"
    lines = sorted({mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark})
    return f"line {' to '.join(map(str, lines))}: this is not valid YAML: {problem}"


class _File:
    def __init__(self, path: str, vocabulary: Vocabulary) -> None:
        self._path = path
        self._vocabulary = vocabulary

    def settings(self, root: yaml.Node | None, is_model: bool = False) -> list[Setting]:
        if root is None or root.tag == f"{_TAG}null":
            return []
        if not isinstance(root, yaml.MappingNode):
            raise self._error(root, "expected lines such as `port: 8000`, with a space after `:`.")
        settings: dict[object, Setting] = {}
        for key, node in root.value:
            spelt, *keys = values.tidy(self._text(key)).split(".")
            is_list = plain_name(spelt) == MODELS_KEY and not (keys or is_model)
            name = MODELS_KEY if is_list else self._vocabulary.find(plain_name(spelt))
            if name is None:
                raise self._error(key, self._vocabulary.unknown(plain_name(spelt)))
            if (identity := (name.removeprefix("no-"), *keys)) in settings:
                raise self._error(key, f"{name} is set for the second time. Remove one of the two.")
            read = {ADAPTERS_FLAG: self._adapters, MODELS_KEY: self._models}.get(name, self._value)
            settings[identity] = Setting(name, read(node), tuple(keys), self._place(key))
        return list(settings.values())

    def _models(self, node: yaml.Node) -> Any:
        """Read each model's settings. A model that needs no flags may be given by name alone."""
        if not (isinstance(node, yaml.SequenceNode) and node.value):
            raise self._error(node, "`models` takes a list, with a line `- model: NAME` for each.")
        models = []
        for item in node.value:
            if isinstance(item, yaml.ScalarNode):
                settings = [Setting("model", self._value(item), place=self._place(item))]
            else:
                settings = self.settings(item, is_model=True)
            if not any(each.name == "model" and each.value for each in settings):
                raise self._error(item, "this entry of `models` has no `model`.")
            models.append(settings)
        return models

    def _value(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == f"{_TAG}null" else self._text(node)
        if isinstance(node, yaml.SequenceNode) and all(each.id == "scalar" for each in node.value):
            return [self._text(each) for each in node.value]
        return self._data(node, set())

    def _adapters(self, node: yaml.Node) -> Any:
        """Read --lora-modules with every value as text, so that an adapter may be named 1.10."""
        if isinstance(node, yaml.ScalarNode):
            return self._value(node)
        return [
            self._texts(item) if isinstance(item, yaml.MappingNode) else self._text(item)
            for item in (node.value if isinstance(node, yaml.SequenceNode) else [node])
        ]

    def _texts(self, node: yaml.MappingNode) -> dict[str, str | None]:
        texts: dict[str, str | None] = {}
        for key, value in node.value:
            if (name := values.tidy(self._text(key))) in texts:
                raise self._error(key, f"{name} is set for the second time. Is a `-` missing?")
            texts[name] = None if value.tag == f"{_TAG}null" else values.tidy(self._text(value))
        return texts

    def _data(self, node: yaml.Node, seen: set[yaml.Node]) -> Any:
        """Read the value of a JSON flag, in which no field says what type a scalar has."""
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node)
        if node in seen:  # aliases can make a cycle, or gigabytes from a few lines
            raise self._error(node, "an alias repeats this within one setting. Write it out.")
        seen.add(node)
        if isinstance(node, yaml.SequenceNode):
            return [self._data(each, seen) for each in node.value]
        data = {}
        for key, value in node.value:
            if (name := values.tidy(self._text(key))) in data:
                raise self._error(key, f"{name} is set for the second time. Remove one of the two.")
            data[name] = self._data(value, seen)
        return data

    def _scalar(self, node: yaml.ScalarNode) -> Any:
        text = self._text(node)
        if node.tag == f"{_TAG}null":
            return None
        if node.tag == f"{_TAG}bool":
            return text.lower() in ("true", "yes", "on")
        with suppress(ValueError):
            value = values.json_value(text.replace("_", "") if node.tag == f"{_TAG}int" else text)
            # A quoted value is converted only if nothing is lost: "4096" is, and "1.10" is not.
            exact = isinstance(value, int | float) and orjson.dumps(value).decode() == text.lower()
            if exact or not node.style:
                return value
        return text

    def _text(self, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, "expected a name. Put a value that starts with { in quotes.")
        if not node.tag.startswith(_TAG) or node.tag == f"{_TAG}merge":
            raise self._error(node, "YAML's ! and << are not supported. If it is text, quote it.")
        return str(node.value)

    def _place(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}: "

    def _error(self, node: yaml.Node, message: str) -> ConfigError:
        return ConfigError(self._place(node) + message)
