"""Runs the PTX that Triton compiles for a real GPU, on a CPU and on CPU tensors.

    with emulating(90) as gpu:
        y = triton.activate(x, Activation("silu"))
    gpu.launches[0].bytes_read

Unlike Triton's interpreter, this tests the compiler's output: bfloat16, layouts, pipelining,
barriers and tensor-core instructions. Programs and warps run in a shuffled order, unwritten memory
holds NaN, and asynchronous work ends as late as it may. A race, or an address that is misaligned
or outside the launch's tensors, raises `Fault`.

The emulator cannot show speed, ptxas's own faults, races within a warp, missing proxy fences, or
the error of approximate instructions. An instruction that it lacks, such as an atomic or a TMA
copy, raises `Unsupported`: add it to the file of its kind in `core/`.

    gpu.py       stands in for the GPU, and compiles each launch
    ptx.py       reads PTX's syntax
    decoding.py  reduces an opcode to the spelling that the core knows
    kernel.py    assembles a kernel for the core, and launches it
    library.py   builds and loads the core
    serving.py   runs a whole server on the emulator
    core/        executes, in C++; start at machine.h and scheduler.cpp
"""

from tests.kernels.emulator.gpu import emulating
from tests.kernels.emulator.kernel import Fault, Kernel
from tests.kernels.emulator.ptx import Unsupported

__all__ = ["Fault", "Kernel", "Unsupported", "emulating"]
