"""A step's second phase, on the last stage: from hidden states to tokens and their scores."""

import numpy as np
from torch import Tensor

from aioinfer.device import Device
from aioinfer.messages import Step
from aioinfer.models.network import Network
from aioinfer.runner.adjustments import Adjustments
from aioinfer.runner.inputs import Inputs
from aioinfer.runner.rows import Rows
from aioinfer.runner.scoring import LINES, PendingScores, Scoring, score


class Sampler:
    def __init__(self, model: Network, rows: Rows, inputs: Inputs, device: Device) -> None:
        assert model.head is not None
        self._head = model.head
        self._kernels = model.kernels
        self._rows = rows
        self._inputs = inputs
        self._adjustments = Adjustments(rows, model.shard.spec.vocab_size, device)
        self._scoring = Scoring(rows, device)

    def sample(self, step: Step, hidden: Tensor) -> tuple[list[Tensor], list[PendingScores]]:
        """Return the tokens [sampled rows, 1], if there are any, and the scores."""
        adjustments, scoring = self._adjustments, self._scoring
        adjustments.admit(step.admitted)
        scoring.admit(step.admitted)
        all_rows, counts = (np.frombuffer(x, np.int32) for x in (step.rows, step.counts))
        scores = list(scoring.of_prompts(self._head, hidden, all_rows, counts))
        if not step.sampled:
            return [], scores

        host_rows = all_rows[: step.sampled]
        rows, last_tokens = self._inputs.ends(step.sampled)
        logits = adjusted = self._head(hidden.index_select(0, last_tokens))
        is_scored = scoring.any_drawn_in(host_rows)
        if adjustments.any_in(host_rows):
            adjusted = logits.clone() if is_scored else logits
            adjustments.apply(adjusted, host_rows)
        tokens = self._kernels.sample(adjusted, self._rows.draw(rows, host_rows))
        self._rows.append(rows, tokens)
        if is_scored:
            scores += scoring.of_drawn(logits, host_rows)
        return [tokens[:, None]], scores

    def rehearse(self, hidden: Tensor) -> None:
        """Compile each variant, and take as much memory as any step can. The rows are padding."""
        logits = self._head(hidden)
        adjusted = logits.clone()
        self._adjustments.rehearse(adjusted)
        for draw in self._rows.every_draw(self._inputs.ends(len(hidden))[0]):
            tokens = self._kernels.sample(adjusted, draw)
        score(logits[:1].repeat(LINES, 1), tokens[:1].repeat(LINES), 20)
