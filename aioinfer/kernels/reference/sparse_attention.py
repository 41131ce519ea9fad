"""Sparse attention over ordinary keys and values, and the queries of its indexer."""

import torch.nn.functional as F
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import AttendSelected
from aioinfer.kernels.batch import Batch
from aioinfer.kernels.reference.attention import PagedAttention
from aioinfer.kernels.reference.compression import rotated
from aioinfer.kernels.reference.mla import sequence_per_token


def norm_and_rotate(
    heads: Tensor, positions: Tensor, cos_sin_cache: Tensor, weight: Tensor, eps: float
) -> Tensor:
    normed = F.rms_norm(heads.float(), weight.shape, weight, eps)
    rotation = cos_sin_cache.index_select(0, positions)[:, None]
    return rotated(normed, rotation, trailing=False).to(heads.dtype)


def plan_sparse_attention(batch: Batch) -> AttendSelected:
    dense = PagedAttention(batch)

    def attend(
        queries: Tensor,
        cache: Tensor,
        spec: AttentionSpec,
        selected: Tensor,
        lse: Tensor | None = None,
    ) -> Tensor:
        selects_all = int(batch.seq_lens.max()) <= selected.shape[1]
        attention = dense if selects_all else PagedAttention(sequence_per_token(batch, selected))
        return attention.run(queries, cache, spec, None, queries.shape[2], lse)

    return attend
