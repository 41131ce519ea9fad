"""A step's result, on its way from the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from aioinfer.machine.device import Download
from aioinfer.runner.finite_check import PendingCheck
from aioinfer.runner.host_cache import HostCache
from aioinfer.runner.logprobs import PendingLogprobs
from aioinfer.runner.pooler import PendingVectors
from aioinfer.specs.messages import StepResult


@dataclass(frozen=True, slots=True)
class PendingResult:
    tokens: Download
    """[sampled rows, tokens], if any. A drafting step adds its right, wrong and new drafts."""
    logprobs: Sequence[PendingLogprobs] = ()
    vectors: PendingVectors | None = None
    host_cache: HostCache | None = None
    check: PendingCheck | None = None
    drafter_check: PendingCheck | None = None

    @property
    def is_ready(self) -> bool:
        return self.tokens.arrival is None

    def wait(self) -> StepResult:
        tokens, *of_drafts = [tensor.tolist() for tensor in self.tokens.wait()] or [[]]
        result = StepResult(tokens, [each for part in self.logprobs for each in part.wait()])
        if of_drafts:
            right, result.rejected, drafts = of_drafts
            result.tokens = [line[: count + 1] for line, count in zip(tokens, right, strict=True)]
            result.drafts = [[token for token in line if token >= 0] for line in drafts]
        if self.check is not None:
            result.non_finite = self.check.wait()
        if self.drafter_check is not None:
            result.non_finite_drafter = self.drafter_check.wait()
        if self.vectors is not None:
            vectors = self.vectors.download.wait()[0].numpy()
            result.pooled, result.vectors = self.vectors.sequences, vectors.tobytes()
            result.non_finite += compress(result.pooled, ~np.isfinite(vectors).all(1))
        if self.host_cache is not None:
            result.transferred = self.host_cache.transferred()
        return result
