"""Changes to logits that few requests ask for: masks, biases, a minimum length and penalties.

A row's settings are uploaded once. A step works on just the lines that have any, all together.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.machine.device import Device
from aioinfer.runner.request_states import RequestStates
from aioinfer.specs.messages import MAX_BIASES, Admission, Masks, SamplingParams

_LINES = 64  # at a time, which bounds the scratch memory
_FOR_EVER = 2**31 - 1
_MIN_PENALTY = 1e-20  # a smaller one makes a logit infinite, and then a mask makes it NaN


class LogitsProcessor:
    def __init__(self, rows: RequestStates, vocab_size: int, device: Device) -> None:
        self._rows = rows
        self._vocab_size = vocab_size
        self._device = device
        self._allowed = rows.table(-(-vocab_size // 8), dtype=torch.uint8)  # a bit for each token
        self._bias_tokens = rows.table(MAX_BIASES)
        self._bias_values = rows.table(MAX_BIASES, dtype=torch.float32)
        self._bias_ends = rows.table(MAX_BIASES)  # the position at which a bias lapses
        self._penalties = rows.table(3, dtype=torch.float32)  # repetition, frequency, presence
        self._prompt_lengths = rows.table()
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little")
        self._byte_biases = device.upload(np.where(bits, 0, -np.inf).astype(np.float32))
        self._kinds = (self._restrict, self._bias, self._penalize)
        self._uses = np.zeros((rows.padding + 1, len(self._kinds)), np.bool_)

    def admit(self, admitted: Sequence[Admission]) -> None:
        for each in admitted:
            how = each.sampling
            biased = bool(how.biases or how.min_tokens)
            self._uses[each.row] = bool(how.allowed_bits), biased, how.has_penalties
            if how.allowed_bits:
                self._store_allowed(each.row, how.allowed_bits)
            if biased:
                self._store_biases(each)
            if how.has_penalties:
                self._store_penalties(each)

    def any_in(self, rows: NDArray[np.int32]) -> bool:
        return bool(self._uses[rows].any())

    def apply(self, logits: Tensor, rows: NDArray[np.int32], positions: Tensor) -> None:
        """In place. Each line draws for one of `rows`, at one of `positions`."""
        for adjust, uses in zip(self._kinds, self._uses[rows].T, strict=True):
            chosen = np.flatnonzero(uses)
            for start in range(0, len(chosen), _LINES):
                some = chosen[start : start + _LINES]
                lines, their_rows = self._device.upload(np.stack([some, rows[some]]))
                longest = int(self._rows.upper_bounds[rows[some]].max())
                logits[lines] = adjust(logits[lines], their_rows, positions[lines, None], longest)

    def mask(self, logits: Tensor, lines: list[int], masks: Masks) -> None:
        """In place."""
        bits = np.frombuffer(masks.bits, np.uint8).reshape(len(lines), -1)
        for start in range(0, len(lines), _LINES):
            some, own = (
                self._device.upload(np.array(x[start : start + _LINES])) for x in (lines, bits)
            )
            logits.index_add_(0, some, self._as_biases(own))

    def dummy_run(self, logits: Tensor) -> None:
        """Take as much memory as any step can."""
        row = self._rows.padding
        everything = SamplingParams(allowed_bits=b"\1", biases={0: 1}, presence_penalty=1)
        self.admit([Admission(row, 0, 0, 0, 0, everything)])
        rows = self._device.upload(np.full(min(_LINES, len(logits)), row))
        for adjust in self._kinds:
            adjust(logits[:_LINES].clone(), rows, rows[:, None], self._rows.tokens.shape[1])

    def _store_allowed(self, row: int, bits: bytes) -> None:
        padded = bits.ljust(self._allowed.shape[1], b"\0")
        self._device.write(self._allowed[row], np.frombuffer(padded, np.uint8))

    def _store_biases(self, admission: Admission) -> None:
        """A minimum length is a bias against every stop token, which lapses."""
        how = admission.sampling
        earliest_stop = admission.prompt_length + how.min_tokens
        entries = [(token, bias, _FOR_EVER) for token, bias in how.biases.items()]
        entries += [(token, -np.inf, earliest_stop) for token in how.stop_tokens]
        columns = np.zeros((3, MAX_BIASES))
        columns.T[: len(entries)] = np.reshape(entries, (-1, 3))
        self._device.write(self._bias_tokens[admission.row], columns[0].astype(np.int32))
        self._device.write(self._bias_values[admission.row], columns[1].astype(np.float32))
        self._device.write(self._bias_ends[admission.row], columns[2].astype(np.int32))

    def _store_penalties(self, admission: Admission) -> None:
        how, row = admission.sampling, admission.row
        repetition = max(how.repetition_penalty, _MIN_PENALTY)
        penalties = [repetition, how.frequency_penalty, how.presence_penalty]
        self._device.write(self._penalties[row], np.array(penalties, np.float32))
        self._prompt_lengths[row].fill_(admission.prompt_length)

    def _restrict(self, logits: Tensor, rows: Tensor, _: Tensor, __: int) -> Tensor:
        return logits.add_(self._as_biases(self._allowed[rows]))

    def _as_biases(self, bits: Tensor) -> Tensor:
        return F.embedding(bits.int(), self._byte_biases).flatten(1)[:, : self._vocab_size]

    def _bias(self, logits: Tensor, rows: Tensor, lengths: Tensor, _: int) -> Tensor:
        lapsed = lengths >= self._bias_ends[rows]
        values = self._bias_values[rows].masked_fill_(lapsed, 0)
        return logits.scatter_add_(1, self._bias_tokens[rows].long(), values)

    def _penalize(self, logits: Tensor, rows: Tensor, lengths: Tensor, longest: int) -> Tensor:
        """Counted afresh from the row's tokens, so there is no state for a preemption to lose."""
        tokens = self._rows.tokens[:, :longest][rows]
        positions = torch.arange(tokens.shape[1], device=logits.device)
        present = positions < lengths
        replied = present & (positions >= self._prompt_lengths[rows, None])
        tokens = tokens.masked_fill_(~present, 0).long()
        seen = torch.zeros_like(logits).scatter_add_(1, tokens, present.float()) > 0
        counts = torch.zeros_like(logits).scatter_add_(1, tokens, replied.float())

        repetition, frequency, presence = self._penalties[rows].chunk(3, 1)
        damped = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(seen, damped, logits).addcmul_(counts, frequency, value=-1)
        return logits.addcmul_(counts.clamp_(max=1), presence, value=-1)
