"""The rules for a server with several models. Flag parsing imports this, so it stays light."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from aioinfer.config.server import Config
from aioinfer.errors import AioinferError, ConfigError

_OWN_FIELDS = """
    served_model_name revision tokenizer tokenizer_revision chat_template hf_overrides
    speculative_config lora_modules lora_state"""
"""The settings that describe one checkpoint, and would be wrong for any other."""


def shares_devices(config: Config) -> bool:
    """Whether a server with one model must run it as it would run several."""
    return bool(config.on_demand or config.devices or config.allow_runtime_models)


def defaults_for_new_models(config: Config) -> Config:
    """Return the settings that a model starts from if it is added while the server runs.

    A checkpoint's own code is trusted only if the operator named that checkpoint.
    """
    blank = Config()
    own = {name: getattr(blank, name) for name in _OWN_FIELDS.split()}
    return replace(config, trust_remote_code=False, **own)


@contextmanager
def naming(config: Config) -> Iterator[None]:
    """Say which model an error is about. The error keeps its kind, and so its exit status."""
    try:
        yield
    except AioinferError as error:
        error.args = (f"{config.model_names[0]}: {error}",)
        raise


def check_defaults(config: Config) -> None:
    """Refuse a flag of one checkpoint that was given for several models at once."""
    for name in _OWN_FIELDS.split():
        if getattr(config, name):
            raise ConfigError(
                f"--{name.replace('_', '-')} belongs to one model, and there are several. Put it "
                "in that model's entry under `models:` in a --config file."
            )


def check_models(models: Sequence[Config]) -> None:
    """Refuse models that cannot be served side by side."""
    owners: dict[str, Config] = {}
    for config in models:
        _check_model(config)
        for name in {*config.model_names, *config.adapter_sources}:
            if owners.setdefault(name, config) is not config:
                raise ConfigError(
                    f"Two models or adapters are named {name!r}. Give each model a "
                    "`served-model-name` of its own."
                )
    states = [config.lora_state for config in models if config.lora_state]
    if len(set(states)) < len(states):
        raise ConfigError("Two models have the same --lora-state. Give each a file of its own.")


def _check_model(config: Config) -> None:
    name = config.model_names[0]
    if config.nnodes > 1:
        raise ConfigError(
            "--nnodes serves one model over several hosts. It does not go with several models, "
            "--devices, --on-demand or --allow-runtime-models."
        )
    if len(set(config.devices)) < len(config.devices):
        raise ConfigError(f"The `devices` of {name!r} name a GPU twice.")
    if 0 < len(config.devices) < config.devices_per_host:
        raise ConfigError(
            f"{name!r} needs {config.devices_per_host} GPUs for its -tp, -pp and -dp, and its "
            f"`devices` name {len(config.devices)}."
        )
