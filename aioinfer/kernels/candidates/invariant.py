"""The Triton kernels for `--batch-invariant`, whose result for a token is the same in any step."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

from torch import Tensor

from aioinfer.kernels import triton
from aioinfer.kernels.batch import SamplingMetadata
from aioinfer.kernels.candidates.base import Candidates
from aioinfer.kernels.table import Candidate
from aioinfer.kernels.triton import adapters, experts, invariant_attention, matrices, scan

_ALWAYS_INVARIANT = (
    "activate",
    "add_rms_norm",
    "gated_rms_norm",
    "look_up",
    "plan_causal_conv1d",
    "rope_and_cache",
    "route",
)


def _sample(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    """Use one compiled variant, whatever the batch's other requests ask for."""
    return triton.sample(logits, replace(metadata, random=True, filtered=True))


INVARIANT_KERNELS: Mapping[str, Callable[..., Any]] = MappingProxyType(
    {operation: getattr(triton, operation) for operation in _ALWAYS_INVARIANT}
    | {
        "fused_moe": partial(experts.fused_moe, batch_invariant=True),
        "multiply": matrices.multiply_invariant,
        "plan_adapters": partial(adapters.plan_adapters, batch_invariant=True),
        "plan_attention": invariant_attention.plan_attention,
        "plan_scan": partial(scan.plan_scan, batch_invariant=True),
        "sample": _sample,
    }
)
"""An operation that is missing here refuses the mode."""


class InvariantCandidates(Candidates):
    """The reference is listed only for the start-up checks. Falling back to it ends the start."""

    def defaults(self) -> list[Candidate]:
        kernel = INVARIANT_KERNELS[self.shape.kernel]
        return [Candidate("batch-invariant triton", kernel), self.reference()]
