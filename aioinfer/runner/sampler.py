"""A step's second phase, on the last pipeline stage: from hidden states to tokens and logprobs."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.kernels.reference.sampling import tempered
from aioinfer.kernels.shapes.sampling import PromptLookupShape, SamplingShape
from aioinfer.machine.device import Device
from aioinfer.models.network import Network
from aioinfer.runner.finite_check import FiniteCheck
from aioinfer.runner.logits_processor import LogitsProcessor
from aioinfer.runner.logprobs import (
    CHUNK_TOKENS,
    LogprobsComputer,
    PendingLogprobs,
    compute_logprobs,
)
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
        states: RequestStates,
        inputs: InputBuffers,
        device: Device,
        drafter: Drafter | None,
    ) -> None:
        assert model.head is not None
        self._head = model.head
        self._kernels = model.kernels[SamplingShape(vocab_size=model.spec.vocab_size)]
        self._states = states
        self._inputs = inputs
        self._device = device
        self._logits_processor = LogitsProcessor(states, model.spec.vocab_size, device)
        self._logprobs = LogprobsComputer(states, device, limits.batch_invariant)
        self._batch_invariant = limits.batch_invariant
        self._has_processed_logprobs = limits.processed_logprobs
        speculation = limits.speculation
        if speculation and not drafter:
            kernels = model.kernels[PromptLookupShape(speculation=speculation)]
            drafter = PromptLookup(states, kernels, speculation)
        self._drafter = drafter
        max_num_drafts = speculation.step_tokens if speculation else 0
        self._max_logits_rows = limits.max_num_seqs + max_num_drafts

    def sample(
        self, step: Step, masks: Masks | None, hidden: Tensor, check: FiniteCheck
    ) -> tuple[list[Tensor], list[PendingLogprobs]]:
        """Return the sampled tokens as a list of tensors, and the logprobs.

        The list is empty if no row samples. Its first tensor is [sampled rows, tokens]. A drafting
        step adds the numbers of accepted and of rejected drafts, and the new drafts.
        """

        def compute_logits(token_indices: Tensor) -> Tensor:
            logits = self._head(hidden.index_select(0, token_indices))
            check.add_logits(logits, token_indices)
            return logits

        states = self._states
        self._logits_processor.admit(step.admitted)
        self._logprobs.admit(step.admitted)
        host_rows, counts = rows_and_counts(step)
        logprobs = list(self._logprobs.for_prompts(compute_logits, host_rows, counts))
        drafter = self._drafter
        if not step.sampled:
            if drafter:
                drafter.catch_up(step)
            return [], logprobs

        host_rows = host_rows[: step.sampled]
        rows, logits_indices = self._inputs.sampled(step.sampled)
        if not (step.drafting and drafter):
            logits = compute_logits(logits_indices)
            positions = states.num_computed_tokens[rows]
            tokens, logits = self._sample_tokens(
                logits, rows, positions, host_rows, masks, step.masked
            )
            if self._logprobs.is_wanted(host_rows):
                sequences = np.arange(step.sampled)
                logprobs += self._logprobs.for_sampled(
                    logits, host_rows, sequences, np.zeros_like(sequences)
                )
            if drafter:
                drafter.catch_up(step)
            return [tokens[:, None]], logprobs

        # With speculative decoding, a token is also sampled at every draft's position.
        verifier = DraftVerifier(host_rows, counts[: step.sampled], step.decodes, self._device)
        logits = compute_logits(verifier.token_indices)
        positions = verifier.positions(states)
        drafts = states.tokens[verifier.rows, positions]
        masked = verifier.mask(step.masked, masks, drafts) if masks else []
        tokens, logits = self._sample_tokens(
            logits, verifier.rows, positions, host_rows[verifier.sequences], masks, masked
        )
        logprobs += self._logprobs.for_sampled(
            logits, host_rows, verifier.sequences, verifier.distances
        )
        outcome, logits_indices = verifier.verify(states, tokens, drafts)
        drafter.catch_up(step)
        return [*outcome, drafter.propose(step, rows, logits_indices)], logprobs

    def dummy_run(self, hidden: Tensor) -> None:
        """Compile each variant on padding rows, and take as much memory as any step can."""
        for tile_rows in 16, 64:  # a head that Triton multiplies has a variant for each tile
            self._head(hidden[:tile_rows])
        logits = self._head(hidden[: self._max_logits_rows])
        processed = logits.clone()
        self._logits_processor.dummy_run(processed)
        host_rows = np.full(len(logits), self._states.padding_row, np.int32)
        rows = self._device.upload(host_rows)
        for mode in SAMPLING_MODES:
            metadata = self._states.sampling_metadata(
                rows, self._states.num_computed_tokens[rows], mode
            )
            tokens = self._kernels.sample(processed, metadata)
        if self._has_processed_logprobs:
            tempered(processed, metadata)
        chunk = logits[:1].repeat(CHUNK_TOKENS, 1), tokens[:1].repeat(CHUNK_TOKENS)
        compute_logprobs(*chunk, 20, batch_invariant=self._batch_invariant)
        if self._drafter is not None:
            self._drafter.propose(Step([], b"", b"", b"", b"", 0), rows[:1], metadata.positions[:1])

    def _sample_tokens(
        self,
        logits: Tensor,
        rows: Tensor,
        positions: Tensor,
        host_rows: NDArray[np.int32],
        masks: Masks | None,
        masked: list[int],
    ) -> tuple[Tensor, Tensor]:
        """Return the sampled tokens, and the logits that their logprobs come from.

        The tokens are also written to their rows, so the next step need not wait for the host.
        """
        raw_logits = logits
        if masks or self._logits_processor.is_needed(host_rows):
            if self._logprobs.is_wanted(host_rows):
                logits = logits.clone()  # the processors work in place
            if masks:  # first, since `bad_words` must see what the grammar leaves
                self._logits_processor.mask(logits, masked, masks)
            self._logits_processor.apply(logits, host_rows, positions)
        metadata = self._states.sampling_metadata(
            rows, positions, self._states.sampling_mode(host_rows)
        )
        self._states.tokens[rows, positions] = tokens = self._kernels.sample(logits, metadata)
        if self._has_processed_logprobs and self._logprobs.is_wanted(host_rows):
            return tokens, tempered(logits, metadata)
        return tokens, raw_logits
