"""A step's result, on its way from the device."""

from collections.abc import Sequence
from dataclasses import dataclass

from aioinfer.device import Download
from aioinfer.messages import StepResult
from aioinfer.runner.pooler import PendingVectors
from aioinfer.runner.scoring import PendingScores


@dataclass(frozen=True, slots=True)
class PendingResult:
    tokens: Download
    scores: Sequence[PendingScores] = ()
    vectors: PendingVectors | None = None

    @property
    def is_ready(self) -> bool:
        return self.tokens.arrival is None

    def wait(self) -> StepResult:
        tokens = [line for tensor in self.tokens.wait() for line in tensor.tolist()]
        scores = [each for part in self.scores for each in part.wait()]
        if self.vectors is None:
            return StepResult(tokens, scores)
        [vectors] = self.vectors.download.wait()
        return StepResult(tokens, scores, self.vectors.sequences, vectors.numpy().tobytes())
