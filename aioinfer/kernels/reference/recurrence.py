"""The kernels of recurrent layers: the convolution, the scan and the gated norm.

Short sequences of equal length are stepped through together. A long sequence is cut into chunks,
within which the recurrence is a few matrix products.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from aioinfer.kernels import Convolve, Scan
from aioinfer.kernels.batch import Batch
from aioinfer.kernels.recurrence import L2_EPS, SHORT, ScanInputs

_CHUNK = 64
_MAX_GROUP_SIZE = 16  # sequences in a group, which bounds the memory of the gathered states


class _Initial(NamedTuple):
    slots: Tensor
    fresh: Tensor  # the indices of the sequences that start from zeros

    def read(self, state: Tensor) -> Tensor:
        return state.index_select(0, self.slots).index_fill_(0, self.fresh, 0)


class _Sequences:
    """A batch's real sequences, on the host."""

    def __init__(self, batch: Batch) -> None:
        assert batch.initial_slots is not None
        fields = batch.query_start_loc, batch.initial_slots, batch.slot_mapping
        starts, initial, slots = (x.cpu().numpy().astype(np.int64) for x in fields)
        real = np.flatnonzero(np.diff(starts))
        self.starts = starts[real]
        self.counts = np.diff(starts)[real]
        self._initial = initial[real]
        self.slots = slots[: starts[-1]]
        self._device = batch.tokens.device

    def on_device(self, index: ArrayLike) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(index)).to(self._device)

    def initial(self, members: NDArray[np.intp] | slice) -> _Initial:
        slots = self._initial[members]
        return _Initial(self.on_device(slots.clip(0)), self.on_device(np.flatnonzero(slots < 0)))


def plan_causal_conv1d(batch: Batch) -> Convolve:
    host = _Sequences(batch)
    initial = host.initial(slice(None))
    indices = cache(partial(_conv_indices, host))

    def convolve(
        x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, silu: bool = True
    ) -> Tensor:
        windows, slots, histories = indices(len(weight) - 1)
        inputs = torch.cat([initial.read(state).flatten(0, 1), x])
        state[slots] = inputs[histories]
        total = x.new_zeros(x.shape, dtype=torch.float32)
        for rows_of_column, factor in zip(windows, weight, strict=True):
            total[: len(rows_of_column)].addcmul_(inputs.index_select(0, rows_of_column), factor)
        total = total if bias is None else total.add_(bias)
        return (F.silu(total, inplace=True) if silu else total).to(x.dtype)

    return convolve


def _conv_indices(host: _Sequences, history: int) -> list[Tensor]:
    """Each token's window of inputs, the slots to write, and the inputs to write to each.

    Inputs are rows of one tensor, which holds the sequences' histories and then all tokens.
    """
    sequence = np.arange(len(host.counts)).repeat(host.counts)[:, None]
    token = np.arange(len(sequence))[:, None] + np.arange(-history, 1)
    offset = token - host.starts[sequence]
    in_history = (sequence + 1) * history + offset
    in_step = len(host.counts) * history + token
    rows = np.where(offset < 0, in_history, in_step)
    kept = host.slots >= 0
    return [*map(host.on_device, (rows.T, host.slots[kept], rows[kept, 1:]))]


class _Terms(NamedTuple):
    """The recurrence's terms in float32, as [..., heads, tokens, size].

    Key heads are repeated for each head that shares them.
    """

    queries: Tensor
    keys: Tensor
    values: Tensor
    log_decay: Tensor  # of size 1, or for KDA of the keys' size
    gain: Tensor  # of size 1: dt, or sigmoid(beta)


class _Group(NamedTuple):
    tokens: Tensor  # [sequences, count]
    initial: _Initial
    writes: list[tuple[Tensor, Tensor]]
    """For each step, the sequences whose state is kept after it, and their slots."""


def plan_scan(batch: Batch) -> Scan:
    host = _Sequences(batch)
    groups = [_group(host, members) for members in _equal_lengths(host.counts)]

    def scan(inputs: ScanInputs, state: Tensor) -> Tensor:
        output = inputs.values.new_zeros(inputs.values.shape)
        delta_rule = inputs.beta is not None
        for tokens, initial, writes in groups:
            terms = _terms(inputs, tokens)
            current = initial.read(state)
            stepper = _token_steps if tokens.shape[1] <= SHORT else _chunk_steps
            steps = stepper(terms, current, delta_rule)
            results = []
            for result, (kept, slots) in zip(steps, writes, strict=True):
                results.append(result)
                if len(slots):
                    state[slots] = current if len(kept) == len(current) else current[kept]
            read = torch.cat(results, 2)
            if inputs.D is not None:
                read.addcmul_(terms.values, inputs.D[:, None, None])
            output[tokens] = read.transpose(1, 2).to(output.dtype)
        return output

    return scan


