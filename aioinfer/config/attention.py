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
    """Return the backend that the flag names, or None for `auto` or an unknown name."""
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
    """Read flash-attn-4's version from metadata, as FlashAttention 2 has the same module name."""
    try:
        return metadata.version(FLASH_ATTN_PACKAGE)
    except metadata.PackageNotFoundError:
        return None
