"""Makes a `Config` of the command line, a `--config` file and the environment."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from aioinfer.app.model_list import check_defaults, check_models, shares_devices
from aioinfer.app.validation import RUNTIME_LORA_VARIABLE, check_together
from aioinfer.cli import values, vllm_flags
from aioinfer.cli.data_parallel import adopt_data_parallel_hosts
from aioinfer.cli.options import KEY_FLAG, MODELS_KEY, Option, Setting, Vocabulary
from aioinfer.cli.torchrun import adopt_torchrun
from aioinfer.cli.vllm_flags import Arity, ForeignFlag
from aioinfer.cli.words import CommandLine, read_command_line
from aioinfer.config.attention import backend_notice
from aioinfer.config.json_flags import JSON_FLAGS, parse_json_flag
from aioinfer.config.model import DEFAULT_MODEL, ModelConfig
from aioinfer.config.server import Config
from aioinfer.config.traces import read_collector
from aioinfer.errors import ConfigError

_COMMANDS = {
    "serve": "serve",
    "doctor": "doctor",
    "batch": "batch",
    "run-batch": "batch",
    "tune": "tune",
}
DEFAULT_TIME_LIMIT = 600.0
_FILE_FLAGS = ("input-file", "output-file")
_OWN_FLAGS: dict[str, Arity] = {
    "config": "one",
    "help": "switch",
    "input-file": "one",
    "json": "switch",
    "output-file": "one",
    "time-limit": "one",
    "version": "switch",
}
_OFF = ("", "none", "{}", "[]", "false", "no", "off")
_FLAGS_WITH_KEYS = {
    key.partition(".")[0] for key in (*vllm_flags.KEY_ALIASES, *vllm_flags.IGNORED_KEYS)
}
KEY_VARIABLES = ("AIOINFER_API_KEY", "VLLM_API_KEY")


@dataclass(frozen=True)
class Invocation:
    command: str
    """`serve`, `doctor`, `batch`, `tune`, `help` or `version`."""
    config: Config = field(default_factory=Config)
    notices: list[str] = field(default_factory=list)
    json: bool = False
    files: tuple[str, ...] = ()
    """A batch's input and output."""
    warnings: list[str] = field(default_factory=list)
    """A warning for each flag that asks for a feature that is missing."""
    time_limit: float = DEFAULT_TIME_LIMIT
    """The seconds that `tune` may take."""
    models: tuple[Config, ...] = ()
    """The settings of each model, if the models share their GPUs' processes."""


def parse(arguments: Sequence[str], environment: Mapping[str, str] = os.environ) -> Invocation:
    _refuse_other_command(arguments)
    vocabulary = Vocabulary(_OWN_FLAGS)
    return interpret(read_command_line(arguments, vocabulary), vocabulary, environment)


def interpret(
    line: CommandLine, vocabulary: Vocabulary, environment: Mapping[str, str]
) -> Invocation:
    """Give settings their meaning. The library's keywords come here too."""
    named = line.positionals and line.positionals[0].strip() in _COMMANDS
    command = _COMMANDS[line.positionals.pop(0).strip()] if named else "serve"
    given = {setting.name for setting in line.settings}
    if (asked := given & {"help", "version"}) and not line.unknown:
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
    time_limit = _time_limit(line, command)

    builder = _ConfigBuilder(vocabulary, line.unknown)
    listed: list[list[Setting]] = []
    for setting in _from_files(line, vocabulary):
        if setting.name == MODELS_KEY:
            listed = setting.value
        else:
            builder.apply(setting)
    model: list[Setting] = []
    with builder.noting_errors():
        model = _positional_models(line, not listed and "model" not in {*builder.fields, *given})
    if listed and (model or "model" in {*builder.fields, *given}):
        raise ConfigError("A model is named beside the list `models`. Add it to the list.")
    if len(model) > 1:
        listed = [[each] for each in model]
    if listed:
        model = [each for each in listed[0] if each.name == "model"]
    for setting in (*line.settings, *model):
        if setting.name not in _OWN_FLAGS:
            builder.apply(setting)
    if "api_key" not in builder.fields:
        builder.fields["api_key"] = _keys_from(environment)
    # The variable is often set for a whole machine, so it counts only if LoRA is enabled.
    if builder.fields.get("enable_lora") or builder.fields.get("lora_modules"):
        allowed = environment.get(RUNTIME_LORA_VARIABLE, "").strip().lower() in ("1", "true")
        builder.fields.setdefault("allow_runtime_lora", allowed)
    if environment.get("VLLM_SERVER_DEV_MODE", "").strip() == "1":
        builder.fields.setdefault("server_dev_mode", True)
    if environment.get("VLLM_BATCH_INVARIANT", "").strip().lower() in ("1", "true"):
        builder.fields.setdefault("batch_invariant", True)
    with builder.noting_errors():
        builder.check_traces(environment)
    adopt_torchrun(builder.fields, environment)
    config = builder.finish()
    paths = tuple(files[name] for name in sorted(files))
    invocation = Invocation(
        command, config, builder.notices, "json" in given, paths, builder.warnings, time_limit
    )
    return _with_models(invocation, listed)


