"""An encoder-decoder's clips on one rank: encodes each, and fills its cross-attention cache.

A clip travels as a crop whose one span is the sequence's first token. The step that computes that
token therefore has a `Placement`, and the cache is written just before its forward pass.
"""

from collections.abc import Callable
from math import inf

import torch
from torch import Tensor

from aioinfer.layers.context import ForwardContext
from aioinfer.layers.cross_attention import write_entries
from aioinfer.machine.device import Device
from aioinfer.models.encoder_decoder import EncoderDecoder, Encoding
from aioinfer.runner.encoder_outputs import EncoderOutputs
from aioinfer.runner.kv_cache import KVCache
from aioinfer.runner.request_states import ReadPrompt
from aioinfer.specs.messages import ENCODER_CACHE_TOKENS, EncoderWork, Limits


class ClipInputs:
    def __init__(
        self,
        model: EncoderDecoder,
        kv_cache: KVCache,
        limits: Limits,
        device: Device,
        on_layer: Callable[[], None],
    ) -> None:
        self._model = model
        self._kv_cache = kv_cache
        self._block_size = limits.block_size
        self._device = device
        self._on_layer = on_layer
        self._outputs = EncoderOutputs(lambda inputs: self._begin(inputs["samples"]), device)

    def stage(self, work: EncoderWork, read: ReadPrompt) -> None:
        self._outputs.update(work, read)
        for placement in work.placements:
            self._store(self._outputs[placement.crop], self._slots(placement.row))

    def fill_with_noise(self, row: int) -> None:
        """Give a row the same made-up keys and values at every call, without the encoder's work."""
        slots = self._slots(row)
        generator = torch.Generator(self._device.id).manual_seed(0)
        for layer in self._model.cross_attentions:
            [cache] = self._kv_cache.layers[layer.cache].tensors
            shape = len(slots), cache[0].numel()
            write_entries(
                cache, slots, torch.randn(shape, generator=generator, device=slots.device)
            )

    def dummy_run(self) -> None:
        """Compile the encoder's kernels, and take as much memory as a full encoder cache does.

        The keys and values all go to one slot, which no sequence holds yet.
        """
        spec = self._model.spec
        device = self._device.id
        cached = torch.zeros(
            (ENCODER_CACHE_TOKENS, spec.hidden_size), dtype=self._model.dtype, device=device
        )
        encoded = self._begin(torch.zeros(1, device=device)).finish()
        cached[: len(encoded)] = encoded
        self._store(encoded, torch.zeros(len(encoded), dtype=torch.int64, device=device))

    def _begin(self, samples: Tensor) -> "_PausableEncoding":
        return _PausableEncoding(self._model.encode(samples), self._on_layer)

    def _store(self, encoded: Tensor, slots: Tensor) -> None:
        ctx = ForwardContext(self._model.kernels, [], self._kv_cache.layers, None, {})
        for layer in self._model.cross_attentions:
            layer.store(encoded, slots, ctx)
            self._on_layer()

    def _slots(self, row: int) -> Tensor:
        """Where the row's keys and values lie in every cross-attention layer's cache."""
        kv_cache = self._kv_cache
        table = kv_cache.block_tables[kv_cache.layers[self._model.cross_attentions[0].cache].group]
        positions = torch.arange(self._model.spec.encoder_tokens, device=self._device.id)
        size = self._block_size
        blocks: Tensor = table[row, positions // size]
        return (blocks * size + positions % size).long()


class _PausableEncoding:
    """An `EncoderCall` that pauses between the encoder's layers."""

    def __init__(self, encoding: Encoding, on_layer: Callable[[], None]) -> None:
        self._encoding = encoding
        self._on_layer = on_layer
        self._credit = 0.0
        self._result: Tensor | None = None

    def advance(self, flops: float) -> None:
        self._credit += flops
        while self._credit > 0 and self._result is None:
            try:
                self._credit -= next(self._encoding)
            except StopIteration as end:
                self._result = end.value
            self._on_layer()

    def finish(self) -> Tensor:
        self.advance(inf)
        assert self._result is not None
        return self._result
