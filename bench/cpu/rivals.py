"""Starts vLLM and llama.cpp on loopback, each with the settings that suit it on a CPU."""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from aioinfer.machine.cpus import usable_cores
from bench.server import Server, launch

_HOST = "127.0.0.1"
_VLLM_ENVIRONMENT = {
    # So that it calls nobody.
    "VLLM_HOST_IP": _HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "2",  # GiB
}


def vllm(
    program: str, model: Path, *flags: str, all_cores: bool = True
) -> AbstractContextManager[Server]:
    """By default vLLM keeps a core for its HTTP process, which pays only when the model is tiny."""
    environment = {**os.environ, **_VLLM_ENVIRONMENT}
    if all_cores:
        environment["VLLM_CPU_NUM_OF_RESERVED_CPU"] = "0"
    return _listening([program, "serve", str(model), *flags], environment)


@contextmanager
def llama_cpp(program: str, gguf: Path) -> Iterator[Server]:
    command = [program, "-m", str(gguf), "-t", str(usable_cores()), "-np", "16", "-c", "32768"]
    with _listening(command, os.environ) as server:
        yield replace(server, target=replace(server.target, keep_alive=False))


def _listening(
    command: list[str], environment: Mapping[str, str]
) -> AbstractContextManager[Server]:
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]

    def url_if_ready(log: Path) -> str | None:
        try:
            with closing(HTTPConnection(_HOST, port, timeout=1)) as connection:
                connection.request("GET", "/health")
                return f"http://{_HOST}:{port}" if connection.getresponse().status == 200 else None
        except (OSError, HTTPException):
            return None

    return launch([*command, "--host", _HOST, "--port", str(port)], url_if_ready, environment)