def model_config(defaults: Config, settings: Sequence[Setting], invocation: Invocation) -> Config:
    """Apply one model's settings to the server's. Notices and warnings go to `invocation`."""
    builder = _ConfigBuilder(Vocabulary(_OWN_FLAGS), ())
    for setting in settings:
        builder.apply(setting)
    own_fields = {*ModelConfig.__struct_fields__} - {"device", "nnodes"}
    if shared := sorted(builder.fields.keys() - own_fields):
        raise ConfigError(
            f"{settings[0].place}--{shared[0].replace('_', '-')} is the whole server's, and cannot "
            "be set for one model. Move it out of `models`."
        )
    config = builder.finish(defaults)
    invocation.notices.extend(each for each in builder.notices if each not in invocation.notices)
    invocation.warnings.extend(builder.warnings)
    return config


def _with_models(invocation: Invocation, listed: list[list[Setting]]) -> Invocation:
    config = invocation.config
    if len(listed) > 1:
        check_defaults(config)
    models = [model_config(config, settings, invocation) for settings in listed]
    if not models and shares_devices(config):
        models = [config]
    if models and invocation.command not in ("serve", "doctor"):
        raise ConfigError(
            f"`aioinfer {invocation.command}` takes one model, without --devices or --on-demand."
        )
    if config.sleep_idle_seconds and not any(each.on_demand for each in models):
        raise ConfigError("--sleep-idle-seconds is for models that are --on-demand.")
    check_models(models)
    return replace(invocation, models=tuple(models))


def _time_limit(line: CommandLine, command: str) -> float:
    stated = [values.tidy(each.value) for each in line.settings if each.name == "time-limit"]
    if not stated:
        return DEFAULT_TIME_LIMIT
    if command != "tune":
        raise ConfigError("--time-limit is for `aioinfer tune`.")
    with suppress(ValueError):
        if (seconds := values.number(stated[-1])) > 0:
            return seconds
    raise ConfigError(f"--time-limit must be a positive number of seconds, and is {stated[-1]!r}.")


def _refuse_other_command(arguments: Sequence[str]) -> None:
    word = arguments[0].strip() if arguments else ""
    if (advice := vllm_flags.OTHER_COMMANDS.get(word)) and not Path(word, "config.json").exists():
        raise ConfigError(
            f"There is no `aioinfer {word}`: the commands are serve, doctor, batch, bench and "
            f"tune. {advice}."
        )


