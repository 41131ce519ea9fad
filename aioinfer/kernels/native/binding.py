"""The C functions and structs, as ctypes has to know them."""

import ctypes
from ctypes import c_float, c_int64, c_void_p
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from aioinfer.kernels.native.library import load_library
from aioinfer.kernels.native.tape import call

# The numbers of pointers, integers and floats in each signature, which has them in that order.
_FUNCTIONS = {
    "add_rms_norm": (4, 2, 1),
    "gated": (2, 2, 2),
    "rope_and_cache": (7, 5, 1),
    "attend": (5, 0, 0),
    "adapt": (5, 5, 0),
    "pack": (2, 0, 0),
    "multiply": (3, 1, 0),
    "multiply_stack": (6, 3, 0),
    "convolve": (6, 3, 0),
    "scan": (4, 0, 0),
}
_AMX_FUNCTIONS = {"pack_tiles": (2, 0, 0), "multiply_tiles": (4, 1, 0)}
_STRUCTS = {
    "attention": (4, 8, 2),
    "adapters": (3, 1, 0),
    "matrix": (1, 3, 0),
    "stack": (6, 7, 0),
    "sequences": (3, 1, 0),
    "scan": (8, 10, 1),
}


def _types(pointers: int, integers: int, floats: int) -> list[type]:
    return [c_void_p] * pointers + [c_int64] * integers + [c_float] * floats


_CLASSES = {
    name: type(
        name, (ctypes.Structure,), {"_fields_": [(f"_{n}", x) for n, x in enumerate(_types(*each))]}
    )
    for name, each in _STRUCTS.items()
}


def bind() -> Any:
    """Load the C functions, with `lanes` (the floats in a vector) and `has_amx`."""
    library = load_library()
    has_amx = hasattr(library, "multiply_tiles") and torch.cpu._init_amx()  # Linux must grant it
    bound = SimpleNamespace(lanes=c_int64.in_dll(library, "lanes").value, has_amx=has_amx)
    for name, counts in (_FUNCTIONS | _AMX_FUNCTIONS if has_amx else _FUNCTIONS).items():
        function = getattr(library, name)
        function.argtypes = _types(*counts)
        function.restype = None
        setattr(bound, name, partial(call, function))
    return bound


def struct(name: str, *fields: Tensor | float | None) -> object:
    """A pointer to a new C struct, which keeps alive the tensors that it points to."""
    made = _CLASSES[name](*(x.data_ptr() if isinstance(x, Tensor) else x for x in fields))
    made.kept_alive = fields
    return ctypes.byref(made)


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
