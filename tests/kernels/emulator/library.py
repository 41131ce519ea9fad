"""Builds the emulator's C++ core for this processor, loads it, and mirrors its structures."""

import ctypes
import fcntl
import hashlib
import os
import platform
import re
import subprocess
from ctypes import POINTER, c_char_p, c_int, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from pathlib import Path

_SOURCES = sorted(Path(__file__).with_name("core").iterdir())
_COMMAND = [
    "g++",
    "-std=c++20",
    "-O2",
    "-ftree-vectorize",
    "-march=native" if platform.machine() == "x86_64" else "-mcpu=native",
    "-ffp-contract=off",  # only PTX says which products and sums are fused
    "-fwrapv",  # PTX's signed integers wrap around
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-semantic-interposition",
    "-fPIC",
    "-shared",
    "-xc++",
]


class Flow(IntEnum):
    NEXT = 0
    SKIP = 1
    BRANCH = 2
    BARRIER = 3
    EXIT = 4


class Instruction(ctypes.Structure):
    _fields_ = (
        ("run", c_void_p),
        ("operands", c_void_p),
        ("vector_size", c_int),
        ("guard", c_int),
        ("guard_negated", c_int),
        ("flow", c_int),
        ("target", c_int),
    )


class Span(ctypes.Structure):
    _fields_ = (("address", c_uint64), ("size", c_uint64))


class Launch(ctypes.Structure):
    _fields_ = (
        ("code", POINTER(Instruction)),
        ("initial_values", POINTER(c_uint64)),
        ("register_count", c_int),
        ("warp_count", c_int),
        ("grid", c_int * 3),
        ("shared_bytes", c_int),
        ("spans", POINTER(Span)),
        ("span_count", c_int),
        ("seed", c_int),
    )


class Outcome(ctypes.Structure):
    _fields_ = (
        ("instructions", c_uint64),
        ("tensor_instructions", c_uint64),
        ("tensor_flops", c_uint64),
        ("bytes_read", c_uint64),
        ("bytes_written", c_uint64),
        ("fault", c_char_p),
        ("address", c_uint64),
        ("instruction", c_int),
        ("program", c_int * 3),
    )


@cache
def core() -> ctypes.CDLL:
    library = ctypes.CDLL(str(_built()))
    library.find_handler.argtypes = c_char_p, c_int
    library.find_handler.restype = c_void_p
    library.run_launch.argtypes = POINTER(Launch), POINTER(Outcome)
    library.run_launch.restype = None
    return library


def _built() -> Path:
    """Of several processes that find no library, one builds it and the others wait."""
    features = re.findall(r"^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text(), re.M)
    recipe = repr([_COMMAND, features[:1], *(path.read_text() for path in _SOURCES)])
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "aioinfer-tests")
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / f"emulator-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            draft = library.with_suffix(".draft")
            # As one unit, since parsing the standard headers takes longer than most files do.
            unit = "".join(f'#include "{path}"\n' for path in _SOURCES if path.suffix == ".cpp")
            subprocess.run([*_COMMAND, "-", "-o", draft], input=unit, text=True, check=True)
            draft.replace(library)
    return library
