"""Launches a kernel on its tensors' device: compiled on a GPU, and interpreted on a CPU.

TRITON_INTERPRET would choose for the whole process and its children, and only if it were set before
anything had imported Triton, which transformers may do at any time.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton import JITFunction
from triton.language import core  # noqa: F401
from triton.runtime import interpreter

Grid = tuple[int, ...]


def launch(kernel: Any, grid: Grid, *args: Any, **options: Any) -> None:
    if args[0].is_cpu:
        interpret(kernel, grid, *args, **options)
    else:
        kernel.run(*args, grid=grid, warmup=False, **options)


def interpret(kernel: Any, grid: Grid, *args: Any, **options: Any) -> None:
    """Run the programs one after another, in numpy."""
    patches = interpreter._patch_lang(_call)  # patches `tl` and `core`, found in its globals

    def start(_: object) -> Grid:
        """After the executor's patches, mend loop bounds: Triton 3.6's fail with NumPy 2.4."""
        patches.set_attr(tl.tensor, "__index__", lambda scalar: scalar.handle.data.item())
        return grid

    try:
        patches.set_attr(JITFunction, "__call__", _call)
        executor = interpreter.GridExecutor(_for_numpy(kernel.fn), kernel.arg_names, start)
        with np.errstate(all="ignore"):
            executor(*args, **options)
    finally:
        patches.restore()


def _call(function: Any, *args: Any, **options: Any) -> Any:
    return _for_numpy(function.fn)(*args, **options)


@cache
def _for_numpy(function: Callable[..., Any]) -> Any:
    return interpreter.FunctionRewriter(function).rewrite_ast()


def blocks_of(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The smallest power of two that is not below `size`."""
    return 1 << (size - 1).bit_length()
