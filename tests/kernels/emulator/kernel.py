"""Assembles a kernel's PTX into the core's instructions, and launches it on CPU tensors."""

import ctypes
import re
import struct
from array import array
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from tests.kernels.emulator import decoding, ptx
from tests.kernels.emulator.library import Flow, Instruction, Launch, Outcome, Span, core
from tests.kernels.emulator.ptx import Statement, Unsupported, Vector

_GRID_SIZES = ("%nctaid.x", "%nctaid.y", "%nctaid.z")
_SET_BY_CORE = ("%tid.x", "%ctaid.x", "%ctaid.y", "%ctaid.z")  # in scheduler.cpp's order
_SHARED_BASE = 1024  # as in memory.h
_UNWRITTEN = 0x7FC0_7FFF_7FC0_7FFF  # NaN as any float, and far out of bounds as an address


class Fault(AssertionError):
    """A kernel did what a GPU would trap on, or what it would do differently from run to run."""


@dataclass(frozen=True)
class Executed:
    """What one launch did. These are counts, and say nothing certain about time on a GPU."""

    name: str
    grid: tuple[int, int, int]
    instructions: int
    """One for each warp that reaches an instruction."""
    tensor_instructions: int
    """One for each warp's `mma`, each warp group's `wgmma`, and each `tcgen05.mma`."""
    tensor_flops: int
    bytes_read: int
    """From global memory, as if there were no cache."""
    bytes_written: int


class Kernel:
    def __init__(self, text: str, shared_bytes: int = 0) -> None:
        self._entry = entry = ptx.parse(text)
        self._shared_bytes = shared_bytes
        given = (*_SET_BY_CORE, *_GRID_SIZES, *entry.parameters)
        self._registers = {name: number for number, name in enumerate(given)}
        self._operands: list[array] = []  # kept alive for the instructions that point to them
        self._code = (Instruction * len(entry.statements))(*map(self._assemble, entry.statements))
        self._initial_values = array(
            "Q", [0 if name in given else _initial_value(name) for name in self._registers]
        )

    def launch(
        self, grid: tuple[int, ...], arguments: Mapping[str, Tensor | float], seed: int = 0
    ) -> Executed:
        """`arguments` are in the kernel's order. `seed` chooses the order of programs and warps."""
        grid = (*grid, 1, 1)[:3]
        values = self._initial_values[:]
        for name, size in zip(_GRID_SIZES, grid, strict=True):
            values[self._registers[name]] = size
        # Triton adds parameters for scratch memory, which stay null.
        parameters = self._entry.parameters.items()
        for (name, kind), argument in zip(parameters, arguments.values(), strict=False):
            values[self._registers[name]] = _bits_of(argument, kind)

        tensors = {name: each for name, each in arguments.items() if isinstance(each, Tensor)}
        spans = {_span_of(tensor) for tensor in tensors.values()}
        launch = Launch(
            code=self._code,
            initial_values=(ctypes.c_uint64 * len(values)).from_buffer(values),
            register_count=len(values),
            warp_count=self._entry.threads // 32,
            grid=grid,
            shared_bytes=self._shared_bytes,
            spans=(Span * len(spans))(*spans),
            span_count=len(spans),
            seed=seed,
        )
        core().run_launch(launch, outcome := Outcome())
        if outcome.fault:
            raise Fault(self._describe(outcome, tensors))
        return Executed(
            self._entry.name,
            grid,
            outcome.instructions,
            outcome.tensor_instructions,
            outcome.tensor_flops,
            outcome.bytes_read,
            outcome.bytes_written,
        )

    def _assemble(self, statement: Statement) -> Instruction:
        instruction = Instruction(guard=-1, flow=decoding.flow_of(statement))
        if statement.guard:
            instruction.guard = self._register(statement.guard.removeprefix("!"))
            instruction.guard_negated = statement.guard.startswith("!")
        if instruction.flow == Flow.BRANCH:
            instruction.target = self._entry.target_of(statement)
        elif instruction.flow == Flow.NEXT:
            operands = statement.operands
            names = [name for each in operands for name in ([each] if type(each) is str else each)]
            self._operands.append(numbers := array("i", map(self._register, names)))
            instruction.operands, _ = numbers.buffer_info()
            instruction.vector_size = next((len(x) for x in operands if type(x) is Vector), 1)
            instruction.run = _handler(statement)
        return instruction

    def _register(self, name: str) -> int:
        return self._registers.setdefault(name, len(self._registers))

    def _describe(self, outcome: Outcome, tensors: Mapping[str, Tensor]) -> str:
        statement = self._entry.statements[outcome.instruction]
        message = (
            f"{outcome.fault.decode()}: {statement.opcode} at {statement.source}, "
            f"in program {tuple(outcome.program)} of {self._entry.name}"
        )
        if outcome.address >> 32 and tensors:
            name = min(tensors, key=lambda name: _distance(outcome.address, tensors[name]))
            return f"{message}, at byte {outcome.address - tensors[name].data_ptr()} of `{name}`"
        return f"{message}, at address {outcome.address}" if outcome.address else message


def _handler(statement: Statement) -> int:
    name = decoding.handler_name(statement)
    if handler := core().find_handler(name.encode(), len(statement.operands)):
        return handler
    raise Unsupported(
        f"The emulator has no {name} with {len(statement.operands)} operands, "
        f"which {statement.source} needs for {statement.opcode}."
    )


def _initial_value(name: str) -> int:
    if re.fullmatch(r"%[a-z]{1,2}\d+", name):
        return _UNWRITTEN
    if re.fullmatch(r"0[fFdD][0-9A-Fa-f]+", name):  # the bits of a float
        return int(name[2:], 16)
    if re.fullmatch(r"-?(0x[0-9A-Fa-f]+|\d+)U?", name):
        return int(name.removesuffix("U"), 0) % 2**64
    if name == "global_smem":
        return _SHARED_BASE
    if name.isidentifier():  # a register that inline assembly declares
        return _UNWRITTEN
    raise Unsupported(f"The emulator does not know the operand {name}.")


def _bits_of(argument: Tensor | float, kind: str) -> int:
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    if kind == "f32":
        return int.from_bytes(struct.pack("<f", argument), "little")
    return int(argument) % 2**64


def _span_of(tensor: Tensor) -> tuple[int, int]:
    """The whole storage, since a kernel may be given a view and the strides to go beyond it."""
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes()


def _distance(address: int, tensor: Tensor) -> int:
    start, size = _span_of(tensor)
    return max(start - address, address - (start + size - 1), 0)
