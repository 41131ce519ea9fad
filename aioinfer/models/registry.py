"""The architectures that are served. Most are a row that says how they differ from Llama.

Rows name their classes, and do not import them, so a server imports only the family that it serves.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

import msgspec

from aioinfer.base.progress import Progress
from aioinfer.checkpoint.tensors import DRAFTER
from aioinfer.distributed.collectives import Collectives
from aioinfer.errors import UnsupportedError
from aioinfer.layers.builder import Builder
from aioinfer.layers.manifest import Manifest
from aioinfer.machine.device import Device
from aioinfer.models.decoder import Decoder
from aioinfer.models.draft_head import AttachedDrafter
from aioinfer.models.family import Family
from aioinfer.models.llama import Experts
from aioinfer.models.network import TRANSFORMERS, ModelSpec, Network
from aioinfer.specs.cache import PagedSpec
from aioinfer.specs.messages import DraftSpec
from aioinfer.specs.parallel import ParallelState


class _Row:
    """A family's class, as `module:Class`, and its arguments. `vision` is such a name too."""

    def __init__(self, path: str, name: str, model_type: str, **switches: Any) -> None:
        self.model_type = model_type
        self._path = path
        self._name = name
        self._switches = switches

    @cached_property
    def family(self) -> Family[Any]:
        switches = self._switches
        if "vision" in switches:
            switches = switches | {"vision": _resolve(switches["vision"])}
        family: Family[Any] = _resolve(self._path)(self._name, self.model_type, **switches)
        return family


def _resolve(path: str) -> Any:
    return resolve_name(f"aioinfer.models.{path}")


class _Families(Mapping[str, Family[Any]]):
    """The families by `model_type`. Looking one up imports its module."""

    def __init__(self, *rows: _Row) -> None:
        self._rows = {row.model_type: row for row in rows}

    def __getitem__(self, model_type: str) -> Family[Any]:
        return self._rows[model_type].family

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


