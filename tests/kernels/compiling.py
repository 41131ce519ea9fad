"""Compiles a recorded launch for a GPU that need not be there, and reads the result."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import torch
import triton
from triton.compiler import ASTSource

from aioinfer.kernels import triton as kernels
from aioinfer.kernels.cases import Cases
from tests.kernels.dry_run import GPUS, backend_of, recording


@dataclass
class Binary:
    registers: int
    spilled: int
    """Bytes of stack and local memory."""
    shared_memory: int
    ptx: str


def compile_launch(launch):
    backend = backend_of(launch.capability)
    options, signature, constants, attributes = launch.kernel._pack_args(
        backend, launch.options, *launch.bind()
    )
    source = ASTSource(launch.kernel, signature, constants, attributes)
    compiled = triton.compile(source, target=backend.target, options=options.__dict__)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    usage = {name: int(size) for name, size in re.findall(r"(\w+):(\d+)", report)}
    return Binary(
        registers=usage["REG"],
        spilled=usage["STACK"] + usage["LOCAL"],
        shared_memory=compiled.metadata.shared,
        ptx=compiled.asm["ptx"],
    )


def launches_of(shape, capability, dtype=torch.bfloat16, cache_dtype=None):
    """One launch of each variant that a `KernelShape` runs."""
    with recording(capability) as recorder:
        list(shape.results(kernels, Cases(torch.device("meta"), dtype, cache_dtype=cache_dtype)))
    return list({launch.variant: launch for launch in recorder.launches}.values())


def assert_fits(launch):
    binary = compile_launch(launch)
    assert binary.spilled == 0, f"{launch.name} spills"
    room = GPUS[launch.capability].shared_memory
    assert binary.shared_memory <= room, f"{launch.name} needs too much shared memory"
    return binary
