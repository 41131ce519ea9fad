"""Each operation in plain torch (`reference`), in `triton`, and in C for a CPU (`native`).

One layer's KV cache is [blocks * block_size, 2, kv_heads, head_dim]: a slot's key, then its value.
It has the activations' type or an 8-bit float's, in which values too large become the largest.
What a kernel returns for padding tokens is undefined, and may be NaN.
"""

from typing import Protocol

from torch import Tensor

from aioinfer.batch import Batch, LowRank, SamplingMetadata
from aioinfer.checkpoint.spec import AttentionSpec, ExpertSpec
from aioinfer.kernels.quantized import Quantized, Weight
from aioinfer.messages import Speculation


class Attend(Protocol):
    def __call__(
        self, queries: Tensor, cache: Tensor, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> Tensor:
        """[tokens, heads, head_dim] in and out. The cache already holds the batch's own keys.

        `sinks` is float32 [heads]: a logit that joins each softmax, unscaled, and has no value.
        """


class Adapt(Protocol):
    def __call__(self, y: Tensor, x: Tensor, weights: LowRank) -> None:
        """Add to y [tokens, outputs], in place, what each token's adapter makes of its x."""


class Kernels(Protocol):
    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Return the norm of `x + residual`, and that sum. Given a residual, may overwrite both.

        Here and in `qk_norm`, weights may be float32 where activations are not.
        """

    def rope_and_cache(
        self,
        qkv: Tensor,
        batch: Batch,
        cos_sin_cache: Tensor | None,
        cache: Tensor,
        qk_norm: Tensor | None,
        eps: float,
    ) -> Tensor:
        """Normalise and rotate queries and keys, cache keys and values, and return the queries.

        `qkv` is [tokens, heads + 2 * kv_heads, head_dim], and may be overwritten. `cos_sin_cache`
        is float32 [positions, 2, pairs]: cosines, then sines. A head's value i turns with its value
        i + pairs, and those from 2 * pairs on stay as they are. `qk_norm` is [2, head_dim].
        """

    def plan_attention(self, batch: Batch) -> Attend:
        """Do once per step the work that all layers share."""

    def plan_adapters(self, slots: Tensor, ranks: Tensor) -> Adapt:
        """Once per step, from each token's slot (or -1) and each slot's rank. Both are int32."""

    def silu_multiply(self, gate_up: Tensor) -> Tensor:
        """[tokens, 2 * size] to [tokens, size]."""

    def gelu_multiply(self, gate_up: Tensor) -> Tensor:
        """Likewise, with the tanh form of GELU."""

    def multiply(self, x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
        """[tokens, inputs] to [tokens, outputs], as `F.linear` with the dequantized weight."""

    def fused_moe(
        self,
        x: Tensor,
        logits: Tensor,
        slots: Tensor,
        gate_up: Weight,
        down: Weight,
        spec: ExpertSpec,
    ) -> Tensor:
        """Sum what each token's chosen experts make of it, weighted by the router's `logits`.

        `x` and the result are [tokens, hidden], and `logits` is [tokens, experts]. `slots` is the
        batch's: -1 marks padding. `gate_up` is [experts, 2 * size, hidden], gates first, and
        `down` is [experts, hidden, size].
        """

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        """float32 [lines, vocabulary] to int32 [lines]: valid ids, whatever the logits hold."""

    def look_up(self, tokens: Tensor, rows: Tensor, ends: Tensor, how: Speculation) -> Tensor:
        """Draft what followed the longest, and then latest, earlier copy of each row's end.

        `tokens` is the table of all rows, and `ends` [lines] has each one's last position. Drafts
        are written after it, and returned as int32 [lines, how.tokens]. There, the least match
        earns one draft and each further token another, and the rest are -1.
        """
