"""EAGLE-3 drafters, as the speculators library saves them and as the method's authors do."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import msgspec
import torch
from msgspec import Struct
from msgspec.structs import asdict, replace
from torch import Tensor

from aioinfer.config.fields import Count
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.embedding import VocabParallelEmbedding
from aioinfer.layers.linear import ColumnParallelLinear
from aioinfer.layers.norm import RMSNorm
from aioinfer.models import hf_config
from aioinfer.models.draft_head import AuxLayers, DraftHead, Target
from aioinfer.models.draft_vocabulary import DraftVocabulary
from aioinfer.models.llama import Llama, LlamaSpec, Switch
from aioinfer.models.network import Head, ModelSpec, Network

_NUM_AUX_LAYERS = 3


class Eagle3Settings(Struct, frozen=True, kw_only=True):
    """EAGLE-3's settings, under their names in config.json."""

    speculators_model_type: Literal["eagle3"] = "eagle3"
    draft_vocab_size: Count | None = None
    target_hidden_size: Count | None = None
    eagle_aux_hidden_state_layer_ids: AuxLayers | None = None
    """Each is the input of that layer. The target's depth names the last layer's output."""
    use_aux_hidden_state: Literal[True] = True
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    def aux_layers(self, depth: int) -> tuple[int, ...]:
        """The layers whose hidden states the drafter reads, in a target with `depth` layers."""
        return self.eagle_aux_hidden_state_layer_ids or (2, depth // 2, depth - 3)


class Eagle3Spec(LlamaSpec, frozen=True, kw_only=True):
    eagle3: Eagle3Settings

    @property
    def target_size(self) -> int:
        return self.eagle3.target_hidden_size or self.hidden_size


class Eagle3Model(DraftHead):
    def __init__(self, b: Builder, spec: Eagle3Spec, family: Llama) -> None:
        super().__init__(b, spec)
        settings = spec.eagle3
        hidden = spec.hidden_size
        eps = spec.norm_eps
        self._settings = settings
        self._target_size = spec.target_size
        if b.has("embed_tokens.weight"):
            self._embed_tokens = VocabParallelEmbedding(b / "embed_tokens", spec.vocab_size, hidden)

        aux_layers = len(settings.eagle_aux_hidden_state_layer_ids or ()) or _NUM_AUX_LAYERS
        self._aux_size = aux_size = aux_layers * spec.target_size
        self._input_norm = (
            RMSNorm(b / "input_norm", aux_size, eps) if settings.norm_before_fc else None
        )
        self._aux_norms = [
            RMSNorm(b / "fc_norm" / n, spec.target_size, eps)
            for n in range(aux_layers if settings.fc_norm else 0)
        ]
        self._fc = ColumnParallelLinear(b, aux_size, ("fc", hidden))

        first = b / "layers" / 0
        self._embedding_norm = family.norm(spec, first / "input_layernorm")
        self._hidden_norm = family.norm(spec, first / "hidden_norm")
        self._attention = family.self_attention(spec, first / "self_attn", 0, 2 * hidden)
        self._mlp_norm = family.norm(spec, first / "post_attention_layernorm")
        self._mlp = family.mlp(spec, first, 0)
        self._layers = [family.layer(spec, b / "layers" / n, n) for n in range(1, len(spec.layers))]
        self._norm = family.norm(spec, b / "norm")

        self._vocabulary = DraftVocabulary(b, spec, settings.draft_vocab_size)
        self.head = self._logits

    def borrow(self, target: Target, b: Builder) -> None:
        super().borrow(target, b)
        self._vocabulary.borrow(target.lm_head)

    def features(self, stream: Tensor, ctx: ForwardContext) -> Tensor:
        size = self._target_size
        x = stream[:, size : size + self._aux_size].contiguous()
        if self._input_norm is not None:
            x, _ = self._input_norm(x, None, ctx)
        if self._aux_norms:
            parts = zip(self._aux_norms, x.split(size, 1), strict=True)
            x = torch.cat([norm(part.contiguous(), None, ctx)[0] for norm, part in parts], 1)
        return self._fc(x, ctx)

    def extend(self, hidden: Tensor, embeddings: Tensor, ctx: ForwardContext) -> Tensor:
        embeddings, _ = self._embedding_norm(embeddings, None, ctx)
        normed, _ = self._hidden_norm(hidden, None, ctx)
        x = self._attention(torch.cat([embeddings, normed], 1), ctx)
        x, residual = self._mlp_norm(
            x, normed if self._settings.norm_before_residual else hidden, ctx
        )
        x = self._mlp(x, ctx)
        for layer in self._layers:
            x, residual = layer(x, residual, ctx)
        return self._norm(x, residual, ctx)[0] if self._settings.norm_output else x + residual

    def _logits(self, hidden: Tensor) -> Tensor:
        if not self._settings.norm_output:
            hidden, _ = self._norm(hidden, None, self.context_without_batch())
        return self._vocabulary.expand(self._vocabulary.logits(hidden, self.kernels))


@dataclass(frozen=True, kw_only=True)
class Eagle3(Llama):
    attention_bias: Switch = "attention_bias"
    ignored: tuple[str, ...] = ("t2d", "d2t", "verifier_*")

    Spec: ClassVar[type[ModelSpec]] = Eagle3Spec

    @staticmethod
    def describes(settings: dict[str, Any]) -> bool:
        """Whether a config.json is such a drafter's, or another of the speculators library."""
        marks = {"speculators_model_type", "draft_vocab_size", "eagle_config"}
        return bool(settings.keys() & marks) or "Eagle3" in str(settings.get("architectures"))

    @property
    def heads(self) -> dict[str, Head]:
        return {}  # a drafter cannot be served alone

    def build(self, b: Builder, spec: LlamaSpec) -> Network:
        assert isinstance(spec, Eagle3Spec)
        return Eagle3Model(b, spec, self)

    def tensor_name(self, key: str) -> str:
        return super().tensor_name(key).replace("midlayer.", "layers.0.")

    def parse(self, settings: dict[str, Any]) -> Any:
        nested = msgspec.convert(settings, _Nested)
        layer = nested.transformer_layer_config or settings
        own = msgspec.convert(settings | (nested.eagle_config or {}), Eagle3Settings)
        if layer_ids := msgspec.convert(settings, Eagle3Settings).eagle_aux_hidden_state_layer_ids:
            own = replace(own, eagle_aux_hidden_state_layer_ids=layer_ids)
        elif outputs := own.eagle_aux_hidden_state_layer_ids:
            # The ids in `eagle_config` are SGLang's, which name the layers' outputs.
            own = replace(own, eagle_aux_hidden_state_layer_ids=tuple(x + 1 for x in outputs))
        config = hf_config.parse(layer, msgspec.convert(layer, _Layer).model_type)
        config.eagle3 = own
        return config

    def describe(self, config: Any) -> Eagle3Spec:
        spec = replace(
            super().describe(config), qk_norm=config.model_type == "qwen3", tied_head=False
        )
        return Eagle3Spec(**asdict(spec), eagle3=config.eagle3)


class _Nested(Struct):
    transformer_layer_config: dict[str, Any] | None = None
    eagle_config: dict[str, Any] | None = None


class _Layer(Struct):
    model_type: Literal["llama", "qwen3"] = "llama"
