"""The logits processor for Whisper, whose output is a header and then text between timestamps.

The header's tokens, such as the language and the task, each come from a range of ids. A clip's
language is thus detected by the sequence that goes on to transcribe it. The rules for timestamps
are OpenAI's. All are worked out anew from the row's tokens, so a preemption has no state to lose.
"""

from math import inf

import numpy as np
import torch
from torch import Tensor

from aioinfer.machine.device import Device
from aioinfer.runner.request_states import RequestStates
from aioinfer.specs.messages import Admission, WhisperRules

MAX_HEADER_TOKENS = 3
_MAX_INITIAL_TIMESTAMP = 50  # one second


class WhisperRulesProcessor:
    def __init__(self, states: RequestStates, device: Device) -> None:
        self._states = states
        self._device = device
        self._settings = states.table(3)  # where the header starts and ends, and `has_timestamps`
        self._headers = states.table(MAX_HEADER_TOKENS, 2)
        self._latest: WhisperRules | None = None
        """The latest row's rules, whose token ids are the same for every row."""

    def admit(self, admission: Admission, rules: WhisperRules) -> None:
        self._latest = rules
        start = admission.prompt_length
        settings = np.array([start, start + len(rules.header), rules.has_timestamps], np.int32)
        self._device.write(self._settings[admission.row], settings)
        header = np.zeros((MAX_HEADER_TOKENS, 2), np.int32)
        header[: len(rules.header)] = np.reshape(rules.header, (-1, 2))
        self._device.write(self._headers[admission.row], header)

    def __call__(self, logits: Tensor, rows: Tensor, lengths: Tensor, max_length: int) -> Tensor:
        """Every rule allows one range of ids below the timestamps, and one range of timestamps."""
        if (ids := self._latest) is None:
            return logits
        eos = ids.eos
        zero = ids.first_timestamp
        vocab_size = logits.shape[1]
        header_start, text_start, has_timestamps = self._settings[rows].chunk(3, 1)
        in_header = lengths < text_start
        is_first = lengths == text_start
        is_timed = (has_timestamps > 0) & ~in_header

        tokens = self._states.tokens[:, : max(max_length, 2)][rows]
        positions = torch.arange(tokens.shape[1], device=logits.device)
        is_time = (tokens >= zero) & (positions >= text_start) & (positions < lengths)
        latest_time = (tokens * is_time).amax(1, keepdim=True)  # timestamps never decrease
        places = (lengths - torch.arange(1, 3, device=logits.device)).clamp_(min=0)
        after_time, after_earlier_time = is_time.gather(1, places).chunk(2, 1)
        has_opened = after_time & (after_earlier_time | (lengths == text_start + 1))
        has_closed = after_time & ~has_opened

        # A segment may start where the last one ended, and must end later than it starts.
        time_from = (latest_time + ~has_closed).clamp_(min=zero)
        time_to = torch.where(is_first, zero + _MAX_INITIAL_TIMESTAMP + 1, vocab_size)
        time_to = torch.where(is_timed, time_to * ~has_opened, vocab_size * ~in_header)
        text_from = torch.where(is_timed & is_first, zero, eos * (is_timed & has_closed))
        text_to = zero - is_timed.long()  # the last id before the timestamps turns them off
        places = (lengths - header_start).clamp_(0, MAX_HEADER_TOKENS - 1)
        header_from, header_to = self._headers[rows, places[:, 0]].chunk(2, 1)
        text_from = torch.where(in_header, header_from, text_from)
        text_to = torch.where(in_header, header_to, text_to)

        # No range starts or ends among the ordinary tokens, which are most of the vocabulary.
        logits[:, :eos] += torch.where(text_from > 0, -inf, 0)
        special = torch.arange(eos, vocab_size, device=logits.device)
        is_allowed = (special >= text_from) & (special < text_to)
        is_allowed |= (special >= torch.where(is_timed, time_from, zero)) & (special < time_to)
        logits[:, eos:].masked_fill_(~is_allowed, -inf)
        for token in (ids.blank, eos):
            logits[:, token].masked_fill_(is_first[:, 0], -inf)

        # A timestamp comes next if all timestamps together are likelier than any other token.
        others = logits[:, :zero]
        prefers_time = logits[:, zero:].logsumexp(1, keepdim=True) > others.amax(1, keepdim=True)
        others += torch.where(is_timed & prefers_time, -inf, 0)
        return logits
