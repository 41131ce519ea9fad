"""What a check finds, and the report that holds it all."""

import os
import platform
import re
from collections.abc import Mapping
from importlib import metadata
from typing import Literal

from msgspec import Struct

from aioinfer.config.server import Config
from aioinfer.version import __version__

Status = Literal["ok", "warning", "failed", "skipped"]
"""`failed` would stop the server. With a `warning` it may be slower, or something is in doubt."""

_PACKAGES = re.compile(r"torch|triton|transformers|aiohttp|uvloop|nvidia[-_]nccl.*")
_SETTINGS = ("NCCL_", "CUDA_", "TORCH_NCCL_", "PYTORCH_CUDA_", "GLOO_")
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSW|CRED|AUTH", re.IGNORECASE)
# The report's flags are listed by name, so that none that holds a secret is added unnoticed.
_FLAGS = (
    "model",
    "dtype",
    "max_model_len",
    "gpu_memory_utilization",
    "device",
    "kernels",
    "tensor_parallel_size",
    "decode_context_parallel_size",
    "pipeline_parallel_size",
)


class Finding(Struct):
    status: Status
    detail: str
    cure: str = ""
    figures: dict[str, float] = {}

    def __post_init__(self) -> None:
        self.detail = _printable(self.detail)
        self.cure = _printable(self.cure)

    @classmethod
    def of_error(cls, error: Exception, status: Status = "failed") -> "Finding":
        """Our errors say what happened in their first sentence, and then what to do."""
        detail, *cure = re.split(r"(?<=\.) (?=[A-Z])", str(error), maxsplit=1)
        return cls(status, detail, "".join(cure))

    def lines(self, check: str) -> str:
        text = f"{self.status.upper():9}{check:15}{self.detail}\n"
        return f"{text}{'':24}{self.cure}\n" if self.cure else text


class Report(Struct):
    versions: dict[str, str]
    flags: dict[str, object]
    environment: dict[str, str]
    findings: dict[str, Finding] = {}
    ok: bool = True

    @classmethod
    def begin(cls, config: Config, environment: Mapping[str, str]) -> "Report":
        return cls(
            _versions(),
            {name: getattr(config, name) for name in _FLAGS} | {"model": _printable(config.model)},
            {
                _printable(name): "***" if _SECRET.search(name) else _printable(value)
                for name, value in sorted(environment.items())
                if name.startswith(_SETTINGS)
            },
        )

    def verdict(self) -> str:
        failed = [check for check, finding in self.findings.items() if finding.status == "failed"]
        if failed:
            return f"The server would not start. See: {', '.join(failed)}."
        return "Nothing was found that would stop the server."


def _versions() -> dict[str, str]:
    installed = ((each.name or "", each.version) for each in metadata.distributions())
    return {
        "aioinfer": __version__,
        "python": platform.python_version(),
        "linux": f"{os.uname().release} {os.uname().machine}",
        **dict(sorted(each for each in installed if _PACKAGES.fullmatch(each[0]))),
    }


def _printable(text: str) -> str:
    """Escape control characters, so that no name can forge a line or steer a terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