class _ConfigBuilder:
    """Collects a Config's fields. A later setting wins, and in a JSON object it wins key by key."""

    def __init__(self, vocabulary: Vocabulary, problems: Sequence[str]) -> None:
        self.fields: dict[str, Any] = {}
        self.notices: list[str] = []
        self.warnings: list[str] = []
        self._options = vocabulary.options
        self._foreign = vocabulary.foreign
        self._problems = [*problems]
        self._latest: dict[str, Setting] = {}
        self._ignored_keys: list[str] = []

    def apply(self, setting: Setting) -> None:
        try:
            for part in self._split_keys(_unalias(setting)):
                self._apply(part)
        except ValueError as error:
            self._problems.append(f"{setting.place}--{setting.name} {error}.")

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self._problems.append(str(error))

    def check_traces(self, environment: Mapping[str, str]) -> None:
        endpoint = self.fields.get("otlp_traces_endpoint")
        if endpoint and not read_collector(endpoint, environment).is_installed():
            del self.fields["otlp_traces_endpoint"]
            self.warnings.append(
                "--otlp-traces-endpoint has no effect, since OpenTelemetry's SDK or its OTLP "
                "exporter is missing. Install the extra aioinfer[otel]."
            )

    def finish(self, defaults: Config | None = None) -> Config:
        """Raise every problem at once, so that a long command line takes one round to mend."""
        self._judge_foreign_flags()
        with self.noting_errors():
            adopt_data_parallel_hosts(self.fields, self._latest)
        for name in filter(self.fields.__contains__, JSON_FLAGS):
            with self.noting_errors():  # a bad flag is left out, so that the rest can be checked
                self.fields[name] = parse_json_flag(name, self.fields.pop(name))
        with self.noting_errors():
            config = Config(**(asdict(defaults) if defaults else {}) | self.fields)
            check_together(config)
        if self._problems:
            raise ConfigError(" ".join(self._problems))
        if mistral := [
            f"--{name}"
            for name, setting in self._latest.items()
            if name in vllm_flags.MISTRAL_FLAGS and _text(setting) == "mistral"
        ]:
            self.notices.append(
                f"Mistral's own format is not read ({', '.join(mistral)}), so this starts from "
                "the config.json, tokenizer and weights that are published for transformers"
            )
        if notice := backend_notice(config.attention_backend):
            self.notices.append(notice)
        if "model" not in self.fields:
            self.notices.append(f"No model was named, so this serves {DEFAULT_MODEL}")
        return config

    def _judge_foreign_flags(self) -> None:
        """Check vLLM's other flags, at the end so that the command line can override a file."""
        ignored = [f"--{key}" for key in self._ignored_keys]
        for name, setting in self._latest.items():
            if name in self._options:
                continue
            flag = self._foreign[name]
            if flag.verdict == "ignored":
                ignored.append(f"--{name}")
            elif flag.verdict == "adopted" or _is_harmless(setting, flag):
                continue
            elif flag.verdict == "missing":
                self.warnings.append(
                    f"--{name} is not supported, and has no effect: {flag.reason}."
                )
            else:
                unless = f" Only {' or '.join(flag.harmless)} is accepted." if flag.harmless else ""
                self._problems.append(
                    f"{setting.place}--{name} cannot be used: {flag.reason}.{unless}"
                )
        if ignored:
            self.notices.append(f"These flags of vLLM have no effect here: {', '.join(ignored)}")

    def _split_keys(self, setting: Setting) -> list[Setting]:
        """Take out the keys of a foreign JSON flag that stand for a flag, or have no effect."""
        if setting.name not in _FLAGS_WITH_KEYS:
            return [setting]
        value = setting.value
        if not setting.keys:
            value = values.json_object(value if _text(setting) not in _OFF else None) or {}
        stated = _flattened(".".join((setting.name, *setting.keys)), value)
        parts = []
        is_left = not stated
        for key, each in stated.items():
            if alias := vllm_flags.KEY_ALIASES.get(key):
                parts.append(Setting(alias.name, each, alias.keys, setting.place))
            elif key in vllm_flags.IGNORED_KEYS:
                self._ignored_keys.append(key)
            elif each != "":
                is_left = True
        return [*parts, setting] if is_left else parts

    def _apply(self, setting: Setting) -> None:
        if setting.name in _OWN_FLAGS:
            raise ValueError("can only be given on the command line")
        self._latest[setting.name] = setting
        if (option := self._options.get(setting.name)) is None:
            return
        if option.takes_json:
            self.fields[option.field] = option.convert(self._merged(option, setting))
        elif setting.keys:
            raise ValueError("does not take JSON, so no dot can follow it")
        elif setting.value is not None or option.guards:
            self.fields[option.field] = option.convert(setting.value)

    def _merged(self, option: Option, setting: Setting) -> dict[str, Any] | None:
        data = self.fields.get(option.field) or {}
        value = setting.value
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
            last = last[:-1]
            added = map(values.json_value, values.single(value).split(","))
            inner[last] = [*(inner[last] if isinstance(inner.get(last), list) else ()), *added]
        else:
            inner[last] = values.json_value(value) if isinstance(value, str) else value
        return data