_QWEN3_5_EXPERTS = Experts(renormalize=True, shared_size="shared_expert_intermediate_size")
_QWEN4_EXPERTS = Experts(shared_size="shared_expert_intermediate_size")
FAMILIES: Mapping[str, Family[Any]] = _Families(
    _Row("llama:Llama", "Llama", "llama", attention_bias="attention_bias", mlp_bias="mlp_bias"),
    _Row("llama:Llama", "Mistral", "mistral", sliding_window=True),
    _Row("llama:Llama", "Qwen2", "qwen2", qkv_bias=True, sliding_window=True),
    _Row(
        "llama:Llama",
        "Qwen3",
        "qwen3",
        attention_bias="attention_bias",
        qk_norm=True,
        sliding_window=True,
    ),
    _Row("llama:Llama", "Phi3", "phi3", sliding_window=True, partial_rope=True, fused=True),
    _Row(
        "llama:Llama",
        "SmolLM3",
        "smollm3",
        attention_bias="attention_bias",
        mlp_bias="mlp_bias",
        sliding_window=True,
        rope_layers="no_rope_layers",  # Despite the name, a 1 marks a layer with RoPE.
    ),
    _Row(
        "llama:Llama",
        "Mixtral",
        "mixtral",
        sliding_window=True,
        experts=Experts("num_local_experts", size="intermediate_size", renormalize=True),
        mixtral_names=True,
    ),
    _Row(
        "llama:Llama",
        "Qwen2Moe",
        "qwen2_moe",
        qkv_bias="qkv_bias",
        sliding_window=True,
        experts=Experts(shared_size="shared_expert_intermediate_size", has_dense_layers=True),
    ),
    _Row(
        "llama:Llama",
        "Qwen3Moe",
        "qwen3_moe",
        attention_bias="attention_bias",
        qk_norm=True,
        sliding_window=True,
        experts=Experts(has_dense_layers=True),
    ),
    _Row("gemma:Gemma", "Gemma2", "gemma2", soft_cap="attn_logit_softcapping"),
    _Row("gemma:Gemma", "Gemma3Text", "gemma3_text", generator="Gemma3ForCausalLM", qk_norm=True),
    _Row(
        "gemma:Gemma",
        "Gemma3",
        "gemma3",
        multimodal=True,
        qk_norm=True,
        vision="gemma:Gemma3Vision",
    ),
    _Row("gpt2:Gpt2", "GPT2", "gpt2", generator="GPT2LMHeadModel"),
    _Row("bert:Bert", "Bert", "bert"),
    _Row("bert:Roberta", "Roberta", "roberta"),
    _Row("bert:Roberta", "XLMRoberta", "xlm-roberta"),
    _Row("gpt_oss:GptOss", "GptOss", "gpt_oss"),
    _Row("llama:Llama", "Ministral", "ministral", sliding_window=True),
    _Row("mistral3:Mistral3", "Ministral3", "ministral3"),
    _Row(
        "mistral3:Mistral3",
        "Mistral3",
        "mistral3",
        multimodal=True,
        vision="mistral3:PixtralVision",
    ),
    _Row("minimax:MiniMaxM2", "MiniMaxM2", "minimax_m2"),
    _Row("qwen3_5:Qwen3_5", "Qwen3_5", "qwen3_5", multimodal=True, vision="qwen_vl:QwenVision"),
    _Row("qwen3_5:Qwen3_5", "Qwen3_5Text", "qwen3_5_text", generator="Qwen3_5ForCausalLM"),
    _Row(
        "qwen3_5:Qwen3_5",
        "Qwen3_5Moe",
        "qwen3_5_moe",
        multimodal=True,
        vision="qwen_vl:QwenVision",
        experts=_QWEN3_5_EXPERTS,
    ),
    _Row(
        "qwen3_5:Qwen3_5",
        "Qwen3_5MoeText",
        "qwen3_5_moe_text",
        generator="Qwen3_5MoeForCausalLM",
        experts=_QWEN3_5_EXPERTS,
    ),
    _Row(
        "qwen3_5:Qwen3_5",
        "Qwen3Next",
        "qwen3_next",
        grouped_by_key_head=True,
        experts=Experts(shared_size="shared_expert_intermediate_size", has_dense_layers=True),
    ),
    *(
        row
        for name, model_type, experts in (
            ("Qwen4", "qwen4", None),
            ("Qwen4Moe", "qwen4_moe", _QWEN4_EXPERTS),
            ("Qwen4Exp", "qwen4_exp", _QWEN4_EXPERTS),
        )
        for row in (
            _Row(
                "qwen4:Qwen4",
                name,
                model_type,
                multimodal=True,
                vision="qwen_vl:QwenVision",
                experts=experts,
            ),
            _Row(
                "qwen4:Qwen4",
                f"{name}Text",
                f"{model_type}_text",
                generator=f"{name}ForCausalLM",
                experts=experts,
            ),
        )
    ),
    _Row("gemma4:Gemma4", "Gemma4", "gemma4", multimodal=True, vision="gemma4:Gemma4Vision"),
    _Row("gemma4:Gemma4", "Gemma4Text", "gemma4_text", generator="Gemma4ForCausalLM"),
    _Row("gemma4_unified:Gemma4Unified", "Gemma4Unified", "gemma4_unified"),
    _Row(
        "gemma4:Gemma4",
        "Gemma4UnifiedText",
        "gemma4_unified_text",
        generator="Gemma4UnifiedForCausalLM",
    ),
    _Row("deepseek:Deepseek", "DeepseekV3", "deepseek_v3"),
    _Row("deepseek:Deepseek", "DeepseekV32", "deepseek_v32", indexer="halves"),
    _Row("deepseek_v4:DeepseekV4", "DeepseekV4", "deepseek_v4"),
    _Row("deepseek:Deepseek", "DeepseekV3", "kimi_k2", config_type="deepseek_v3"),
    _Row(
        "deepseek:Deepseek",
        "KimiK25",
        "kimi_k25",
        multimodal=True,
        config_type="deepseek_v3",
        ignored=("vision_tower.*", "mm_projector.*"),
    ),
    _Row("glm4_moe:Glm4Moe", "Glm4Moe", "glm4_moe"),
    _Row("glm4_moe:Glm4Moe", "Glm4vMoe", "glm4v_moe", multimodal=True, ignored=("visual.*",)),
    _Row("deepseek:Deepseek", "Glm4MoeLite", "glm4_moe_lite", latent_norm_eps=None),
    _Row(
        "deepseek:Deepseek", "GlmMoeDsa", "glm_moe_dsa", indexer="interleaved", latent_norm_eps=None
    ),
    _Row(
        "glm5_next:Glm5Next",
        "Glm5Next",
        "glm5_next",
        multimodal=True,
        vision="glm5_next:Glm5NextVision",
    ),
    _Row("idefics3:Idefics3", "Idefics3", "idefics3"),
    _Row("idefics3:Idefics3", "SmolVLM", "smolvlm"),
    _Row(
        "qwen_vl:QwenVL",
        "Qwen2VL",
        "qwen2_vl",
        qkv_bias=True,
        sliding_window=True,
        vision="qwen_vl:Qwen2Vision",
    ),
    _Row("qwen_vl:QwenVL", "Qwen2_5_VL", "qwen2_5_vl", qkv_bias=True, sliding_window=True),
    _Row(
        "qwen_vl:QwenVL",
        "Qwen3VL",
        "qwen3_vl",
        attention_bias="attention_bias",
        qk_norm=True,
        mrope_interleaved=True,
    ),
    _Row(
        "qwen_vl:QwenVL",
        "Qwen3VLMoe",
        "qwen3_vl_moe",
        attention_bias="attention_bias",
        qk_norm=True,
        mrope_interleaved=True,
        experts=Experts(renormalize=True, has_dense_layers=True, transposed=True),
    ),
    _Row("laguna:Laguna", "Laguna", "laguna"),
    _Row("lfm:Lfm2", "Lfm2", "lfm2"),
    _Row("lfm:Lfm2", "Lfm2Moe", "lfm2_moe", experts=Experts()),
    _Row("lfm:Lfm2", "Lfm2Vl", "lfm2_vl", multimodal=True, vision="lfm_vl:Lfm2Vision"),
    _Row("lfm:Lfm3", "Lfm3", "lfm3"),
    _Row("lfm:Lfm3", "Lfm3Vl", "lfm3_vl", multimodal=True, vision="lfm_vl:Lfm3Vision"),
    _Row("muse_glimmer:MuseGlimmer", "MuseGlimmer", "muse_glimmer"),
    _Row("nemotron_h:NemotronH", "NemotronH", "nemotron_h"),
    _Row("whisper:Whisper", "Whisper", "whisper"),
    _Row(
        "qwen3_asr:Qwen3Asr", "Qwen3ASR", "qwen3_asr", attention_bias="attention_bias", qk_norm=True
    ),
    _Row("bert:DistilBert", "DistilBert", "distilbert"),
    _Row("modernbert:ModernBert", "ModernBert", "modernbert"),
    _Row("mpnet:MPNet", "MPNet", "mpnet"),
    _Row("nomic:NomicBert", "NomicBert", "nomic_bert"),
    _Row("gte:Gte", "Gte", "gte"),
    _Row("gte:Gte", "New", "new"),
    _Row("eagle3:Eagle3", "Eagle3", "eagle3"),
    _Row("dflash:DFlash", "DFlash", "dflash"),
    _Row("gemma4_assistant:Gemma4Assistant", "Gemma4Assistant", "gemma4_assistant"),
    _Row("transformers_backend:Transformers", "Transformers", TRANSFORMERS),
    _Row("family:Refused", "DeepseekV41", "deepseek_v41", title="DeepSeek V4.1"),
    _Row("family:Refused", "KimiK3", "kimi_k3", title="Kimi K3", multimodal=True),
)


