"""Each operation in plain torch (`reference`), in `triton`, and in C for a CPU (`native`).

One layer's KV cache is [blocks * block_size, 2, kv_heads, head_dim]: a slot's key, then its value.
It has the activations' type or an 8-bit float's, in which values too large become the largest.
What a kernel returns for padding tokens is undefined, and may be NaN.
"""

from typing import Protocol

from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels.batch import Batch, LowRank, SamplingMetadata
from aioinfer.kernels.mla import AttendLatent, Parts, Select
from aioinfer.kernels.quantized import ExpertWeights, Weight
from aioinfer.kernels.recurrence import ScanInputs
from aioinfer.specs.messages import Speculation
from aioinfer.specs.mlp import Activation, Routing


class Attend(Protocol):
    def __call__(
        self, queries: Tensor, cache: Tensor, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> Tensor:
        """[tokens, heads, head_dim] in and out. The cache already holds the batch's own keys.

        `sinks` is float32 [heads]: a logit that joins each softmax, unscaled, and has no value.
        """


class Convolve(Protocol):
    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor) -> Tensor:
        """The SiLU of each channel's causal convolution: [tokens, channels] in and out.

        `weight` [4, channels] and `bias` are float32. `state` is [slots, 3, channels]: a sequence's
        last inputs, oldest first. Tokens and slots may lie at any stride.
        """


class Scan(Protocol):
    def __call__(self, inputs: ScanInputs, state: Tensor) -> Tensor:
        """Return the shape of the values. `state` is float32 [slots, heads, value_dim, key_dim]."""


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

    def rope_and_cache_latent(
        self,
        queries: Parts,
        keys: Parts,
        batch: Batch,
        cos_sin_cache: Tensor,
        cache: Tensor,
        norm: Tensor | None,
        eps: float,
        interleaved: bool,
    ) -> Tensor:
        """Rotate the `rope` parts, cache the keys, and return the queries, with parts joined.

        `norm` weighs an RMSNorm of `keys.nope`. Interleaved pairs are neighbours; either way, the
        rotated pairs' first values come out before their second ones.
        """

    def plan_latent_attention(self, batch: Batch) -> AttendLatent:
        """Once per step, from the batch of the latents' cache group."""

    def plan_indexer(self, batch: Batch) -> Select:
        """Likewise, from that of the indexers' keys."""

    def plan_causal_conv1d(self, batch: Batch) -> Convolve:
        """Once per step, from a recurrent group's batch."""

    def plan_scan(self, batch: Batch) -> Scan:
        """Likewise. No sequence may start from a slot that another writes in the same step."""

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, gate_first: bool
    ) -> Tensor:
        """Normalise each group of x, and multiply by the SiLU of `gate` before or after that.

        Both are [tokens, groups * size], and `weight` is float32 [groups, size].
        """

    def plan_adapters(self, slots: Tensor, ranks: Tensor) -> Adapt:
        """Once per step, from each token's slot (or -1) and each slot's rank. Both are int32."""

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        """To [tokens, size], from [tokens, 2 * size] with the gates first if it has gates."""

    def multiply(self, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        """[tokens, inputs] to [tokens, outputs], as `F.linear` with the dequantized weight."""

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None = None,
        expert_scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """From [tokens, experts] to int32 ids and float32 weights, both [tokens, top_k].

        `bias` is added to the scores for the choice alone, and `expert_scales` multiplies the
        weights. Both are float32 [experts]. Whatever the logits hold, a token's ids are distinct.
        """

    def fused_moe(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        slots: Tensor,
        experts: ExpertWeights,
        activation: Activation,
    ) -> Tensor:
        """The weighted sum of what each token's experts make of it, with `route`'s ids and weights.

        `x` and the result are [tokens, hidden]. `slots` is the batch's: -1 marks padding.
        """

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        """float32 [lines, vocabulary] to int32 [lines]: valid ids, whatever the logits hold."""

    def look_up(self, tokens: Tensor, rows: Tensor, ends: Tensor, how: Speculation) -> Tensor:
        """Draft what followed the longest, and then latest, earlier copy of each row's end.

        `tokens` is the table of all rows, and `ends` [lines] has each one's last position. Drafts
        are written after it, and returned as int32 [lines, how.tokens]. There, the least match
        earns one draft and each further token another, and the rest are -1.
        """
