"""Reads --nnodes, --node-rank and the master's address from vLLM's flags for -dp over hosts."""

from collections.abc import Mapping
from typing import Any

from aioinfer.cli import values
from aioinfer.cli.options import Setting
from aioinfer.errors import ConfigError


def adopt_data_parallel_hosts(fields: dict[str, Any], settings: Mapping[str, Setting]) -> None:
    """Add to a Config's `fields`. Our own flags for hosts, if given, must agree with vLLM's."""
    replicas = fields.get("data_parallel_size", 1)
    local = _number(settings, "size-local", 256)
    start = _number(settings, "start-rank", 255) or 0
    port = _number(settings, "rpc-port", 65535)
    address = _text(settings, "address")
    here = max(1, replicas // fields.get("nnodes", 1))
    if not start and (local in (None, here) or (local == 1 and not address)):
        local = here
    if not local or replicas % local or start % local or start >= replicas:
        raise ConfigError(
            f"Every host runs the same number of the {replicas} replicas, so "
            "--data-parallel-size-local must divide --data-parallel-size, and "
            "--data-parallel-start-rank must be a smaller multiple of it."
        )
    if local == here and (not start or fields.get("node_rank")):
        return
    if not (address or "master_addr" in fields):
        raise ConfigError("--data-parallel-size-local needs --data-parallel-address, of host 0.")
    for name, value in {"nnodes": replicas // local, "node_rank": start // local}.items():
        if fields.setdefault(name, value) != value:
            raise ConfigError(
                f"--{name.replace('_', '-')} is {fields[name]}, and the --data-parallel flags "
                f"make it {value}. Leave it out."
            )
    fields.setdefault("master_addr", address)
    if port is not None:
        fields.setdefault("master_port", port)


def _text(settings: Mapping[str, Setting], suffix: str) -> str | None:
    setting = settings.get(f"data-parallel-{suffix}")
    text = values.tidy(str(setting.value)) if setting else ""
    return None if text in ("", "None") else text


def _number(settings: Mapping[str, Setting], suffix: str, maximum: int) -> int | None:
    if (text := _text(settings, suffix)) is None:
        return None
    if not (text.isdecimal() and len(text) < 10 and int(text) <= maximum):
        raise ConfigError(
            f"--data-parallel-{suffix} must be a whole number up to {maximum}, and is {text!r}."
        )
    return int(text)
