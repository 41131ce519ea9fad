"""Reduces PTX's many spellings of an instruction to the one that the core defines."""

import re
from functools import cache

from tests.kernels.emulator.library import Flow
from tests.kernels.emulator.ptx import Address, Statement, Vector

# Fences order what the emulator never reorders, and a warp's lanes already run together.
_NO_EFFECT = re.compile(
    r"fence\.|wgmma\.fence|bar\.warp\.sync|tcgen05\.(fence|wait|dealloc|relinquish_alloc_permit)"
)
_REDUNDANT_MODIFIER = re.compile(
    r"""
      sync | aligned | uni | cta_group::1
    | rn | approx | full            # results are rounded to the nearest, and never approximated
    | ca | cg | nc | L1::evict_\w+  # hints for caches
    | [vx]\d+ | m64n\d+k\d+         # sizes that the operands show
    """,
    re.VERBOSE,
)


def flow_of(statement: Statement) -> Flow:
    if _NO_EFFECT.match(statement.opcode):
        return Flow.SKIP
    match _plain(statement.opcode), statement.operands:
        case "bra", _:
            return Flow.BRANCH
        case "bar" | "barrier", ["0"]:
            return Flow.BARRIER
        case "ret" | "exit", _:
            return Flow.EXIT
    return Flow.NEXT


def handler_name(statement: Statement) -> str:
    """The opcode, with a last word for its form where the kinds of operands change its meaning."""
    opcode = _plain(statement.opcode)
    match opcode.split("."), statement.operands:
        case ["mov", _], [Vector(), _]:
            return f"{opcode}.unpack"
        case ["mov", _], [_, Vector()]:
            return f"{opcode}.pack"
        case ["wgmma", *_], [_, Vector(), *_]:
            return f"{opcode}.a_in_registers"
        case ["tcgen05", "mma", _], [_, Address(), *_]:
            return f"{opcode}.a_in_tensor_memory"
    return opcode


@cache
def _plain(opcode: str) -> str:
    opcode = re.sub(r"\.b(\d+)\b", r".u\1", opcode)  # untyped bits behave as unsigned integers
    opcode = re.sub(r"\.shared::\w+", ".shared", opcode)
    if ".ftz" in opcode and ".f32" in opcode:  # the core has a type that flushes to zero
        opcode = opcode.replace(".ftz", "").replace(".f32", ".f32ftz")
    return ".".join(part for part in opcode.split(".") if not _REDUNDANT_MODIFIER.fullmatch(part))
