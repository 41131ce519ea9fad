"""Real models' shapes, and a tiny one. Depth changes no kernel, so they have four layers."""

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.layers.rope import RopeSpec
from aioinfer.models.bert import BertSpec
from aioinfer.models.llama import LlamaSpec, MoESpec
from aioinfer.specs.mlp import Routing


def rope(turned):
    return RopeSpec(frequencies=tuple(1e4 ** (-2 * i / turned) for i in range(turned // 2)))


def spec(vocab, hidden, mlp, heads, kv_heads, head_dim, length, attention=None, depth=4, **more):
    return LlamaSpec(
        model_type="llama",
        vocab_size=vocab,
        hidden_size=hidden,
        mlp_size=mlp,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=(AttentionSpec(scale=head_dim**-0.5, **attention or {}),) * depth,
        norm_eps=1e-6,
        ropes=(rope(head_dim),),
        max_length=length,
        dtype="bfloat16",
        **more,
    )


LLAMA = spec(128_256, 4096, 14_336, 32, 8, 128, 131_072)
REAL = {
    "Llama-3.1-8B": LLAMA,
    "Mistral-7B": spec(32_000, 4096, 14_336, 32, 8, 128, 32_768, {"window": 4096}),
    "Qwen2.5-7B": spec(152_064, 3584, 18_944, 28, 4, 128, 32_768, qkv_bias=True),
    "Qwen3-4B": spec(151_936, 2560, 9728, 32, 8, 128, 40_960, qk_norm=True, tied_head=True),
    "SmolLM2-135M": spec(49_152, 576, 1536, 9, 3, 64, 8192, tied_head=True),
}
QWEN3_MOE = spec(
    *(151_936, 2048, 6144, 32, 4, 128, 40_960),
    qk_norm=True,
    experts=MoESpec(count=128, size=768, routing=Routing(top_k=8), layers=frozenset(range(4))),
)
BERT = BertSpec(
    model_type="bert",
    vocab_size=30_522,
    hidden_size=384,
    max_length=512,
    dtype="bfloat16",
    head="labels",
    labels=1,
    encoder=True,
    segments=2,
    depth=4,
    mlp_size=1536,
    heads=12,
    head_dim=32,
    norm_eps=1e-6,
    activation="gelu",
)
TINY = spec(259, 64, 96, 4, 2, 16, 512, depth=2)