def _equal_lengths(counts: NDArray[np.int64]) -> Iterator[NDArray[np.intp]]:
    for count in np.unique(counts):
        members = np.flatnonzero(counts == count)
        max_members = _MAX_GROUP_SIZE if count <= SHORT else 1
        for start in range(0, len(members), max_members):
            yield members[start : start + max_members]


def _group(host: _Sequences, members: NDArray[np.intp]) -> _Group:
    count = host.counts[members[0]]
    tokens = host.starts[members, None] + np.arange(count)
    size = 1 if count <= SHORT else _CHUNK
    step_ends = np.minimum(np.arange(0, count, size) + size, count) - 1
    writes = [
        (host.on_device(np.flatnonzero(slots >= 0)), host.on_device(slots[slots >= 0]))
        for slots in host.slots[tokens[:, step_ends].T]
    ]
    return _Group(host.on_device(tokens), host.initial(members), writes)


def _terms(inputs: ScanInputs, tokens: Tensor) -> _Terms:
    queries, keys, values, dt = (x[tokens].float() for x in inputs[:4])
    dt = dt + inputs.dt_bias
    if inputs.min_log_decay is None:
        gain = F.softplus(dt)
        log_decay = (gain * inputs.A)[..., None]
    else:
        by_head = dt.unflatten(2, (len(inputs.A), -1))
        log_decay = inputs.min_log_decay * (by_head * -inputs.A[:, None]).sigmoid()
    if inputs.beta is not None:
        gain = inputs.beta[tokens].float().sigmoid()
        queries, keys = _l2_normalize(queries) * keys.shape[-1] ** -0.5, _l2_normalize(keys)
    sharing = values.shape[2] // keys.shape[2]
    return _Terms(
        *(x.transpose(1, 2).repeat_interleave(sharing, 1) for x in (queries, keys)),
        *(x.transpose(1, 2) for x in (values, log_decay, gain[..., None])),
    )


def _l2_normalize(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS)


def _token_steps(terms: _Terms, state: Tensor, delta_rule: bool) -> Iterator[Tensor]:
    """Yield each token's output, after advancing `state` past that token in place."""
    for query, key, value, log_decay, gain in zip(*(x.split(1, 2) for x in terms), strict=True):
        state *= log_decay.exp()
        update = gain * (value - key @ state.mT if delta_rule else value)
        yield query @ state.addcmul_(update.mT, key).mT


def _chunk_steps(terms: _Terms, state: Tensor, delta_rule: bool) -> Iterator[Tensor]:
    """Yield each chunk's outputs, after advancing `state` past that chunk in place."""
    chunks = zip(*(x.split(_CHUNK, 2) for x in terms), strict=True)
    for queries, keys, values, log_decay, gain in chunks:
        since_start = log_decay.cumsum(2)
        decay = since_start.exp()
        query_key, key_key = _decayed_products(queries, keys, since_start)
        if delta_rule:  # each update corrects for those before it, which is a triangular system
            updates = torch.linalg.solve_triangular(
                key_key.mul_(gain),
                gain * (values - (decay * keys) @ state.mT),
                upper=False,
                unitriangular=True,
            )
        else:
            updates = gain * values
        output = (decay * queries) @ state.mT + query_key @ updates
        until_end = (since_start[:, :, -1:] - since_start).exp_()
        state.mul_(decay[:, :, -1:]).add_(updates.mT @ (until_end * keys))
        yield output


def _decayed_products(queries: Tensor, keys: Tensor, since_start: Tensor) -> tuple[Tensor, Tensor]:
    """The products of queries and of keys with the keys up to their own, as [later, earlier]."""
    # The logarithm is positive only above the diagonal, where it could overflow.
    between = (since_start[..., None, :] - since_start[..., None, :, :]).clamp_(max=0).exp_()
    if since_start.shape[-1] == 1:
        products = [(x @ keys.mT).mul_(between[..., 0]) for x in (queries, keys)]
    else:
        between *= keys[..., None, :, :]
        products = [(between @ x[..., None])[..., 0] for x in (queries, keys)]
    return products[0].tril_(), products[1].tril_()


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, gate_first: bool, sigmoid: bool = False
) -> Tensor:
    hidden = x.float()
    activated_gate = gate.float().sigmoid() if sigmoid else F.silu(gate.float())
    if gate_first:
        hidden = hidden * activated_gate
    normed = F.rms_norm(hidden.unflatten(1, weight.shape), weight.shape[1:], eps=eps)
    normed = normed.mul_(weight).flatten(1)
    return (normed if gate_first else normed.mul_(activated_gate)).to(x.dtype)
