"""Logprobs of sampled tokens and of prompt tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.machine.device import Device, Download
from aioinfer.runner.request_states import RequestStates, any_at
from aioinfer.specs.messages import LOWEST_LOGPROB, Admission, Logprob

CHUNK_TOKENS = 64  # computed at a time, so that no prompt needs a [tokens, vocabulary] buffer
MAX_CHUNKED_ALTERNATIVES = 1024
"""A token with more alternatives is computed alone, since sorting them takes much memory."""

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

    def __init__(self, states: RequestStates, device: Device, batch_invariant: bool) -> None:
        self._states = states
        self._batch_invariant = batch_invariant
        self._device = device
        num_rows = states.padding_row + 1
        self._wants_logprobs = np.zeros(num_rows, np.bool_)
        self._num_top_logprobs = np.zeros(num_rows, np.int64)
        self._num_top_prompt_logprobs = np.zeros(num_rows, np.int64)
        self._prompt_lengths = np.zeros(num_rows, np.int64)  # 0 without `prompt_logprobs`
        self._listed_tokens: list[Sequence[int]] = [()] * num_rows
        """Each row's `logprob_token_ids`."""

    def admit(self, admitted: Sequence[Admission]) -> None:
        for each in admitted:
            params = each.sampling
            self._wants_logprobs[each.row] = params.logprobs is not None
            self._num_top_logprobs[each.row] = params.logprobs or 0
            self._listed_tokens[each.row] = params.logprob_token_ids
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
            self._listed_tokens,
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
        listed_by_row: Sequence[Sequence[int]] = (),
    ) -> Iterator[PendingLogprobs]:
        columns = np.stack([indices, step_rows[sequences], distances])
        for chunk in _chunks(num_top_by_row[columns[1]]):
            chunk_indices, rows, chunk_distances = self._device.upload(columns[:, chunk])
            positions = self._states.num_computed_tokens[rows] - chunk_distances
            tokens = self._states.tokens[rows, positions]
            num_top = num_top_by_row[columns[1, chunk]]
            width = int(num_top.max())
            listed = [listed_by_row[row] for row in columns[1, chunk]] if listed_by_row else []
            padded = self._device.upload(_padded(listed, width)) if any(listed) else None
            outputs = compute_logprobs(
                logits_at(chunk_indices), tokens, width, padded, self._batch_invariant
            )
            download = self._device.download([positions, *outputs])
            yield PendingLogprobs(sequences[chunk].tolist(), num_top.tolist(), download)


def _chunks(num_top: Ints) -> Iterator[Ints]:
    is_wide = num_top > MAX_CHUNKED_ALTERNATIVES
    narrow = np.flatnonzero(~is_wide)
    for start in range(0, len(narrow), CHUNK_TOKENS):
        yield narrow[start : start + CHUNK_TOKENS]
    yield from np.flatnonzero(is_wide)[:, None]


def _padded(lists: Sequence[Sequence[int]], width: int) -> Ints:
    return np.array([[*tokens, *[-1] * (width - len(tokens))] for tokens in lists], np.int64)


def compute_logprobs(
    logits: Tensor,
    tokens: Tensor,
    num_top: int,
    listed: Tensor | None = None,
    batch_invariant: bool = False,
) -> list[Tensor]:
    """Return each token's logprob and rank, and then the alternatives and their logprobs.

    The alternatives are the likeliest tokens, except where `listed` has an id other than -1.
    """
    vocab_size = logits.shape[1]
    if padding := -vocab_size % 8:  # the order in which CUDA sums a row depends on its alignment
        logits = F.pad(logits, (0, padding), value=-torch.inf)
    logprobs = logits.log_softmax(-1)[:, :vocab_size].nan_to_num_(
        LOWEST_LOGPROB, neginf=LOWEST_LOGPROB
    )
    selected = logprobs.gather(1, tokens[:, None].long())
    top = _top_with_ties_by_id if batch_invariant and num_top else torch.topk
    values, alternatives = top(logprobs, min(num_top, vocab_size))
    if listed is not None:
        listed = listed[:, : alternatives.shape[1]]
        alternatives = torch.where(listed < 0, alternatives, listed)
        values = logprobs.gather(1, alternatives)
    return [selected[:, 0], (logprobs > selected).sum(-1) + 1, alternatives, values]


def _top_with_ties_by_id(logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` orders equal values differently for each `count`, which is the batch's largest."""
    vocab_size = logprobs.shape[1]
    keys = logprobs.abs().view(torch.int32).long()  # floats of one sign are ordered as their bits
    keys.mul_(vocab_size).add_(torch.arange(vocab_size, device=keys.device))
    tokens = keys.topk(count, largest=False).indices
    return logprobs.gather(1, tokens), tokens
