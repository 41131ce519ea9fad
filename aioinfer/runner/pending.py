"""A step's result, while it is being copied from the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from aioinfer.machine.device import Download
from aioinfer.runner.finite_check import FiniteCheck
from aioinfer.runner.host_cache import HostCache
from aioinfer.runner.logprobs import PendingLogprobs
from aioinfer.runner.pooler import PendingVectors
from aioinfer.specs.messages import StepResult


@dataclass(slots=True)
class PendingResult:
    download: Download
    """The norms of each check that is present, and then the tensors from `Sampler.sample`."""
    rows: NDArray[np.int32]
    host_cache: HostCache | None
    logprobs: Sequence[PendingLogprobs] = ()
    vectors: PendingVectors | None = None
    check: FiniteCheck | None = None
    drafter_check: FiniteCheck | None = None

    @property
    def is_ready(self) -> bool:
        return self.download.arrival is None

    def wait(self) -> StepResult:
        tensors = iter(self.download.wait())
        result = StepResult([], [each for part in self.logprobs for each in part.wait()])
        if self.check is not None:
            result.non_finite = self.check.find_failed(next(tensors), self.rows)
        if self.drafter_check is not None:
            result.non_finite_drafter = self.drafter_check.find_failed(next(tensors), self.rows)
        match [tensor.tolist() for tensor in tensors]:
            case [tokens]:
                result.tokens = tokens
            case [tokens, num_accepted, num_rejected, drafts]:
                result.tokens = [x[: n + 1] for x, n in zip(tokens, num_accepted, strict=True)]
                result.rejected = num_rejected
                result.drafts = [[token for token in padded if token >= 0] for padded in drafts]
        if self.vectors is not None:
            vectors = self.vectors.download.wait()[0].numpy()
            result.pooled = self.vectors.sequences
            result.vectors = vectors.tobytes()
            result.non_finite += compress(result.pooled, ~np.isfinite(vectors).all(1))
        if self.host_cache is not None:
            result.transferred = self.host_cache.transferred()
        return result
