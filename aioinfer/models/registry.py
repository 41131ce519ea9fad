"""The architectures that are served. Most are a row that says how they differ from Llama."""

from collections.abc import Collection
from typing import Any

import msgspec

from aioinfer.base.progress import Progress
from aioinfer.checkpoint.tensors import DRAFTER
from aioinfer.distributed.collectives import Collectives
from aioinfer.errors import UnsupportedError
from aioinfer.layers.builder import Builder
from aioinfer.layers.manifest import Manifest
from aioinfer.machine.device import Device
from aioinfer.models.bert import Bert, DistilBert, Roberta
from aioinfer.models.decoder import DecoderModel
from aioinfer.models.deepseek import Deepseek
from aioinfer.models.draft_head import DraftHead
from aioinfer.models.eagle3 import EAGLE3, Eagle3
from aioinfer.models.family import Family
from aioinfer.models.gemma import Gemma, Gemma3Vision
from aioinfer.models.gemma4 import Gemma4, Gemma4Vision
from aioinfer.models.glm4_moe import Glm4Moe
from aioinfer.models.gpt2 import Gpt2
from aioinfer.models.gpt_oss import GptOss
from aioinfer.models.idefics3 import Idefics3
from aioinfer.models.llama import Experts, Llama
from aioinfer.models.minimax import MiniMaxM2
from aioinfer.models.mistral3 import Mistral3, PixtralVision
from aioinfer.models.modernbert import ModernBert
from aioinfer.models.mpnet import MPNet
from aioinfer.models.nemotron_h import NemotronH
from aioinfer.models.network import ModelSpec, Network
from aioinfer.models.nomic import NomicBert
from aioinfer.models.qwen3_5 import Qwen3_5
from aioinfer.models.qwen_vl import QwenVision, QwenVL
from aioinfer.models.transformers_backend import Transformers
from aioinfer.specs.cache import PagedSpec
from aioinfer.specs.messages import DraftSpec
from aioinfer.specs.parallel import ParallelState

