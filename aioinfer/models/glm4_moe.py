"""GLM-4.5 to 4.7: Llama's attention with RoPE on half of each head, and DeepSeek's experts."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from msgspec.structs import asdict, replace

from aioinfer.layers.builder import Builder
from aioinfer.layers.context import Module
from aioinfer.models.deepseek import DeepseekMoESpec, mtp_tensors
from aioinfer.models.draft_head import MtpNames, MultiTokenPredictor
from aioinfer.models.llama import Llama, LlamaSpec, Switch
from aioinfer.models.network import ModelSpec, Network


class Glm4MoeSpec(LlamaSpec, frozen=True, kw_only=True):
    moe: DeepseekMoESpec
    mtp_tensors: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Glm4Moe(Llama):
    qkv_bias: Switch = "attention_bias"
    partial_rope: bool = True

    Spec: ClassVar[type[ModelSpec]] = Glm4MoeSpec

    def mlp(self, spec: LlamaSpec, b: Builder, index: int) -> Module:
        assert isinstance(spec, Glm4MoeSpec)
        if index in spec.moe.layers:
            return spec.moe.build(b / "mlp", spec.hidden_size)
        return super().mlp(spec, b, index)

    def mtp(self, b: Builder, spec: LlamaSpec) -> Network:
        assert isinstance(spec, Glm4MoeSpec)
        b = b / "layers" / len(spec.layers)
        last = len(spec.layers) - 1
        sparse = replace(spec, moe=replace(spec.moe, layers=frozenset([last])))
        layer = self.layer(sparse, b, last)
        return MultiTokenPredictor(b, spec, MtpNames(), layer, partial(self.norm, spec))

    def unread(self, spec: LlamaSpec) -> tuple[str, ...]:
        assert isinstance(spec, Glm4MoeSpec)
        return self.ignored + spec.mtp_tensors

    def describe(self, config: Any) -> Glm4MoeSpec:
        # GLM-4.5V has no QK norm, whatever its config says.
        qk_norm = not self.multimodal and config.use_qk_norm
        return Glm4MoeSpec(
            **asdict(replace(super().describe(config), qk_norm=qk_norm)),
            moe=DeepseekMoESpec.read(config),
            mtp_tensors=mtp_tensors(config),
        )
