"""The kernels that could serve each shape, best first. Importing this package imports Triton.

At start-up, each shape gets its first candidate that passes the check. `aioinfer tune` searches a
shape's knobs for a faster candidate, which later starts put at the head of the list.
"""

from aioinfer.kernels.candidates.attention import AttentionCandidates, LatentAttentionCandidates
from aioinfer.kernels.candidates.base import Candidates, Target
from aioinfer.kernels.candidates.products import DenseProductCandidates, QuantizedProductCandidates
from aioinfer.kernels.shapes import KernelShape
from aioinfer.kernels.shapes.attention import AttentionShape
from aioinfer.kernels.shapes.mla import LatentAttentionShape
from aioinfer.kernels.shapes.products import DenseProductShape, QuantizedProductShape


def candidates_for(shape: KernelShape, target: Target) -> Candidates:
    match shape:
        case AttentionShape():
            return AttentionCandidates(shape, target)
        case LatentAttentionShape():
            return LatentAttentionCandidates(shape, target)
        case DenseProductShape():
            return DenseProductCandidates(shape, target)
        case QuantizedProductShape():
            return QuantizedProductCandidates(shape, target)
    return Candidates(shape, target)