def _unalias(setting: Setting) -> Setting:
    if setting.name == "task":
        task = values.tidy(values.single(setting.value or "auto"))
        flag, meant = vllm_flags.TASKS[str(values.choice(task, list(vllm_flags.TASKS)))]
        return replace(setting, name=flag, value=meant)
    name = setting.name.removeprefix("no-")
    inverted = setting.name.startswith("no-")
    alias = vllm_flags.ALIASES.get(name, vllm_flags.Alias(name))
    value = setting.value
    if inverted != alias.inverted and value is not None:
        value = "false" if values.boolean(value) else "true"
    return replace(setting, name=alias.name, value=value, keys=alias.keys + setting.keys)


def _flattened(name: str, value: Any) -> dict[str, Any]:
    """The values in nested objects, under dotted names."""
    if not isinstance(value, dict):
        return {name: value}
    inner = (_flattened(f"{name}.{key}", each) for key, each in value.items())
    return {key: each for stated in inner for key, each in stated.items()}


def _is_harmless(setting: Setting, flag: ForeignFlag) -> bool:
    text = _text(setting)
    is_off = text in _OFF or (text == "0" and flag.arity == "switch")
    return not setting.keys and (is_off or text.removesuffix(".0") in flag.harmless)


def _text(setting: Setting) -> str:
    value = setting.value
    return values.tidy(" ".join(map(str, value)) if isinstance(value, list) else str(value)).lower()


def _from_files(line: CommandLine, vocabulary: Vocabulary) -> list[Setting]:
    paths = [values.tidy(each.value) for each in line.settings if each.name == "config"]
    if not paths:
        return []
    from aioinfer.cli.config_file import read_config_file  # late, since it imports PyYAML

    return [setting for path in paths for setting in read_config_file(path, vocabulary)]


def _positional_models(line: CommandLine, needed: bool) -> list[Setting]:
    if needed and not line.positionals and line.open_lists:
        line.positionals.append(_swallowed_model(line.open_lists))
    flagged = [each.value for each in line.settings if each.name == "model"][-1:]
    models = list(dict.fromkeys(map(values.tidy, line.positionals + flagged)))
    if len(models) > 1:
        has_keys = any(each.name == KEY_FLAG for each in line.settings)
        is_list = not flagged and line.last_run[-len(line.positionals) :] == line.positionals
        if is_list and (not has_keys or all(map(_looks_like_model, models))):
            return [Setting("model", model) for model in models]
        which = "" if has_keys else f": {models[0]!r} and {models[1]!r}"
        raise ConfigError(
            f"Two models are named{which}. Every word that follows no flag is taken for a model. "
            "To serve several, name them side by side: `aioinfer serve A B`."
        )
    return [Setting("model", model) for model in line.positionals[-1:]]


def _looks_like_model(word: str) -> bool:
    is_name_or_path = re.fullmatch(r"[-\w.]+/[-\w.]+|[~.]*/.+", word)
    return bool(is_name_or_path) or os.path.isdir(word)  # noqa: PTH112 (Path's raises on a long name)


def _swallowed_model(open_lists: list[Setting]) -> str:
    """Take the model from the end of a list flag, as in `--served-model-name x owner/model`."""
    for setting in reversed(open_lists):
        word = values.tidy(setting.value[-1])
        # A key can look like a Hub name, and must not be sent to the Hub as one.
        if os.path.isdir(word) if setting.name == KEY_FLAG else _looks_like_model(word):  # noqa: PTH112
            return str(setting.value.pop())
    raise ConfigError(
        f"No model is named, unless it is the last word after --{open_lists[-1].name}, which "
        "takes several. Put the model first, or give it as --model."
    )


def _keys_from(environment: Mapping[str, str]) -> tuple[str, ...]:
    stated = [name for name in KEY_VARIABLES if name in environment]
    if not stated:
        return ()
    name = next((name for name in stated if environment[name]), stated[0])
    try:
        return values.keys(environment[name])
    except ValueError as error:
        raise ConfigError(f"{name} {error}.") from None
