"""The convolution, scan and gated norm of recurrent layers."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from aioinfer.kernels import Kernels
from aioinfer.kernels.batch import Batch
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.recurrence import CONV_WIDTH, SHORT, ScanInputs
from aioinfer.kernels.shapes import KernelShape

Start = Literal["fresh", "own", "other"]
"""A sequence starts from zeros, from the slot that it then overwrites, or from another."""

# A decode, a decode with drafts, a short prompt, and two long ones that end inside a chunk.
_MIXED: list[tuple[int, Start]] = [(1, "own"), (3, "own"), (2, "fresh"), (19, "other"), (70, "own")]
_DEEP: list[tuple[int, Start]] = [(600, "fresh")]


def recurrent_batch(
    cases: Cases, sequences: Sequence[tuple[int, Start]], padding: int = 0
) -> tuple[Batch, Tensor]:
    """Return a batch that stores every state that it can, and which slots start with a state.

    Slot 0 stays unused.
    """
    initial = []
    slots = []
    used = 1
    for count, start in sequences:
        initial.append(-1 if start == "fresh" else used)
        if start == "other":
            used += 1
        kept = count if count <= SHORT else 1
        slots += [-1] * (count - kept) + list(range(used, used + kept))
        used += kept
    counts = np.array([count for count, _ in sequences] + [0] * padding)
    zeros = cases.ints(np.zeros(len(slots) + padding))
    batch = Batch(
        tokens=zeros,
        positions=zeros,
        slot_mapping=cases.ints(slots + [-1] * padding),
        rows=zeros[: len(counts)],
        query_start_loc=cases.ints([0, *counts.cumsum()]),
        seq_lens=cases.ints(counts),
        block_table=zeros[None],
        block_size=1,
        initial_slots=cases.ints(initial + [-1] * padding),
    )
    return batch, cases.ints(np.isin(np.arange(used), initial)).bool()


def states(cases: Cases, filled: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    unread = ~filled.view(-1, *[1] * len(shape))
    return cases.normal(len(filled), *shape, dtype=dtype).masked_fill_(unread, torch.nan)


class CausalConvShape(KernelShape, frozen=True, kw_only=True):
    channels: int
    stride: int
    """The stride between two tokens' inputs."""
    bias: bool = False
    width: int = CONV_WIDTH
    silu: bool = True

    kernel = "plan_causal_conv1d"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        batch, filled = recurrent_batch(cases, _MIXED, padding=2)
        x = cases.normal(len(batch.tokens), self.stride)[:, : self.channels]
        weight = cases.normal(self.width, self.channels, dtype=torch.float32)
        bias = cases.normal(self.channels, dtype=torch.float32) if self.bias else None
        state = states(cases, filled, self.width - 1, self.channels)
        yield kernels.plan_causal_conv1d(batch)(x, weight, bias, state, self.silu)[:-2]
        yield state


class ScanShape(KernelShape, frozen=True, kw_only=True):
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    delta_rule: bool
    min_log_decay: float | None = None

    kernel = "plan_scan"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        sequences = _MIXED + _DEEP if cases.pipelined else _MIXED
        batch, filled = recurrent_batch(cases, sequences, padding=2)
        state = states(cases, filled, self.heads, self.value_dim, self.key_dim, dtype=torch.float32)
        yield kernels.plan_scan(batch)(self.inputs(cases, len(batch.tokens)), state)[:-2].flatten(1)
        yield state.flatten(1)

    def inputs(self, cases: Cases, tokens: int) -> ScanInputs:
        """Queries and keys are correlated, as they are after a SiLU, and the decay is slow."""
        sizes = [self.key_heads * self.key_dim] * 2 + [self.heads * self.value_dim]
        queries, keys, values = cases.normal(tokens, sum(sizes)).split(sizes, 1)
        dt, beta = cases.normal(tokens, 2 * self.heads).chunk(2, 1)
        dt_bias, log_rates, D = (cases.normal(self.heads, dtype=torch.float32) for _ in range(3))
        A = log_rates.exp() / -50
        if self.min_log_decay is not None:  # some channels forget at once, and most slowly
            dt = cases.normal(tokens, self.heads * self.key_dim)
            dt_bias = cases.normal(self.heads * self.key_dim, dtype=torch.float32, scale=4) - 4
            A = -(log_rates / 4).exp()
        return ScanInputs(
            queries.add_(0.5).unflatten(1, (self.key_heads, -1)),
            keys.add_(0.5).unflatten(1, (self.key_heads, -1)),
            values.unflatten(1, (self.heads, -1)),
            dt,
            dt_bias,
            A,
            D=None if self.delta_rule else D,
            beta=beta if self.delta_rule else None,
            min_log_decay=self.min_log_decay,
        )


class GatedRMSNormShape(KernelShape, frozen=True, kw_only=True):
    groups: int
    size: int
    gate_stride: int
    gate_first: bool
    sigmoid: bool = False

    kernel = "gated_rms_norm"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        x = cases.normal(3, self.groups * self.size)
        gate = cases.normal(3, self.gate_stride)[:, : x.shape[1]]
        weight = cases.normal(self.groups, self.size, dtype=torch.float32)
        yield kernels.gated_rms_norm(x, gate, weight, 1e-6, self.gate_first, self.sigmoid)
