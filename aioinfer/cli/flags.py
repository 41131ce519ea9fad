"""Makes a `Config` of the command line, a `--config` file and the environment."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import inspect

from aioinfer.cli import values, vllm_flags
from aioinfer.cli.options import KEY_FLAG, Arity, Option, Setting, Vocabulary
from aioinfer.cli.torchrun import adopt_torchrun
from aioinfer.cli.words import CommandLine, read_command_line
from aioinfer.config import DEFAULT_MODEL, Config
from aioinfer.errors import ConfigError
from aioinfer.validation import RUNTIME_LORA_VARIABLE, check_together

_COMMANDS = {"serve": "serve", "doctor": "doctor", "batch": "batch", "run-batch": "batch"}
_FILE_FLAGS = ("input-file", "output-file")
_OWN_FLAGS: dict[str, Arity] = {
    "config": "one",
    "help": "switch",
    "input-file": "one",
    "json": "switch",
    "output-file": "one",
    "version": "switch",
}
_KEY_VARIABLES = ("AIOINFER_API_KEY", "VLLM_API_KEY")


@dataclass(frozen=True)
class Invocation:
    command: str
    """`serve`, `doctor`, `batch`, `help` or `version`."""
    config: Config = field(default_factory=Config)
    notices: list[str] = field(default_factory=list)
    json: bool = False
    files: tuple[str, ...] = ()
    """A batch's input and output."""


def parse(arguments: Sequence[str], environment: Mapping[str, str] = os.environ) -> Invocation:
    vocabulary = Vocabulary(_OWN_FLAGS)
    line = read_command_line(arguments, vocabulary)
    named = line.positionals and line.positionals[0].strip() in _COMMANDS
    command = _COMMANDS[line.positionals.pop(0).strip()] if named else "serve"
    given = {setting.name for setting in line.settings}
    if asked := given & {"help", "version"}:
        return Invocation(min(asked))
    if "json" in given and command != "doctor":
        raise ConfigError("--json is for `aioinfer doctor`. For logs, use --log-format json.")
    files = {
        each.name: values.tidy(each.value) for each in line.settings if each.name in _FILE_FLAGS
    }
    if command != "batch" and files:
        raise ConfigError(f"--{min(files)} is for `aioinfer batch`.")
    if command == "batch" and not all(map(files.get, _FILE_FLAGS)):
        raise ConfigError("`aioinfer batch` needs -i REQUESTS.jsonl and -o RESULTS.jsonl.")

    draft = _Draft(vocabulary.options)
    for setting in _from_files(line, vocabulary):
        draft.apply(setting)
    model = _positional_model(line, needed="model" not in {*draft.fields, *given})
    for setting in (*line.settings, *model):
        if setting.name not in _OWN_FLAGS:
            draft.apply(setting)
    if "api_key" not in draft.fields:
        draft.fields["api_key"] = _keys_from(environment)
    # People export it for a whole machine, where it must not open a server that has no adapters.
    if draft.fields.get("enable_lora") or draft.fields.get("lora_modules"):
        allowed = environment.get(RUNTIME_LORA_VARIABLE, "").strip().lower() in ("1", "true")
        draft.fields.setdefault("allow_runtime_lora", allowed)
    adopt_torchrun(draft.fields, environment)
    config, notices = Config(**draft.fields), draft.notices()
    check_together(config)
    paths = tuple(files[name] for name in sorted(files))
    return Invocation(command, config, notices, "json" in given, paths)


