"""Any other causal language model of transformers, with its attention replaced by ours.

The model keeps its own layers and loads its own weights. It gains continuous batching, the paged
KV cache, prefix caching and our sampler, on one rank and without CUDA graphs.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import Any

import orjson
import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from aioinfer.checkpoint.files import one_line
from aioinfer.checkpoint.leftovers import LEFTOVERS
from aioinfer.checkpoint.tensors import StoredTensor, without_prefix
from aioinfer.errors import AioinferError, ConfigError, UnsupportedError
from aioinfer.kernels import Attend
from aioinfer.kernels.batch import Batch, LayerCache
from aioinfer.layers.builder import Builder
from aioinfer.layers.weights import Source, Weights
from aioinfer.models import hf_config
from aioinfer.models.family import Family
from aioinfer.models.network import TRANSFORMERS, ModelSpec, Network
from aioinfer.models.transformers_backend import attention
from aioinfer.models.transformers_backend.attention import Arguments, AttentionCall, PagedAttention
from aioinfer.models.transformers_backend.check import Check
from aioinfer.models.transformers_backend.stored_layout import StoredLayout
from aioinfer.models.transformers_backend.trace import inputs, trace

_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
_LENGTHS = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "model_max_length")
_UNSTATED_LENGTH = 2048  # as in vLLM


class TransformersSpec(ModelSpec, frozen=True, kw_only=True):
    settings: bytes
    """config.json, with any overrides."""
    architecture: str
    backbone: str
    calls: tuple[AttentionCall, ...]
    parameters: int


class _Depth(Struct):
    """The number of layers, which is checked before transformers builds them."""

    num_hidden_layers: hf_config.Layers | None = None


@dataclass(frozen=True)
class Transformers(Family[TransformersSpec]):
    name: str = "Transformers"
    model_type: str = TRANSFORMERS

    Spec = TransformersSpec
    QUANTIZABLE = False

    def parse(self, settings: dict[str, Any]) -> Any:
        return settings

    def tensor_name(self, key: str) -> str:
        return key

    def describe(self, config: dict[str, Any]) -> TransformersSpec:
        with _as_unsupported():
            parsed = _parse(config)
            kind = _class_of(parsed)
            text = parsed.get_text_config(decoder=True)
            if others := sorted({*(getattr(text, "layer_types", None) or ())} - _LAYER_TYPES):
                raise UnsupportedError(
                    f"its {' and '.join(others)} layers keep more than keys and values"
                )
            attention.register()
            with torch.device("meta"):
                model = kind.from_config(
                    parsed,
                    attn_implementation=attention.IMPLEMENTATION,
                    experts_implementation="eager",
                    dtype=torch.float32,
                )
            found = trace(model.eval())
            return TransformersSpec(
                model_type=self.model_type,
                vocab_size=found.vocab_size,
                hidden_size=found.hidden_size,
                max_length=_max_length(text),
                dtype=hf_config.dtype(parsed),
                overflows_float16="gemma" in text.model_type,
                settings=orjson.dumps(config),
                architecture=type(model).__name__,
                backbone=found.backbone,
                calls=tuple(found.calls),
                parameters=model.num_parameters(),
            )

    def build(self, b: Builder, spec: TransformersSpec) -> Network:
        return TransformersModel(b, spec)


class TransformersModel(Network):
    def __init__(self, b: Builder, spec: TransformersSpec) -> None:
        super().__init__(b, spec)
        if b.parallel.world_size > 1:
            raise ConfigError(
                f"{spec.architecture} runs on transformers' layers, which are not split between "
                "ranks. Remove -tp and -pp."
            )
        self._layers = [PagedAttention(b, call) for call in spec.calls]
        self.head = self._logits if spec.head == "tokens" else None
        b.manifest.parameters += spec.parameters
        if b.weights is None:
            return
        try:
            with _as_unsupported():
                self._model = model = _load(spec, b.weights, b.dtype)
                self.stored_layout = StoredLayout(model, b)
                self._backbone = model.get_submodule(spec.backbone)
                check = Check(model, spec.calls, spec.vocab_size, spec.max_length)
                self._tuned = _take_over_temperatures(model)
                check.require_given_positions()
                model.set_attn_implementation(attention.IMPLEMENTATION)
                check.require_separate_tokens()
                check.require_equal_logits(self, self._logits)
        except UnsupportedError as error:
            raise ConfigError(
                f"{spec.architecture} cannot be served through transformers: {one_line(error)}."
            ) from error

    def forward(
        self,
        batches: Sequence[Batch],
        stream: Tensor,
        caches: Sequence[LayerCache],
        on_layer: Callable[[], None],
    ) -> Tensor:
        ctx = self.context(batches, caches)
        layers = iter(self._layers)
        batch = batches[0]
        chunked: dict[object, Attend] = {}

        def attend(given: Arguments) -> Tensor:
            on_layer()
            if given.module in self._tuned:
                given = replace(given, query=_with_temperature(given, batch.positions))
            return next(layers)(given, ctx, chunked)

        with attention.handled_by(attend):
            output = self._backbone(**inputs(batch.tokens, batch.positions))
        self._output_type = type(output)
        hidden: Tensor = output[0][0]
        return hidden

    def _logits(self, hidden: Tensor) -> Tensor:
        """Families scale, cap or transform logits in their own `forward`, so that is what runs."""
        output = self._output_type(last_hidden_state=hidden[None])
        tokens = hidden.new_zeros((1, len(hidden)), dtype=torch.long)
        self._backbone.forward = lambda *_, **__: output
        try:
            logits: Tensor = self._model(input_ids=tokens, use_cache=False).logits[0]
        finally:
            del self._backbone.forward
        return logits.float()


@contextmanager
def _as_unsupported() -> Iterator[None]:
    try:
        yield
    except (AioinferError, UnsupportedError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a model's own code may raise anything
        raise UnsupportedError(
            f"its code fails when run this way ({type(error).__name__}: {one_line(error)})"
        ) from error


def _parse(settings: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    if (model_type := settings.get("model_type", "")) not in CONFIG_MAPPING:
        raise UnsupportedError(
            "the installed transformers does not know it, and a checkpoint's own code is never run"
        )
    return hf_config.parse(settings | {"return_dict": True}, model_type, sizes=_Depth)


def _class_of(config: Any) -> Any:
    """The auto class that generates text from text, as the checkpoint was saved to."""
    import transformers

    stated = config.architectures or ["ForCausalLM"]
    generates = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    if any(name.endswith(generates) for name in stated) and not config.is_encoder_decoder:
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    raise UnsupportedError("it is not a causal language model")


def _max_length(config: Any) -> int:
    stated = next(
        filter(None, (getattr(config, name, None) for name in _LENGTHS)), _UNSTATED_LENGTH
    )
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in parameters.values() if isinstance(each, dict)]
    lengths = []
    for rope in by_layer_type or [parameters]:
        # Past this, LongRoPE's frequencies depend on the longest sequence in the step.
        if rope.get("rope_type") == "longrope":
            return int(rope.get("original_max_position_embeddings") or stated)
        if rope.get("rope_type") == "yarn" and rope.get("factor"):
            lengths.append(
                (rope.get("original_max_position_embeddings") or stated) * rope["factor"]
            )
    return int(max([stated, *lengths]))


def _not_leftovers(keys: Iterable[str], config: Any) -> list[str]:
    """The unread keys that matter: not the usual leftovers, MTP layers or non-text parts."""
    text = config.get_text_config(decoder=True)
    harmless = [*LEFTOVERS, "*mtp*"]
    depth = text.num_hidden_layers
    mtp_layers = getattr(text, "num_nextn_predict_layers", None)
    harmless += [f"layers.{depth + index}.*" for index in range(mtp_layers or 0)]
    names = {key: without_prefix(key) for key in keys}
    if text is not config:
        names = {key: name for key, name in names.items() if name.startswith("layers.")}
    return sorted(key for key, x in names.items() if not any(fnmatchcase(x, p) for p in harmless))


def _folder_of(source: Source) -> Path:
    first = next(iter(source.values()))
    assert isinstance(first, StoredTensor), "a model starts from files"
    return Path(first.file).parent


def _load(spec: TransformersSpec, weights: Weights, dtype: torch.dtype) -> Any:
    """Load on the host and then move, since transformers needs accelerate to load onto a GPU."""
    from transformers import GenerationConfig
    from transformers.utils.logging import disable_progress_bar

    def on_parameter(*_: object) -> None:
        """transformers reports no progress, but it registers each weight that it has read."""
        weights.on_read(0)

    attention.register()
    disable_progress_bar()
    config = _parse(orjson.loads(spec.settings))
    kind = _class_of(config)
    options = {"dtype": dtype, "attn_implementation": "eager"}
    with register_module_parameter_registration_hook(on_parameter), torch.inference_mode(False):
        if weights.source is None:
            model = kind.from_config(config, **options)
        else:
            model, report = kind.from_pretrained(
                _folder_of(weights.source),
                config=config,
                generation_config=GenerationConfig(),
                use_safetensors=True,
                output_loading_info=True,
                **options,
            )
            if missing := sorted(report["missing_keys"]):  # which it has filled at random
                raise UnsupportedError(f"the checkpoint lacks {', '.join(missing[:3])}")
            if unread := _not_leftovers(report["unexpected_keys"], config):
                raise UnsupportedError(
                    f"the checkpoint holds {', '.join(map(repr, unread[:3]))}, which no layer reads"
                )
        for tensor in chain(model.parameters(), model.buffers()):
            # transformers leaves weights mapped, where a rewrite of the file would change them.
            tensor.data = tensor.data.to(weights.device, copy=True)
            weights.on_read(tensor.numel())
    return model.eval().requires_grad_(False)


def _take_over_temperatures(model: nn.Module) -> set[nn.Module]:
    """Llama 4's layers without RoPE scale a query by its place in the step, not in its sequence."""
    tuned: set[Any] = {
        module
        for module in model.modules()
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope
    }
    for module in tuned:
        module.attn_temperature_tuning = False
    return tuned


def _with_temperature(given: Arguments, positions: Tensor) -> Tensor:
    module: Any = given.module
    scales = ((positions + 1) // module.floor_scale).log1p() * module.attn_scale + 1
    scaled: Tensor = given.query * scales[:, None]
    return scaled.to(given.query.dtype)
