"""The C kernels and structs, as Python has to know them. team.c runs the calls."""

import ctypes
from ctypes import c_char_p, c_int64, c_void_p
from struct import Struct
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from aioinfer.kernels.native.library import load_library

# The numbers of pointers and integers, and then of floats, in each signature and struct.
_KERNELS = {
    "add_rms_norm": (6, 1),
    "hyper_connect": (8, 0),
    "gated": (4, 2),
    "rope_and_cache": (13, 1),
    "attend": (6, 0),
    "adapt": (10, 0),
    "pack": (2, 0),
    "multiply": (4, 0),
    "pack_tiles": (2, 0),
    "multiply_tiles": (5, 0),
    "multiply_stack": (9, 0),
    "multiply_staged": (9, 0),
    "convolve": (11, 0),
    "scan": (4, 0),
}
_STRUCTS = {
    "attention": Struct("16q2f"),
    "hyper_weights": Struct("7q2f"),
    "adapters": Struct("4q"),
    "matrix": Struct("4q"),
    "stack": Struct("13q"),
    "sequences": Struct("4q"),
    "scan": Struct("18q2f"),
}
_FEATURES = "lanes", "has_bfloat16", "has_vnni", "has_amx"
# The room in team.c's `struct call`.
_MAX_INTEGERS = 14
_MAX_FLOATS = 2


class Kernel:
    """A C kernel. Calling it runs it on all of this thread's OpenMP threads."""

    def __init__(self, library: ctypes.CDLL, name: str, integers: int, floats: int) -> None:
        self.__name__ = name
        self._run = library.run
        self._address = ctypes.cast(library[name], c_void_p).value
        padding = 8 * (_MAX_INTEGERS - integers), 4 * (_MAX_FLOATS - floats)
        self._call = Struct(f"q{integers}q{padding[0]}x{floats}f{padding[1]}x")

    def __call__(self, *args: object) -> None:
        if has_torch_function((None,)):  # a tape is being recorded
            handle_torch_function(self, (), *args)
        else:
            self._run(self.encode(args), 1)

    def encode(self, args: tuple[object, ...]) -> bytes:
        """A call of this kernel as a `struct call`."""
        return self._call.pack(self._address, *args)

    def run_all(self, calls: bytes) -> None:
        """Run encoded calls of any kernels in turn, without letting the threads sleep between."""
        self._run(calls, len(calls) // self._call.size)


class CStruct:
    """A C struct, which keeps alive the tensors that it points to. As an argument, it is its
    address."""

    def __init__(self, name: str, *fields: Tensor | float | None) -> None:
        self._fields = fields
        values = (address(x) if x is None or isinstance(x, Tensor) else x for x in fields)
        self._memory = ctypes.create_string_buffer(_STRUCTS[name].pack(*values))

    def __index__(self) -> int:
        return ctypes.addressof(self._memory)


def bind() -> Any:
    """Load the kernels that this processor has, with `lanes` (the floats in a vector) and a flag
    for each of its dot products."""
    library = load_library([] if torch.cpu._init_amx() else ["-DWITHOUT_AMX"])  # Linux grants AMX
    library.run.argtypes = c_char_p, c_int64
    library.run.restype = None
    features = {name: c_int64.in_dll(library, name).value for name in _FEATURES}
    kernels = {
        name: Kernel(library, name, *counts)
        for name, counts in _KERNELS.items()
        if hasattr(library, name)
    }
    return SimpleNamespace(**features, **kernels)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
