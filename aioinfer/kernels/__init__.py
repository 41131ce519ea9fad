"""The interface of the kernels, which exist in torch (`reference`), `triton` and C (`native`).

One layer's KV cache is [blocks * block_size, 2, kv_heads, head_dim]: each slot holds a key and then
a value. The cache has the activations' dtype or an 8-bit float, in which values that are too large
saturate. A kernel's results for padding tokens are undefined, and may be NaN.

A `plan_` method is called once per step, and does the work that all layers share. It returns the
function that each layer calls.
"""

from typing import Protocol

import torch
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels.batch import Batch, LowRank, SamplingMetadata
from aioinfer.kernels.compressed_attention import Entries, SharedKVWeights, Window
from aioinfer.kernels.compression import CompressorWeights, Pooling
from aioinfer.kernels.gated_residual import Injection
from aioinfer.kernels.hyper_connection import HyperConnectionSpec, HyperConnectionWeights, Streams
from aioinfer.kernels.mla import AttendLatent, Parts, Select
from aioinfer.kernels.ngrams import NgramHash, NgramTable
from aioinfer.kernels.quantized import ExpertWeights, Weight
from aioinfer.kernels.recurrence import ScanInputs
from aioinfer.specs.messages import Speculation
from aioinfer.specs.mlp import Activation, Routing


class Attend(Protocol):
    def __call__(
        self,
        queries: Tensor,
        cache: Tensor,
        spec: AttentionSpec,
        sinks: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> Tensor:
        """Attend, from queries [tokens, heads, head_dim] to a result of the same shape.

        The cache already holds the keys and values of the batch's own tokens.

        `sinks` is float32 [heads]: an unscaled logit that joins each softmax but has no value.

        A sharded batch attends only to the rank's own keys, and has `lse` in place of `sinks`:
        float32 [tokens, heads], filled with -inf, which gets the base-2 logarithm of each softmax's
        denominator. For a token that sees no key, `lse` stays -inf and the result is undefined.
        """


class AttendSelected(Protocol):
    def __call__(
        self,
        queries: Tensor,
        cache: Tensor,
        spec: AttentionSpec,
        selected: Tensor,
        lse: Tensor | None = None,
    ) -> Tensor:
        """Like `Attend`, but a token attends only to its positions in the result of a `Select`."""


class Convolve(Protocol):
    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, silu: bool = True
    ) -> Tensor:
        """Apply a causal convolution, then any SiLU, to each channel of [tokens, channels].

        `weight` [width, channels] and `bias` are float32. `state` is [slots, width - 1, channels]:
        a sequence's last inputs, oldest first. Tokens and slots may lie at any stride.
        """


class Scan(Protocol):
    def __call__(self, inputs: ScanInputs, state: Tensor) -> Tensor:
        """Run the recurrence, and return outputs that have the shape of `inputs.values`.

        `state` is float32 [slots, heads, value_dim, key_dim], and is updated in place.
        """


class Adapt(Protocol):
    def __call__(self, y: Tensor, x: Tensor, weights: LowRank) -> None:
        """Add each token's LoRA product of `x` to `y` [tokens, outputs], in place."""


