"""Logits processors: grammars, allowed tokens, biases, `min_tokens`, penalties and `bad_words`.

A sequence's parameters are uploaded once, at admission. Each processor then works on only those
rows of logits that need it, in one batch.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.machine.device import Device
from aioinfer.runner.request_states import RequestStates, any_at
from aioinfer.runner.whisper_rules import WhisperRulesProcessor
from aioinfer.specs.messages import (
    MAX_BAD_WORD_TOKENS,
    MAX_BIASES,
    Admission,
    Masks,
    SamplingParams,
)

_CHUNK_SIZE = 64  # rows of logits at a time, which bounds the scratch memory
_NEVER_EXPIRES = 2**31 - 1
_MIN_PENALTY = 1e-20  # a smaller one makes a logit infinite, and then a mask makes it NaN


class LogitsProcessor:
    def __init__(self, states: RequestStates, vocab_size: int, device: Device) -> None:
        self._states = states
        self._vocab_size = vocab_size
        self._device = device
        self._allowed = states.table(-(-vocab_size // 8), dtype=torch.uint8)  # a bit for each token
        self._bias_tokens = states.table(MAX_BIASES)
        self._bias_values = states.table(MAX_BIASES, dtype=torch.float32)
        self._bias_ends = states.table(MAX_BIASES)  # the position at which each bias expires
        self._penalties = states.table(3, dtype=torch.float32)  # repetition, frequency, presence
        self._bad_tokens = states.table(MAX_BAD_WORD_TOKENS)  # the words, one after another
        self._bad_distances = states.table(MAX_BAD_WORD_TOKENS, dtype=torch.int16)
        """How far each of `_bad_tokens` is from its word's last token, or -1 after all words."""
        self._prompt_lengths = states.table()
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little")
        self._byte_biases = device.upload(np.where(bits, 0, -np.inf).astype(np.float32))
        self._whisper_rules = WhisperRulesProcessor(states, device)
        self._processors: tuple[Callable[[Tensor, Tensor, Tensor, int], Tensor], ...] = (
            self._restrict,
            self._bias,
            self._penalize,
            self._ban_words,
            self._whisper_rules,
        )
        self._uses = np.zeros((states.padding_row + 1, len(self._processors)), np.bool_)
        """[rows, processors]: whether the row needs the processor."""
        self._uses_any = np.zeros(states.padding_row + 1, np.bool_)

    def admit(self, admitted: Sequence[Admission]) -> None:
        for each in admitted:
            params = each.sampling
            has_biases = bool(params.biases or params.min_tokens)
            uses = (
                bool(params.allowed_bits),
                has_biases,
                params.has_penalties,
                bool(params.bad_words),
                params.whisper is not None,
            )
            self._uses[each.row] = uses
            self._uses_any[each.row] = any(uses)
            if params.allowed_bits:
                self._store_allowed(each.row, params.allowed_bits)
            if has_biases:
                self._store_biases(each)
            if params.has_penalties:
                self._store_penalties(each)
            if params.bad_words:
                self._store_bad_words(each)
            if params.whisper:
                self._whisper_rules.admit(each, params.whisper)

    def is_needed(self, rows: NDArray[np.int32]) -> bool:
        return any_at(self._uses_any, rows)

    def apply(self, logits: Tensor, rows: NDArray[np.int32], positions: Tensor) -> None:
        """Change the logits in place. `logits[i]` samples for `rows[i]`, at `positions[i]`."""
        for process, uses in zip(self._processors, self._uses[rows].T, strict=True):
            users = np.flatnonzero(uses)
            for start in range(0, len(users), _CHUNK_SIZE):
                chunk = users[start : start + _CHUNK_SIZE]
                indices, chunk_rows = self._device.upload(np.stack([chunk, rows[chunk]]))
                max_length = int(self._states.max_computed_tokens[rows[chunk]].max())
                lengths = positions[indices, None]
                logits[indices] = process(logits[indices], chunk_rows, lengths, max_length)

    def mask(self, logits: Tensor, indices: list[int], masks: Masks) -> None:
        """Apply a grammar's bitmask to each of `logits[indices]`, in place."""
        bits = np.frombuffer(masks.bits, np.uint8).reshape(len(indices), -1)
        for start in range(0, len(indices), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            chunk_indices = self._device.upload(np.array(indices[chunk]))
            chunk_bits = self._device.upload(np.array(bits[chunk]))
            logits.index_add_(0, chunk_indices, self._as_biases(chunk_bits))

    def dummy_run(self, logits: Tensor) -> None:
        """Take as much memory as any step can."""
        row = self._states.padding_row
        everything = SamplingParams(
            allowed_bits=b"\1", biases={0: 1}, presence_penalty=1, bad_words=((0,),)
        )
        self.admit([Admission(row, 0, 0, 0, 0, everything)])
        rows = self._device.upload(np.full(min(_CHUNK_SIZE, len(logits)), row))
        lengths = torch.zeros_like(rows)[:, None]
        for process in self._processors:
            process(logits[:_CHUNK_SIZE].clone(), rows, lengths, self._states.tokens.shape[1])

    def _store_allowed(self, row: int, bits: bytes) -> None:
        padded = bits.ljust(self._allowed.shape[1], b"\0")
        self._device.write(self._allowed[row], np.frombuffer(padded, np.uint8))

    def _store_biases(self, admission: Admission) -> None:
        """`min_tokens` is stored as a bias of minus infinity on every stop token, which expires."""
        params = admission.sampling
        earliest_stop = admission.prompt_length + params.min_tokens
        entries = [(token, bias, _NEVER_EXPIRES) for token, bias in params.biases.items()]
        entries += [(token, -np.inf, earliest_stop) for token in params.stop_tokens]
        columns = np.zeros((3, MAX_BIASES))
        columns.T[: len(entries)] = np.reshape(entries, (-1, 3))
        self._device.write(self._bias_tokens[admission.row], columns[0].astype(np.int32))
        self._device.write(self._bias_values[admission.row], columns[1].astype(np.float32))
        self._device.write(self._bias_ends[admission.row], columns[2].astype(np.int32))

    def _store_penalties(self, admission: Admission) -> None:
        params = admission.sampling
        row = admission.row
        repetition = max(params.repetition_penalty, _MIN_PENALTY)
        penalties = [repetition, params.frequency_penalty, params.presence_penalty]
        self._device.write(self._penalties[row], np.array(penalties, np.float32))
        self._prompt_lengths[row].fill_(admission.prompt_length)

    def _store_bad_words(self, admission: Admission) -> None:
        words = admission.sampling.bad_words
        size = sum(map(len, words))
        tokens = np.zeros(MAX_BAD_WORD_TOKENS, np.int32)
        tokens[:size] = [token for word in words for token in word]
        distances = np.full(MAX_BAD_WORD_TOKENS, -1, np.int16)
        distances[:size] = [distance for word in words for distance in reversed(range(len(word)))]
        self._device.write(self._bad_tokens[admission.row], tokens)
        self._device.write(self._bad_distances[admission.row], distances)
        self._prompt_lengths[admission.row].fill_(admission.prompt_length)

    # Each processor takes the logits, their rows, those rows' lengths, and a bound on the lengths.

    def _restrict(self, logits: Tensor, rows: Tensor, _: Tensor, __: int) -> Tensor:
        return logits.add_(self._as_biases(self._allowed[rows]))

    def _as_biases(self, bits: Tensor) -> Tensor:
        return F.embedding(bits.int(), self._byte_biases).flatten(1)[:, : self._vocab_size]

    def _bias(self, logits: Tensor, rows: Tensor, lengths: Tensor, _: int) -> Tensor:
        expired = lengths >= self._bias_ends[rows]
        values = self._bias_values[rows].masked_fill_(expired, 0)
        return logits.scatter_add_(1, self._bias_tokens[rows].long(), values)

    def _penalize(self, logits: Tensor, rows: Tensor, lengths: Tensor, max_length: int) -> Tensor:
        """Token counts are recomputed from the row, so a preemption has no state to lose."""
        tokens = self._states.tokens[:, :max_length][rows]
        positions = torch.arange(tokens.shape[1], device=logits.device)
        is_valid = positions < lengths
        is_output = is_valid & (positions >= self._prompt_lengths[rows, None])
        tokens = tokens.masked_fill_(~is_valid, 0).long()
        seen = torch.zeros_like(logits).scatter_add_(1, tokens, is_valid.float()) > 0
        counts = torch.zeros_like(logits).scatter_add_(1, tokens, is_output.float())

        repetition, frequency, presence = self._penalties[rows].chunk(3, 1)
        penalized = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(seen, penalized, logits).addcmul_(counts, frequency, value=-1)
        return logits.addcmul_(counts.clamp_(max=1), presence, value=-1)

    def _ban_words(self, logits: Tensor, rows: Tensor, lengths: Tensor, _: int) -> Tensor:
        """Ban the last token of each word whose other tokens end the output.

        A ban gives way where it would leave no token at all, as when a grammar forces the word.
        """
        tokens = self._bad_tokens[rows]
        distances = self._bad_distances[rows].long()
        is_prefix = distances > 0
        back = distances.clamp(min=0)
        positions = lengths - back
        written = self._states.tokens[rows[:, None], positions.clamp(min=0)]
        differs = (written != tokens) | (positions < self._prompt_lengths[rows, None])
        word_ends = torch.arange(tokens.shape[1], device=logits.device) + back
        misses = torch.zeros_like(tokens).scatter_add_(1, word_ends, (differs & is_prefix).int())
        bans = torch.where((distances == 0) & (misses == 0), -torch.inf, 0).to(logits.dtype)
        banned = logits.scatter_add(1, tokens.long(), bans)
        return torch.where(banned.amax(1, keepdim=True) > -torch.inf, banned, logits)
