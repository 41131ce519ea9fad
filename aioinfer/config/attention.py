"""--attention-backend, under vLLM's names."""

from importlib import metadata
from typing import Literal

Backend = Literal["flash_attn", "triton", "torch"]

FLASH_ATTN_PACKAGE = "flash-attn-4"

_BACKENDS: dict[str, Backend] = {
    "FLASH_ATTN": "flash_attn",
    "TRITON_ATTN": "triton",
    "TRITON_MLA": "triton",
    "TORCH_SDPA": "torch",
}


def attention_backend(name: str | None) -> Backend | None:
    """None if the flag leaves the choice to us, or names a backend that we lack."""
    return _BACKENDS.get((name or "").upper())


def backend_notice(name: str | None) -> str | None:
    """Say why the flag has no effect, if it has none."""
    if name is None or name.lower() == "auto":
        return None
    if attention_backend(name) is None:
        return f"--attention-backend {name} has no effect: the backends are {', '.join(_BACKENDS)}"
    if attention_backend(name) == "flash_attn" and flash_attn_version() is None:
        return f"--attention-backend {name} has no effect without the extra aioinfer[flash-attn]"
    return None


def flash_attn_version() -> str | None:
    """Asked of the package's metadata, since FlashAttention 2 has a module of the same name."""
    try:
        return metadata.version(FLASH_ATTN_PACKAGE)
    except metadata.PackageNotFoundError:
        return None
