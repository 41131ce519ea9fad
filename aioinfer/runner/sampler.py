"""A step's second phase, on the last stage: from hidden states to tokens and their scores."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.kernels.reference.sampling import tempered
from aioinfer.kernels.shapes.sampling import PromptLookupShape, SamplingShape
from aioinfer.machine.device import Device
from aioinfer.models.network import Network
from aioinfer.runner.finite_check import FiniteCheck
from aioinfer.runner.logits_processor import LogitsProcessor
from aioinfer.runner.logprobs import LINES, LogprobsComputer, PendingLogprobs, score
from aioinfer.runner.request_states import (
    SAMPLING_MODES,
    InputBuffers,
    RequestStates,
    rows_and_counts,
)
from aioinfer.runner.spec_decode import Drafter, DraftVerifier, PromptLookup
from aioinfer.specs.messages import Limits, Masks, Step


class Sampler:
    def __init__(
        self,
        model: Network,
        limits: Limits,
        rows: RequestStates,
        inputs: InputBuffers,
        device: Device,
        drafter: Drafter | None,
    ) -> None:
        assert model.head is not None
        self._head = model.head
        self._kernels = model.kernels[SamplingShape(vocab_size=model.spec.vocab_size)]
        self._rows = rows
        self._inputs = inputs
        self._device = device
        self._logits_processor = LogitsProcessor(rows, model.spec.vocab_size, device)
        self._logprobs = LogprobsComputer(rows, device)
        self._scores_processed = limits.processed_logprobs
        speculation = limits.speculation
        if speculation and not drafter:
            kernels = model.kernels[PromptLookupShape(speculation=speculation)]
            drafter = PromptLookup(rows, kernels, speculation)
        self._drafter = drafter
        self._max_logits_rows = limits.max_num_seqs + (
            speculation.step_tokens if speculation else 0
        )

    def sample(
        self, step: Step, masks: Masks | None, hidden: Tensor, check: FiniteCheck
    ) -> tuple[list[Tensor], list[PendingLogprobs]]:
        """Return the tensors that `PendingResult` reads tokens from, and the scores."""

        def logits_of(tokens: Tensor) -> Tensor:
            logits = self._head(hidden.index_select(0, tokens))
            check.add_logits(logits, tokens)
            return logits

        state, scoring = self._rows, self._logprobs
        self._logits_processor.admit(step.admitted)
        scoring.admit(step.admitted)
        host_rows, counts = rows_and_counts(step)
        scores = list(scoring.of_prompts(logits_of, host_rows, counts))
        drafter = self._drafter
        if not step.sampled:
            if drafter:
                drafter.follow(step)
            return [], scores

        host_rows, counts = host_rows[: step.sampled], counts[: step.sampled]
        rows, logits_indices = self._inputs.sampled(step.sampled)
        if not (step.drafting and drafter):
            logits = logits_of(logits_indices)
            positions = state.computed[rows]
            tokens, logits = self._draw(logits, rows, positions, host_rows, masks, step.masked)
            if scoring.any_drawn_in(host_rows):
                lines = np.arange(step.sampled)
                scores += scoring.of_drawn(logits, host_rows, lines, np.zeros_like(lines))
            if drafter:
                drafter.follow(step)
            return [tokens[:, None]], scores

        verifier = DraftVerifier(host_rows, counts, step.decodes, self._device)
        logits, positions = logits_of(verifier.tokens), verifier.positions(state)
        drafted = state.tokens[verifier.rows, positions]
        masked = verifier.mask(step.masked, masks, drafted) if masks else []
        tokens, logits = self._draw(
            logits, verifier.rows, positions, host_rows[verifier.sequences], masks, masked
        )
        scores += scoring.of_drawn(logits, host_rows, verifier.sequences, verifier.behind)
        outcome, logits_indices = verifier.verify(state, tokens, drafted)
        drafter.follow(step)
        return [*outcome, drafter.draft(step, rows, logits_indices)], scores

    def dummy_run(self, hidden: Tensor) -> None:
        """Compile each variant, and take as much memory as any step can. The rows are padding."""
        logits = self._head(hidden[: self._max_logits_rows])
        adjusted = logits.clone()
        self._logits_processor.dummy_run(adjusted)
        host_rows = np.full(len(logits), self._rows.padding, np.int32)
        rows = self._device.upload(host_rows)
        for draw in SAMPLING_MODES:
            metadata = self._rows.sampling_metadata(rows, self._rows.computed[rows], draw)
            tokens = self._kernels.sample(adjusted, metadata)
        if self._scores_processed:
            tempered(adjusted, metadata)
        score(logits[:1].repeat(LINES, 1), tokens[:1].repeat(LINES), 20)
        if self._drafter is not None:
            self._drafter.draft(Step([], b"", b"", b"", b"", 0), rows[:1], metadata.positions[:1])

    def _draw(
        self,
        logits: Tensor,
        rows: Tensor,
        positions: Tensor,
        host_rows: NDArray[np.int32],
        masks: Masks | None,
        masked: list[int],
    ) -> tuple[Tensor, Tensor]:
        """Return the tokens, and the logits to score them by.

        The next step finds the tokens in their rows, so it need not wait for the host.
        """
        raw = logits
        if masks or self._logits_processor.any_in(host_rows):
            logits = logits.clone() if self._logprobs.any_drawn_in(host_rows) else logits
            self._logits_processor.apply(logits, host_rows, positions)
        if masks:
            self._logits_processor.mask(logits, masked, masks)
        metadata = self._rows.sampling_metadata(
            rows, positions, self._rows.sampling_mode(host_rows)
        )
        self._rows.tokens[rows, positions] = tokens = self._kernels.sample(logits, metadata)
        if self._scores_processed and self._logprobs.any_drawn_in(host_rows):
            return tokens, tempered(logits, metadata)
        return tokens, raw
