"""What changes on a GPU from before Ampere, such as a V100 or a T4."""

from msgspec.structs import replace

from aioinfer.config.model import AnyConfig

_AMPERE = 80  # the first with bfloat16, and with the tensor cores that our tiles are sized for


def old_gpu_notice(capability: int | None) -> str | None:
    if capability is None or capability >= _AMPERE:
        return None
    return (
        f"A GPU has compute capability {capability / 10:.1f}, and aioinfer's kernels are written "
        f"for {_AMPERE / 10:.1f} and later. They may be slow there, or fall back to torch's. It "
        "has no bfloat16, so --dtype auto is float16, or float32 for a family that overflows that."
    )


def for_capability(config: AnyConfig, capability: int | None, overflows_float16: bool) -> AnyConfig:
    """Resolve `--dtype auto` to another type, if the GPU can only emulate bfloat16."""
    if config.dtype != "auto" or capability is None or capability >= _AMPERE:
        return config
    return replace(config, dtype="float32" if overflows_float16 else "float16")