def decode_spec(encoded: bytes) -> ModelSpec:
    """Decode a spec from msgpack, as the subclass that its family uses."""
    model_type = msgspec.msgpack.decode(encoded, type=ModelSpec).model_type
    return msgspec.msgpack.decode(encoded, type=FAMILIES[model_type].Spec)


def build(b: Builder, spec: ModelSpec) -> Network:
    """A rank's part of the model, and on the last stage its drafter."""
    model = FAMILIES[spec.model_type].build(b, spec)
    if spec.drafter is not None and b.parallel.is_last_stage:
        model.drafter = _build_drafter(b, model, spec.drafter)
    return model


def _build_drafter(b: Builder, target: Network, draft_spec: DraftSpec) -> Network:
    own = b.for_drafter()
    manifest = b.manifest
    first_cache = len(b.manifest.caches)
    if draft_spec.encoded_spec:
        spec = decode_spec(draft_spec.encoded_spec)
        drafter = FAMILIES[spec.model_type].build(own.within(DRAFTER, spec.quantization), spec)
    else:
        drafter = FAMILIES[target.spec.model_type].mtp(own, target.spec)
        manifest.tensors |= own.manifest.tensors
        manifest.matrices |= own.manifest.matrices
    if isinstance(drafter, AttachedDrafter):
        assert isinstance(target, Decoder)
        drafter.borrow(target, b)
    manifest.parameters += own.manifest.parameters
    manifest.quantized_parameters += own.manifest.quantized_parameters
    manifest.quantized_bytes += own.manifest.quantized_bytes
    # A drafter both lags and leads the target, so its caches cannot be windows or states.
    for index, cache in enumerate(manifest.caches[first_cache:], first_cache):
        if not isinstance(cache, PagedSpec):
            raise UnsupportedError("a draft model cannot have recurrent layers")
        manifest.caches[index] = msgspec.structs.replace(cache, window=None)
    return drafter


def manifest_of(
    spec: ModelSpec,
    parallel: ParallelState | None = None,
    dtype: str = "float32",
    cache_dtype: str | None = None,
    stored: Collection[str] | None = None,
) -> Manifest:
    """Build a rank's part, or else the whole model, with no weights."""
    parallel = parallel or ParallelState()
    b = Builder(
        parallel=parallel,
        collectives=Collectives(parallel, Device(), Progress()),
        dtype_name=dtype,
        cache_dtype=cache_dtype or dtype,
        max_length=spec.max_length,
        quant_config=spec.quantization,
        stored=stored,
    )
    build(b, spec)
    return b.manifest
