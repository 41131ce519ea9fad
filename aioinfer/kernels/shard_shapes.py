"""The kernel shapes that a shard's layers use."""

from collections.abc import Iterator

from aioinfer.checkpoint.sharding import Shard
from aioinfer.kernels.quantized import Layout
from aioinfer.kernels.shapes import KernelShape
from aioinfer.kernels.shapes.attention import AttentionShape, RopeAndCacheShape
from aioinfer.kernels.shapes.lora import LoRAShape
from aioinfer.kernels.shapes.pointwise import ActivationShape, RMSNormShape
from aioinfer.kernels.shapes.products import FusedMoEShape, QuantizedProductShape, RouteShape
from aioinfer.kernels.shapes.sampling import PromptLookupShape, SamplingShape
from aioinfer.messages import Speculation
from aioinfer.mlp_specs import Activation, Routing


def shapes_of(
    shard: Shard, max_lora_rank: int = 0, speculation: Speculation | None = None
) -> set[KernelShape]:
    """`max_lora_rank` is 0 if adapters are off."""
    return set(_shapes(shard, max_lora_rank, speculation))


def _shapes(shard: Shard, max_rank: int, speculation: Speculation | None) -> Iterator[KernelShape]:
    spec, heads, kv_heads = shard.spec, len(shard.heads), len(shard.kv_heads)
    layers = [spec.layers[index] for index in shard.layers]
    mlps = [size for size in (len(shard.mlp), len(shard.shared_mlp)) if size]
    for layer in layers:
        yield AttentionShape(heads=heads, kv_heads=kv_heads, head_dim=spec.head_dim, spec=layer)
    if max_rank:
        hidden, queries, keys = spec.hidden_size, heads * spec.head_dim, kv_heads * spec.head_dim
        yield LoRAShape(inputs=hidden, parts=(queries, keys, keys), max_rank=max_rank)
        yield LoRAShape(inputs=queries, parts=(hidden,), max_rank=max_rank)
        for size in mlps:
            yield LoRAShape(inputs=hidden, parts=(size, size), max_rank=max_rank)
            yield LoRAShape(inputs=size, parts=(hidden,), max_rank=max_rank)
    if spec.encoder is not None:
        return

    layout = Layout(how.kind, how.group) if (how := spec.quantization) else None
    if layout:
        for bias in False, spec.qkv_bias:
            yield QuantizedProductShape(layout=layout, bias=bias)
    if (experts := spec.experts) and any(map(spec.has_experts, shard.layers)):
        routing = Routing(top_k=experts.top_k, renormalize=experts.renormalize)
        yield RouteShape(experts=experts.count, routing=routing)
        yield FusedMoEShape(
            experts=experts.count, top_k=experts.top_k, activation=Activation(), layout=layout
        )
    if not spec.learned_positions:
        yield RMSNormShape(size=spec.hidden_size, float32_weight=bool(spec.norm_offset))
        for size in mlps:
            is_gelu = spec.activation == "gelu_tanh"
            yield ActivationShape(
                size=size, activation=Activation("gelu_tanh" if is_gelu else "silu")
            )
    for layer in layers:
        yield RopeAndCacheShape(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=spec.head_dim,
            rotary_dim=0 if layer.rope is None else 2 * len(spec.ropes[layer.rope].frequencies),
            qk_norm=spec.qk_norm,
            float32_norm=bool(spec.norm_offset),
        )
    if shard.parallel.is_last_stage and spec.head == "tokens":
        yield SamplingShape(vocab_size=spec.vocab_size)
        if speculation is not None:
            yield PromptLookupShape(speculation=speculation)
