"""One rank's side of the encoder cache: receives crops, encodes them, and keeps the results."""

from collections.abc import Callable
from typing import Protocol

from safetensors.numpy import load
from torch import Tensor

from aioinfer.machine.device import Device
from aioinfer.runner.request_states import ReadPrompt
from aioinfer.specs.messages import EncoderWork, Pixels


class EncoderCall(Protocol):
    """An encoder's work on one crop, which a CPU does a slice at a time."""

    def advance(self, flops: float) -> None: ...

    def finish(self) -> Tensor: ...


class EncoderOutputs:
    def __init__(self, begin: Callable[[dict[str, Tensor]], EncoderCall], device: Device) -> None:
        """`begin` takes a crop's inputs, which are on the device."""
        self._begin = begin
        self._device = device
        self._arriving = bytearray()
        self._unfinished: dict[int, EncoderCall] = {}  # by crop
        self._features: dict[int, Tensor] = {}  # by crop

    def __getitem__(self, crop: int) -> Tensor:
        return self._features[crop]

    def update(self, work: EncoderWork, read: ReadPrompt) -> None:
        for crop in work.freed:
            del (self._features if crop in self._features else self._unfinished)[crop]
        for piece in work.pixels:
            if inputs := self._receive(piece, read):
                self._unfinished[piece.crop] = self._begin(inputs)
        for each in work.slices:
            if each.flops is None:
                self._features[each.crop] = self._unfinished.pop(each.crop).finish()
            else:
                self._unfinished[each.crop].advance(each.flops)

    def _receive(self, piece: Pixels, read: ReadPrompt) -> dict[str, Tensor] | None:
        if piece.is_first:  # this also drops an upload that was abandoned
            self._arriving.clear()
        self._arriving += read(piece.prompt, piece.length).data
        if not piece.is_last:
            return None
        arrays = load(bytes(self._arriving))
        self._arriving = bytearray()
        arrays.pop("padding")
        return {name: self._device.upload(array) for name, array in arrays.items()}