class Kernels(Protocol):
    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Return the norm of `x + residual`, and that sum.

        With a residual, both inputs may be overwritten.

        Here and in `qk_norm`, weights may be float32 where activations are not.
        """

    def hyper_connect(
        self,
        x: Tensor,
        residual: Streams | None,
        weights: HyperConnectionWeights,
        spec: HyperConnectionSpec,
    ) -> tuple[Tensor, Streams]:
        """Add a block's output to the streams. Return the next block's input, and those streams.

        With no residual, x holds the streams themselves, as [tokens, streams, hidden].
        """

    def inject_and_norm(
        self, streams: Tensor, injection: Injection | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Add a block's output to the streams. Return each stream's RMSNorm, and the streams.

        Streams are [tokens, streams, hidden], and `weight` is float32 [streams, hidden].
        """

    def mix_streams(self, normed: Tensor, low_rank: Tensor, weight: Tensor) -> Tensor:
        """Gate the normalised streams, and return their mean [tokens, hidden].

        The gates are `sigmoid(silu(low_rank / streams) @ weight.T)`. `low_rank` is [tokens, rank],
        with tokens at any stride, and `weight` is [streams * hidden, rank].
        """

    def embed_ngrams(
        self, batch: Batch, hashing: NgramHash, table: NgramTable, dtype: torch.dtype
    ) -> Tensor:
        """Return [tokens, heads * table.size], with zeros for the rows that the table lacks."""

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
        is float32 [positions, 2, pairs]: cosines, then sines. Rotation is NeoX style: a head's
        value i pairs with its value i + pairs, and the values from 2 * pairs on are not rotated.
        `qk_norm` is [2, head_dim].
        """

    def plan_attention(self, batch: Batch) -> Attend:
        """Plan paged attention for the batch of one cache group."""

    def plan_sparse_attention(self, batch: Batch) -> AttendSelected:
        """Plan causal attention to the keys that an indexer selects, for one cache group."""

    def norm_and_rotate(
        self, heads: Tensor, positions: Tensor, cos_sin_cache: Tensor, weight: Tensor, eps: float
    ) -> Tensor:
        """Treat heads [tokens, heads, head_dim] as `rope_and_cache` treats queries.

        Tokens may lie at any stride, and `weight` is float32 [head_dim].
        """

    def rope_and_cache_latent(
        self,
        queries: Parts,
        keys: Parts,
        batch: Batch,
        cos_sin_cache: Tensor | None,
        cache: Tensor,
        norm: Tensor | None,
        eps: float,
        interleaved: bool,
    ) -> Tensor:
        """Rotate the `rope` parts, cache the keys, and return the queries, with parts joined.

        `norm` is the weight of an RMSNorm over `keys.nope`. With `interleaved`, neighbouring values
        form a pair (GPT-J style). Either way, the result has all of the pairs' first values, and
        then all of their second values. With no `cos_sin_cache`, the `rope` parts are empty.
        """

    def plan_latent_attention(self, batch: Batch) -> AttendLatent:
        """Plan latent attention (MLA) for the batch of the latents' cache group."""

    def plan_indexer(self, batch: Batch) -> Select:
        """Plan the sparse indexer for the batch of the indexer keys' cache group."""

    def merge_attention(self, outputs: Tensor, lse: Tensor, sinks: Tensor | None) -> Tensor:
        """Merge the results of an `Attend` on each shard of a cache, into [tokens, heads, size].

        `outputs` is [shards, tokens, heads, size] and `lse` is [shards, tokens, heads]. In each,
        all heads lie at one stride, as in a contiguous tensor with a longer last dimension.
        """

    def merge_candidates(self, candidates: Tensor) -> Tensor:
        """Return the best entries among the shards' candidates (see `Select`), in their order.

        `candidates` is int64 [shards, tokens, top_k], and the result is int32 [tokens, top_k].
        """

    def compress_and_cache(
        self,
        x: Tensor,
        pooling: Pooling,
        weights: CompressorWeights,
        tail_batch: Batch,
        tail: Tensor,
        batch: Batch,
        cache: Tensor,
    ) -> None:
        """Write x [tokens, pooling.width] to `tail`, and the entries that it completes to `cache`.

        Tokens may lie at any stride in x. See `compression.py`.
        """

    def rope_heads(self, x: Tensor, positions: Tensor, cos_sin_cache: Tensor) -> Tensor:
        """Rotate the last values of x [tokens, heads, head_dim], in neighbouring pairs."""

    def compressed_attention(
        self,
        queries: Tensor,
        kv: Tensor,
        weights: SharedKVWeights,
        window: Window,
        entries: Entries | None,
    ) -> Tensor:
        """Normalise and rotate queries and `kv`, cache `kv` in the window, and attend.

        Queries and the result are [tokens, heads, head_dim]. `kv` is [tokens, head_dim], with
        tokens at any stride. See `compressed_attention.py`.
        """

    def plan_causal_conv1d(self, batch: Batch) -> Convolve:
        """Plan the convolution for the batch of a recurrent cache group."""

    def plan_scan(self, batch: Batch) -> Scan:
        """Plan the scan for the batch of a recurrent cache group.

        No sequence may start from a slot that another sequence writes in the same step.
        """

    def gated_rms_norm(
        self,
        x: Tensor,
        gate: Tensor,
        weight: Tensor,
        eps: float,
        gate_first: bool,
        sigmoid: bool = False,
    ) -> Tensor:
        """Normalise each group of x, and multiply by the SiLU of `gate` before or after that.

        With `sigmoid`, the gate's sigmoid takes the place of its SiLU.

        `x` and `gate` are [tokens, groups * size], and `weight` is float32 [groups, size].
        """

    def plan_adapters(self, slots: Tensor, ranks: Tensor) -> Adapt:
        """Plan LoRA from each token's adapter slot (or -1) and each slot's rank, both int32."""

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        """Return [tokens, size]. A gated activation takes [tokens, 2 * size], gates first."""

    def multiply(self, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        """Compute `F.linear` with the dequantized weight: [tokens, inputs] to [tokens, outputs]."""

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None = None,
        expert_scales: Tensor | None = None,
        assigned: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """From logits [tokens, experts] to int32 ids and float32 weights, both [tokens, top_k].

        `bias` is added to the scores for the choice alone, and `expert_scales` multiplies the
        weights. Both are float32 [experts]. Whatever the logits hold, a token's ids are distinct.

        With `assigned`, int32 [tokens, top_k], the scores only weigh those experts (hash routing).
        An expert that is assigned twice weighs twice, and an unassigned one fills in with weight 0.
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
        """Return the weighted sum of each token's experts' outputs, by `route`'s ids and weights.

        `x` and the result are [tokens, hidden]. `slots` is the batch's `slot_mapping`, in which -1
        marks padding.
        """

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        """Sample int32 [batch] from float32 [batch, vocab]. Ids are valid even for NaN logits."""

    def look_up(
        self, tokens: Tensor, rows: Tensor, ends: Tensor, speculation: Speculation
    ) -> Tensor:
        """Draft tokens by prompt lookup (n-gram speculation).

        A row's drafts are the tokens that followed the longest earlier match of its end. Among
        equally long matches, the latest wins.

        `tokens` is the token table of all rows, and `ends` [batch] has each row's last position.
        Drafts are written to the table after that position, and returned as int32 [batch,
        speculation.tokens]. In the result, a match of `min_match` tokens keeps one draft and each
        further matched token keeps one more. The other drafts are -1.
        """
