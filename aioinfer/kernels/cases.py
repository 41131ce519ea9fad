"""Synthetic inputs for checking and timing kernels. Whatever a kernel must not read is NaN."""

from collections.abc import Sequence
from math import gcd, prod

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from aioinfer.kernels.batch import Batch, LowRank, SamplingMetadata
from aioinfer.kernels.quantized import Float8, Layout, Quantized, Weight, pack_float4, pack_int4
from aioinfer.specs.messages import SamplingParams
from aioinfer.specs.parallel import UNSHARDED, Shard

_PERIOD = 1_000_003  # a prime, so that no two rows of a larger tensor are alike


class Cases:
    """Makes seeded random inputs on the host, so that every device gets the same numbers."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        seed: int = 0,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        self._device = device
        self._dtype = dtype
        self._cache_dtype = cache_dtype or dtype
        self._random = np.random.default_rng(seed)
        self.pipelined = device.type != "cpu"
        """Whether the kernels are compiled, with pipelined loops whose races only long inputs show.
        """

    def normal(self, *shape: int, dtype: torch.dtype | None = None, scale: float = 1) -> Tensor:
        """Normal random values. To save time, a large tensor repeats its first million."""
        size = prod(shape)
        generated = self._random.standard_normal(min(size, _PERIOD), np.float32) * scale
        values = torch.from_numpy(generated).to(self._device, dtype or self._dtype)
        if size > _PERIOD:
            values = values.repeat(-(-size // _PERIOD))[:size]
        return values.view(shape)

    def coarse(self, tokens: int, size: int, layout: Layout | None = None) -> Tensor:
        """Activations that FP8 quantization, per token or per group, leaves unchanged.

        If `layout` may quantize its inputs to 4 bits, that leaves them unchanged too.
        """
        if layout is not None and layout.float4_inputs:
            values = self.normal(tokens, size, dtype=torch.float32, scale=2).round().clamp(-4, 4)
            values[:, ::16] = 6
            scales = 2.0 ** self.ints(self._random.integers(-3, 0, (tokens, -(-size // 16))))
            return (values * scales.repeat_interleave(16, 1)[:, :size]).to(self._dtype)
        values = self.normal(tokens, size, dtype=torch.float32, scale=128)
        values[:, ::128] = 448
        values = values.clamp(-448, 448).to(torch.float8_e4m3fn).float() / 128
        return values.to(self._dtype)

    def untied(self, tokens: int, experts: int) -> Tensor:
        """Router logits without ties, since kernels may break a tie differently."""
        places = self._random.random((tokens, experts)).argsort(1)
        return torch.from_numpy(places / -2).to(self._device, self._dtype)

    def weight(self, layout: Layout | None, outputs: int, inputs: int) -> Weight:
        """A weight whose outputs are about as large as its inputs."""
        if layout is None:
            return self.normal(outputs, inputs, scale=inputs**-0.5)
        return self.quantized(layout, outputs, inputs)

    def quantized(
        self, layout: Layout, outputs: int, inputs: int, reordered: bool = False
    ) -> Quantized:
        shape = outputs, inputs // gcd(layout.group or inputs, inputs)
        scales = torch.from_numpy(self._random.uniform(0.5, 1.5, shape) * inputs**-0.5)
        if layout.kind == "float8":
            values = self.normal(outputs, inputs, dtype=torch.float32)
            return Float8(values.to(torch.float8_e4m3fn), scales.float()).to(self._device)
        codes = self._nibbles(outputs, inputs)
        zeros = self._nibbles(*shape)
        if layout.kind == "mxfp4":
            exponents = (scales**3 * inputs / 3).log2().round() + 127
            return pack_float4(codes, exponents.to(self._device, torch.uint8), None)
        if layout.kind == "nvfp4":
            stored = (scales * inputs**0.5 * 64).to(torch.float8_e4m3fn).to(self._device)
            row_scales = (scales[:, 0] / 192).to(self._device)
            if layout.float4_inputs:
                return pack_float4(codes, stored, row_scales[:1].expand(outputs), 2**-8)
            return pack_float4(codes, stored, row_scales)
        order = torch.from_numpy(self._random.permutation(inputs)) if reordered else None
        return pack_int4(codes, zeros, (scales / 7).to(self._dtype), order).to(self._device)

    def _nibbles(self, rows: int, columns: int) -> Tensor:
        """As in `normal`, a large tensor repeats its first million values."""
        size = rows * columns
        generated = torch.from_numpy(self._random.integers(0, 16, min(size, _PERIOD), np.uint8))
        return generated.to(self._device).repeat(-(-size // _PERIOD))[:size].view(rows, columns)

    def batch(
        self,
        sequences: Sequence[tuple[int, int]],
        kv_heads: int,
        head_dim: int,
        block_size: int = 16,
        padding: int = 0,
        copies: int = 1,
        shard: Shard = UNSHARDED,
    ) -> tuple[Batch, Tensor]:
        """Return a batch of (new tokens, length) pairs in scattered blocks, and its KV cache.

        Each sequence occurs `copies` times, and the copies share their blocks. `block_size` counts
        the tokens of a block that the `shard` holds.
        """
        block_size *= shard.size
        counts, lengths = np.array(sequences).T
        needed = -(-lengths // block_size)
        blocks = np.split(1 + self._random.permutation(needed.sum()), needed.cumsum()[:-1])
        rows = self._random.permutation(len(sequences))
        table = np.zeros((len(rows) + 1, needed.max() + 1), np.int32)  # block 0 stays unused
        contexts = []
        for row, own_blocks, length in zip(rows, blocks, lengths, strict=True):
            table[row, : len(own_blocks)] = own_blocks
            contexts.append(
                (own_blocks[:, None] * block_size + np.arange(block_size)).ravel()[:length]
            )

        cache = self.normal((needed.sum() + 1) * block_size, 2, kv_heads, head_dim)
        unused = np.setdiff1d(np.arange(len(cache)), np.concatenate(contexts))
        cache.index_fill_(0, self.ints(unused).long(), torch.nan)
        sequences = [*sequences] * copies
        contexts *= copies
        counts, lengths = np.array(sequences).T

        def padded(parts: Sequence[ArrayLike], value: int) -> Tensor:
            return self.ints(np.concatenate([*parts, np.full(padding, value)]))

        positions = [np.arange(length - count, length) for count, length in sequences]
        slots = np.concatenate([own[new] for own, new in zip(contexts, positions, strict=True)])
        held_slots = np.where(slots % shard.size == shard.rank, slots // shard.size, -1)
        batch = Batch(
            tokens=padded([np.zeros(counts.sum())], 0),
            positions=padded(positions, 0),
            slot_mapping=padded([held_slots], -1),
            rows=padded([rows] * copies, len(rows)),
            query_start_loc=padded([[0], counts.cumsum()], counts.sum()),
            seq_lens=padded([lengths], 0),
            block_table=self.ints(table),
            block_size=block_size,
            shard=shard,
        )
        return batch, cache[shard.rank :: shard.size].contiguous().to(self._cache_dtype)

    def low_rank(
        self, ranks: Sequence[int], max_rank: int, inputs: int, parts: tuple[int, ...]
    ) -> LowRank:
        """An adapter table with a slot for each rank. Outputs are about as large as inputs."""
        padded_inputs = -(-inputs // 8) * 8
        outputs = sum(parts)
        first_up = 8 + len(parts) * padded_inputs
        table = torch.full(
            (len(ranks), max_rank, first_up + (outputs // 8 + 1) * 8),
            torch.nan,
            dtype=self._dtype,
            device=self._device,
        )
        down = (
            table[:, :, 8:first_up].unflatten(2, (len(parts), padded_inputs))[..., :inputs].zero_()
        )
        up = table[:, :, first_up : first_up + outputs].zero_()
        for slot, rank in enumerate(ranks):
            down[slot, :rank] = self.normal(rank, len(parts), inputs, scale=inputs**-0.5)
            up[slot, :rank] = self.normal(rank, outputs, scale=max(rank, 1) ** -0.5)
        return LowRank(down, up, parts)

    def sampling_metadata(self, requests: Sequence[SamplingParams]) -> SamplingMetadata:
        rows = self._random.permutation(len(requests))
        settings = np.empty((len(requests), 4), np.float32)
        settings[rows] = [
            (params.temperature, params.top_k, params.top_p, params.min_p) for params in requests
        ]
        random = [params for params in requests if params.temperature > 0]
        return SamplingMetadata(
            rows=self.ints(rows),
            positions=self.ints(self._random.integers(0, 100_000, len(requests))),
            noise_keys=self.ints(self._random.integers(-(2**31), 2**31, (len(requests), 2))),
            settings=torch.from_numpy(settings).to(self._device),
            random=bool(random),
            filtered=any(
                params.top_k > 0 or params.top_p < 1 or params.min_p > 0 for params in random
            ),
        )

    def ints(self, values: ArrayLike) -> Tensor:
        return torch.from_numpy(np.array(values, np.int32)).to(self._device)