class _Draft:
    """The fields so far. A later setting wins, and within a JSON object it wins key by key."""

    def __init__(self, options: Mapping[str, Option]) -> None:
        self.fields: dict[str, Any] = {}
        self._options = options
        self._foreign: dict[str, Setting] = {}

    def apply(self, setting: Setting) -> None:
        try:
            self._apply(_unalias(setting))
        except ValueError as error:
            raise ConfigError(f"{setting.place}--{setting.name} {error}.") from None

    def notices(self) -> list[str]:
        """Refuses only now, so that the command line can turn off what a file turns on."""
        ignored = []
        for name, setting in self._foreign.items():
            if (refusal := vllm_flags.refusal_of(name)) is None:
                ignored.append(f"--{name}")
            elif not _is_harmless(setting, refusal):
                unless = f" Only {' or '.join(refusal.harmless)} is accepted."
                raise ConfigError(
                    f"{setting.place}--{name} cannot be used: {refusal.reason}."
                    + (unless if refusal.harmless else "")
                )
        notices = [f"These flags of vLLM have no effect here: {', '.join(ignored)}"] * bool(ignored)
        if "model" not in self.fields:
            notices.append(f"No model was named, so this serves {DEFAULT_MODEL}")
        return notices

    def _apply(self, setting: Setting) -> None:
        if setting.name in _OWN_FLAGS:
            raise ValueError("can only be given on the command line")
        if (option := self._options.get(setting.name)) is None:
            self._foreign[setting.name] = setting
        elif isinstance(option.kind, inspect.DictType):
            self.fields[option.field] = option.convert(self._merged(option, setting))
        elif setting.keys:
            raise ValueError("does not take JSON, so no dot can follow it")
        elif setting.value is not None or option.guards:
            self.fields[option.field] = option.convert(setting.value)

    def _merged(self, option: Option, setting: Setting) -> dict[str, Any] | None:
        data, value = self.fields.get(option.field) or {}, setting.value
        if not setting.keys:
            stated = option.convert(value)
            return None if stated is None else data | stated
        *parents, last = setting.keys
        inner = data
        for key in parents:
            if not isinstance(inner.get(key), dict):
                inner[key] = {}
            inner = inner[key]
        if last.endswith("+"):  # vLLM's way to add to a list
            last, added = last[:-1], map(values.json_value, values.single(value).split(","))
            inner[last] = [*(inner[last] if isinstance(inner.get(last), list) else ()), *added]
        else:
            inner[last] = values.json_value(value) if isinstance(value, str) else value
        return data


def _unalias(setting: Setting) -> Setting:
    if setting.name == "task":
        task = values.tidy(values.single(setting.value or "auto"))
        flag, meant = vllm_flags.TASKS[str(values.choice(task, list(vllm_flags.TASKS)))]
        return replace(setting, name=flag, value=meant)
    name, inverted = setting.name.removeprefix("no-"), setting.name.startswith("no-")
    alias = vllm_flags.ALIASES.get(name, vllm_flags.Alias(name))
    value = setting.value
    if inverted != alias.inverted and value is not None:
        value = "false" if values.boolean(value) else "true"
    return replace(setting, name=alias.name, value=value, keys=alias.keys + setting.keys)


def _is_harmless(setting: Setting, refusal: vllm_flags.Refusal) -> bool:
    value = setting.value
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    off = ("", "none", "{}", "false", "no", "off")
    return not setting.keys and values.tidy(text).lower() in (*off, *refusal.harmless)


def _from_files(line: CommandLine, vocabulary: Vocabulary) -> list[Setting]:
    paths = [values.tidy(each.value) for each in line.settings if each.name == "config"]
    if not paths:
        return []
    from aioinfer.cli.config_file import read_config_file  # which imports PyYAML

    return [setting for path in paths for setting in read_config_file(path, vocabulary)]


def _positional_model(line: CommandLine, needed: bool) -> list[Setting]:
    if needed and not line.positionals and line.open_lists:
        line.positionals.append(_swallowed_model(line.open_lists))
    flagged = [each.value for each in line.settings if each.name == "model"][-1:]
    models = list(dict.fromkeys(map(values.tidy, line.positionals + flagged)))
    if len(models) > 1:
        has_keys = any(each.name == KEY_FLAG for each in line.settings)
        which = "" if has_keys else f": {models[0]!r} and {models[1]!r}"
        raise ConfigError(
            f"Two models are named{which}. Every word that follows no flag is taken for a model."
        )
    return [Setting("model", model) for model in line.positionals]


def _swallowed_model(open_lists: list[Setting]) -> str:
    """Take it back from the end of a list, as in `--served-model-name x owner/model`."""
    for setting in reversed(open_lists):
        word = values.tidy(setting.value[-1])
        # A key can look like a Hub name, and must not be sent to the Hub as one.
        plausible = setting.name != KEY_FLAG and re.fullmatch(r"[-\w.]+/[-\w.]+|[~.]*/.+", word)
        if plausible or os.path.isdir(word):  # noqa: PTH112 (Path's raises on a long name)
            return str(setting.value.pop())
    raise ConfigError(
        f"No model is named, unless it is the last word after --{open_lists[-1].name}, which "
        "takes several. Put the model first, or give it as --model."
    )


def _keys_from(environment: Mapping[str, str]) -> tuple[str, ...]:
    stated = [name for name in _KEY_VARIABLES if name in environment]
    if not stated:
        return ()
    name = next((name for name in stated if environment[name]), stated[0])
    try:
        return values.keys(environment[name])
    except ValueError as error:
        raise ConfigError(f"{name} {error}.") from None
