"""Logprobs of sampled tokens and of prompt tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.machine.device import Device, Download
from aioinfer.runner.request_states import RequestStates, any_at
from aioinfer.specs.messages import LOWEST_LOGPROB, Admission, Logprob

CHUNK_TOKENS = 64  # computed at a time, so that no prompt needs a [tokens, vocabulary] buffer

Ints = NDArray[np.integer]


@dataclass(frozen=True, slots=True)
class PendingLogprobs:
    sequences: list[int]
    num_top_logprobs: list[int]
    download: Download

    def wait(self) -> Iterator[Logprob]:
        columns = (tensor.tolist() for tensor in self.download.wait())
        for sequence, count, position, logprob, rank, top_tokens, top_logprobs in zip(
            self.sequences, self.num_top_logprobs, *columns, strict=True
        ):
            yield Logprob(
                sequence, position, logprob, rank, top_tokens[:count], top_logprobs[:count]
            )


class LogprobsComputer:
    """Each row of logits is described by two arrays. `sequences` has its index into the step's
    rows, and `distances` how many places before that sequence's newest token its own token is.
    """

    def __init__(self, states: RequestStates, device: Device) -> None:
        self._states = states
        self._device = device
        num_rows = states.padding_row + 1
        self._wants_logprobs = np.zeros(num_rows, np.bool_)
        self._num_top_logprobs = np.zeros(num_rows, np.int64)
        self._num_top_prompt_logprobs = np.zeros(num_rows, np.int64)
        self._prompt_lengths = np.zeros(num_rows, np.int64)  # 0 without `prompt_logprobs`

    def admit(self, admitted: Sequence[Admission]) -> None:
        for each in admitted:
            params = each.sampling
            self._wants_logprobs[each.row] = params.logprobs is not None
            self._num_top_logprobs[each.row] = params.logprobs or 0
            self._num_top_prompt_logprobs[each.row] = params.prompt_logprobs or 0
            wants_prompt = params.prompt_logprobs is not None
            self._prompt_lengths[each.row] = each.prompt_length if wants_prompt else 0

    def is_wanted(self, rows: Ints) -> bool:
        """Whether any of the rows wants logprobs for its sampled tokens."""
        return any_at(self._wants_logprobs, rows)

    def for_sampled(
        self, logits: Tensor, rows: Ints, sequences: Ints, distances: Ints
    ) -> Iterator[PendingLogprobs]:
        """Call this after the tokens sampled from `logits` have been written to their rows."""
        indices = np.flatnonzero(self._wants_logprobs[rows[sequences]])
        return self._compute(
            logits.__getitem__,
            indices,
            sequences[indices],
            distances[indices],
            rows,
            self._num_top_logprobs,
        )

    def for_prompts(
        self, compute_logits: Callable[[Tensor], Tensor], rows: Ints, counts: Ints
    ) -> Iterator[PendingLogprobs]:
        """Each hidden state gives the next token's logprob, even if that is in the next chunk."""
        if not any_at(self._prompt_lengths, rows):
            return iter(())
        sequences = np.arange(len(rows)).repeat(counts)
        indices = np.arange(len(sequences))
        distances = counts.cumsum()[sequences] - 1 - indices
        token_rows = rows[sequences]
        positions = self._states.max_computed_tokens[token_rows] - distances
        wanted = positions < self._prompt_lengths[token_rows]
        return self._compute(
            compute_logits,
            indices[wanted],
            sequences[wanted],
            distances[wanted],
            rows,
            self._num_top_prompt_logprobs,
        )

    def _compute(
        self,
        logits_at: Callable[[Tensor], Tensor],
        indices: Ints,
        sequences: Ints,
        distances: Ints,
        step_rows: Ints,
        num_top_by_row: Ints,
    ) -> Iterator[PendingLogprobs]:
        columns = np.stack([indices, step_rows[sequences], distances])
        for start in range(0, len(indices), CHUNK_TOKENS):
            chunk = slice(start, start + CHUNK_TOKENS)
            chunk_indices, rows, chunk_distances = self._device.upload(columns[:, chunk])
            positions = self._states.num_computed_tokens[rows] - chunk_distances
            tokens = self._states.tokens[rows, positions]
            num_top = num_top_by_row[columns[1, chunk]]
            outputs = compute_logprobs(logits_at(chunk_indices), tokens, int(num_top.max()))
            download = self._device.download([positions, *outputs])
            yield PendingLogprobs(sequences[chunk].tolist(), num_top.tolist(), download)


def compute_logprobs(logits: Tensor, tokens: Tensor, num_top: int) -> list[Tensor]:
    """Return each token's logprob and rank, and then the top tokens and their logprobs."""
    logprobs = logits.log_softmax(-1).nan_to_num_(LOWEST_LOGPROB, neginf=LOWEST_LOGPROB)
    selected = logprobs.gather(1, tokens[:, None].long())
    top = torch.topk(logprobs, min(num_top, logits.shape[1]))
    return [selected[:, 0], (logprobs > selected).sum(-1) + 1, top.indices, top.values]
