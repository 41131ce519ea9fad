"""The tensors that each format stores for one matrix: their names, types and shapes."""

from collections.abc import Container

from aioinfer.checkpoint.spec import Quantization, Shape

ROLES = ("weight", "scales", "zeros", "groups")
"""An index has each tensor under its matrix's name and one of these."""
_SCALES = ("F16", "BF16", "F32")


def stored_parts(how: Quantization, matrix: str, present: Container[str]) -> dict[str, str]:
    """From each role to the tensor that has to hold it. Empty if the matrix is not quantized."""
    parts = {}
    if how.storage == "fp8":
        for scales in "weight_scale", "weight_scale_inv":  # both multiply, despite the name
            if f"{matrix}.{scales}" in present:
                parts = {"weight": "weight", "scales": scales}
    elif how.storage is None or f"{matrix}.weight" in present:
        pass
    elif how.storage == "pack-quantized":
        parts = {"weight": "weight_packed", "scales": "weight_scale"}
        if not how.symmetric:
            parts["zeros"] = "weight_zero_point"
        if how.act_order:
            parts["groups"] = "weight_g_idx"
    else:
        parts = {"weight": "qweight", "scales": "scales", "zeros": "qzeros"}
        if how.act_order or f"{matrix}.g_idx" in present:
            parts["groups"] = "g_idx"
    return {role: f"{matrix}.{part}" for role, part in parts.items()}


def layout(
    how: Quantization, role: str, outputs: int, inputs: int
) -> tuple[tuple[str, ...], list[Shape]]:
    """The types and the shapes that such a tensor may have."""
    groups = -(-inputs // (how.group or inputs))
    match how.storage, role:
        case "fp8", "weight":
            return ("F8_E4M3",), [(outputs, inputs)]
        case "fp8", _:
            per_channel = [(outputs,)] if how.group is None else []
            per_tensor = [(), (1,), (1, 1)]
            return _SCALES, [(-(-outputs // how.block_rows), groups), *per_channel, *per_tensor]
        case _, "groups":
            return ("I32", "I64"), [(inputs,)]
        case "pack-quantized", "scales":
            return _SCALES, [(outputs, groups)]
        case "pack-quantized", "zeros":
            return ("I32",), [(outputs // 8, groups)]
        case "pack-quantized", _:
            return ("I32",), [(outputs, inputs // 8)]
        case _, "scales":
            return _SCALES, [(groups, outputs)]
        case _, "zeros":
            return ("I32",), [(groups, outputs // 8)]
        case "awq", _:
            return ("I32",), [(inputs, outputs // 8)]
        case _:
            return ("I32",), [(inputs // 8, outputs)]
