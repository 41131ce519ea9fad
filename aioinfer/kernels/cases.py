"""Made-up inputs for kernels. All that a kernel must not read is NaN, or points to NaN."""

from collections.abc import Sequence
from math import gcd, prod

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from aioinfer.kernels.batch import Batch, LowRank, SamplingMetadata
from aioinfer.kernels.quantized import Float8, Layout, Quantized, Weight, pack_float4, pack_int4
from aioinfer.specs.messages import SamplingParams

_PERIOD = 1_000_003  # a prime, so that no two rows of a larger tensor are alike


class Cases:
    """Seeded, and drawn on the host, so that every device gets the same numbers."""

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
        """Whether loops load ahead into a ring of buffers, where only a long one shows a race."""

    def normal(self, *shape: int, dtype: torch.dtype | None = None, scale: float = 1) -> Tensor:
        """Drawing is slow, so a large tensor repeats its first million values."""
        size = prod(shape)
        drawn = self._random.standard_normal(min(size, _PERIOD), np.float32) * scale
        values = torch.from_numpy(drawn).to(self._device, dtype or self._dtype)
        if size > _PERIOD:
            values = values.repeat(-(-size // _PERIOD))[:size]
        return values.view(shape)

    def coarse(self, tokens: int, size: int, layout: Layout | None = None) -> Tensor:
        """Values that rounding to 8 bits, by token or by group, leaves unchanged.

        For a `layout` whose inputs may be rounded to 4 bits, that rounding leaves them unchanged.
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
        """A router's logits. Among equal ones, the choice would be open."""
        places = self._random.random((tokens, experts)).argsort(1)
        return torch.from_numpy(places / -2).to(self._device, self._dtype)

    def weight(self, layout: Layout | None, outputs: int, inputs: int) -> Weight:
        """It makes values of about the size of its inputs."""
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
        codes, zeros = self._nibbles(outputs, inputs), self._nibbles(*shape)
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
        drawn = torch.from_numpy(self._random.integers(0, 16, min(size, _PERIOD), np.uint8))
        return drawn.to(self._device).repeat(-(-size // _PERIOD))[:size].view(rows, columns)

    def batch(
        self,
        sequences: Sequence[tuple[int, int]],
        kv_heads: int,
        head_dim: int,
        block_size: int = 16,
        padding: int = 0,
        copies: int = 1,
    ) -> tuple[Batch, Tensor]:
        """From (new tokens, length) pairs to a batch in scattered blocks, and its KV cache.

        Each sequence is there `copies` times, in the same blocks.
        """
        counts, lengths = np.array(sequences).T
        needed = -(-lengths // block_size)
        blocks = np.split(1 + self._random.permutation(needed.sum()), needed.cumsum()[:-1])
        rows = self._random.permutation(len(sequences))
        table = np.zeros((len(rows) + 1, needed.max() + 1), np.int32)  # block 0 is nobody's
        contexts = []
        for row, own, length in zip(rows, blocks, lengths, strict=True):
            table[row, : len(own)] = own
            contexts.append((own[:, None] * block_size + np.arange(block_size)).ravel()[:length])

        cache = self.normal((needed.sum() + 1) * block_size, 2, kv_heads, head_dim)
        unused = np.setdiff1d(np.arange(len(cache)), np.concatenate(contexts))
        cache.index_fill_(0, self.ints(unused).long(), torch.nan)
        sequences, contexts = [*sequences] * copies, contexts * copies
        counts, lengths = np.array(sequences).T

        def padded(parts: Sequence[ArrayLike], value: int) -> Tensor:
            return self.ints(np.concatenate([*parts, np.full(padding, value)]))

        positions = [np.arange(length - count, length) for count, length in sequences]
        batch = Batch(
            tokens=padded([np.zeros(counts.sum())], 0),
            positions=padded(positions, 0),
            slot_mapping=padded(
                [slots[new] for slots, new in zip(contexts, positions, strict=True)], -1
            ),
            rows=padded([rows] * copies, len(rows)),
            query_start_loc=padded([[0], counts.cumsum()], counts.sum()),
            seq_lens=padded([lengths], 0),
            block_table=self.ints(table),
            block_size=block_size,
        )
        return batch, cache.to(self._cache_dtype)

    def low_rank(
        self, ranks: Sequence[int], max_rank: int, inputs: int, parts: tuple[int, ...]
    ) -> LowRank:
        """A slot for each rank, which makes values of about the size of its inputs."""
        line, outputs = -(-inputs // 8) * 8, sum(parts)
        first_up = 8 + len(parts) * line
        table = torch.full(
            (len(ranks), max_rank, first_up + (outputs // 8 + 1) * 8),
            torch.nan,
            dtype=self._dtype,
            device=self._device,
        )
        down = table[:, :, 8:first_up].unflatten(2, (len(parts), line))[..., :inputs].zero_()
        up = table[:, :, first_up : first_up + outputs].zero_()
        for slot, rank in enumerate(ranks):
            down[slot, :rank] = self.normal(rank, len(parts), inputs, scale=inputs**-0.5)
            up[slot, :rank] = self.normal(rank, outputs, scale=max(rank, 1) ** -0.5)
        return LowRank(down, up, parts)

    def draw(self, lines: Sequence[SamplingParams]) -> SamplingMetadata:
        rows = self._random.permutation(len(lines))
        settings = np.empty((len(lines), 4), np.float32)
        settings[rows] = [(how.temperature, how.top_k, how.top_p, how.min_p) for how in lines]
        random = [how for how in lines if how.temperature > 0]
        return SamplingMetadata(
            rows=self.ints(rows),
            positions=self.ints(self._random.integers(0, 100_000, len(lines))),
            noise_keys=self.ints(self._random.integers(-(2**31), 2**31, (len(lines), 2))),
            settings=torch.from_numpy(settings).to(self._device),
            random=bool(random),
            filtered=any(how.top_k > 0 or how.top_p < 1 or how.min_p > 0 for how in random),
        )

    def ints(self, values: ArrayLike) -> Tensor:
        return torch.from_numpy(np.array(values, np.int32)).to(self._device)