_QWEN3_5_EXPERTS = Experts(renormalize=True, shared_size="shared_expert_intermediate_size")
_ROWS: tuple[Family[Any], ...] = (
    Llama("Llama", "llama", attention_bias="attention_bias", mlp_bias="mlp_bias"),
    Llama("Mistral", "mistral", sliding_window=True),
    Llama("Qwen2", "qwen2", qkv_bias=True, sliding_window=True),
    Llama("Qwen3", "qwen3", attention_bias="attention_bias", qk_norm=True, sliding_window=True),
    Llama("Phi3", "phi3", sliding_window=True, partial_rope=True, fused=True),
    Llama(
        "SmolLM3",
        "smollm3",
        attention_bias="attention_bias",
        mlp_bias="mlp_bias",
        sliding_window=True,
        rope_layers="no_rope_layers",  # Despite the name, a 1 marks a layer with RoPE.
    ),
    Llama(
        "Mixtral",
        "mixtral",
        sliding_window=True,
        experts=Experts("num_local_experts", size="intermediate_size", renormalize=True),
        mixtral_names=True,
    ),
    Llama(
        "Qwen2Moe",
        "qwen2_moe",
        qkv_bias="qkv_bias",
        sliding_window=True,
        experts=Experts(shared_size="shared_expert_intermediate_size", has_dense_layers=True),
    ),
    Llama(
        "Qwen3Moe",
        "qwen3_moe",
        attention_bias="attention_bias",
        qk_norm=True,
        sliding_window=True,
        experts=Experts(has_dense_layers=True),
    ),
    Gemma("Gemma2", "gemma2", soft_cap="attn_logit_softcapping"),
    Gemma("Gemma3Text", "gemma3_text", generator="Gemma3ForCausalLM", qk_norm=True),
    Gemma("Gemma3", "gemma3", multimodal=True, qk_norm=True, vision=Gemma3Vision),
    Gpt2("GPT2", "gpt2", generator="GPT2LMHeadModel"),
    Bert("Bert", "bert"),
    Roberta("Roberta", "roberta"),
    Roberta("XLMRoberta", "xlm-roberta"),
    GptOss("GptOss", "gpt_oss"),
    Llama("Ministral", "ministral", sliding_window=True),
    Mistral3("Ministral3", "ministral3"),
    Mistral3("Mistral3", "mistral3", multimodal=True, vision=PixtralVision),
    MiniMaxM2("MiniMaxM2", "minimax_m2"),
    Qwen3_5("Qwen3_5", "qwen3_5", multimodal=True, vision=QwenVision),
    Qwen3_5("Qwen3_5Text", "qwen3_5_text", generator="Qwen3_5ForCausalLM"),
    Qwen3_5(
        "Qwen3_5Moe", "qwen3_5_moe", multimodal=True, vision=QwenVision, experts=_QWEN3_5_EXPERTS
    ),
    Qwen3_5(
        "Qwen3_5MoeText",
        "qwen3_5_moe_text",
        generator="Qwen3_5MoeForCausalLM",
        experts=_QWEN3_5_EXPERTS,
    ),
    Qwen3_5(
        "Qwen3Next",
        "qwen3_next",
        grouped_by_key_head=True,
        experts=Experts(shared_size="shared_expert_intermediate_size", has_dense_layers=True),
    ),
    Gemma4("Gemma4", "gemma4", multimodal=True, vision=Gemma4Vision),
    Gemma4("Gemma4Text", "gemma4_text", generator="Gemma4ForCausalLM"),
    Deepseek("DeepseekV3", "deepseek_v3"),
    Deepseek("DeepseekV32", "deepseek_v32", indexer="halves"),
    Deepseek("DeepseekV3", "kimi_k2", config_type="deepseek_v3"),
    Deepseek(
        "KimiK25",
        "kimi_k25",
        multimodal=True,
        config_type="deepseek_v3",
        ignored=("vision_tower.*", "mm_projector.*"),
    ),
    Glm4Moe("Glm4Moe", "glm4_moe"),
    Glm4Moe("Glm4vMoe", "glm4v_moe", multimodal=True, ignored=("visual.*",)),
    Deepseek("Glm4MoeLite", "glm4_moe_lite"),
    Deepseek("GlmMoeDsa", "glm_moe_dsa", indexer="interleaved"),
    Idefics3("Idefics3", "idefics3"),
    Idefics3("SmolVLM", "smolvlm"),
    QwenVL("Qwen2_5_VL", "qwen2_5_vl", qkv_bias=True, sliding_window=True),
    QwenVL(
        "Qwen3VL", "qwen3_vl", attention_bias="attention_bias", qk_norm=True, mrope_interleaved=True
    ),
    NemotronH("NemotronH", "nemotron_h"),
    DistilBert("DistilBert", "distilbert"),
    ModernBert("ModernBert", "modernbert"),
    MPNet("MPNet", "mpnet"),
    NomicBert("NomicBert", "nomic_bert"),
    Eagle3("Eagle3", EAGLE3),
    Transformers(),
)

FAMILIES: dict[str, Family[Any]] = {family.model_type: family for family in _ROWS}


def decode_spec(encoded: bytes) -> ModelSpec:
    """Decode a spec from msgpack, as the subclass that its family uses."""
    model_type = msgspec.msgpack.decode(encoded, type=ModelSpec).model_type
    return msgspec.msgpack.decode(encoded, type=FAMILIES[model_type].Spec)


def build(b: Builder, spec: ModelSpec) -> Network:
    """A rank's part of the model, and on the last stage its drafter."""
    model = FAMILIES[spec.model_type].build(b, spec)
    if spec.drafter is not None and b.parallel.is_last_stage:
        model.drafter = _build_drafter(b, model, spec.drafter)
        model.stream_size = max(
            model.stream_size, spec.hidden_size * (1 + len(spec.drafter.aux_layers))
        )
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
    if isinstance(drafter, DraftHead):
        assert isinstance(target, DecoderModel)
        drafter.borrow(target, b)
    manifest.parameters += own.manifest.parameters
    manifest.quantized_parameters += own.manifest.quantized_parameters
    manifest.quantized_bytes += own.manifest.quantized_bytes
    # A drafter both lags and leads the target, so its caches cannot be windows or states.
    for index, cache in enumerate(manifest.caches[first_cache:], first_cache):
        if not isinstance(cache, PagedSpec):
            raise UnsupportedError("a draft model cannot have recurrent layers")
        manifest.caches[index] = PagedSpec(cache.shape, cache.dtype)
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
