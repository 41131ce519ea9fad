"""The encoders of media, which run transformers' own modules on weights from the builder."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any

import msgspec
import torch
import torch.nn.functional as F
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from aioinfer.checkpoint.quiet import silence
from aioinfer.layers.builder import Builder


class VisionSpec(Struct, frozen=True, kw_only=True):
    settings: bytes
    """The whole content of config.json."""
    modules: tuple[str, ...]
    """The submodules of transformers' model that `get_image_features` runs, if it is served."""
    audio_modules: tuple[str, ...] = ()
    """The submodules that `get_audio_features` runs, if it is served."""
    tensors: dict[str, tuple[str, tuple[int, ...]]]
    """Each tensor's stored name and shape, by its name in transformers' model."""
    depth: int
    """The features per image token: its embedding, and one for each DeepStack layer."""
    mrope: bool
    whole_images: bool
    max_tokens: int
    """The most tokens that one crop can have."""
    values_per_token: int
    """An estimate of the encoder's activations, in values per image token."""
    attention_width: int
    """The hidden size, times the layers in which all of a crop's patches attend to each other."""

    def flops(self, patches: int) -> int:
        """A high estimate of one crop's FLOPs, as if every patch met every weight."""
        return patches * (2 * self._num_weights(self.modules) + 4 * patches * self.attention_width)

    def audio_flops(self, tokens: int) -> int:
        return 2 * tokens * self._num_weights(self.audio_modules)

    def without_audio(self) -> "VisionSpec":
        return replace(self, audio_modules=(), tensors=self._tensors_of(self.modules))

    def _tensors_of(self, modules: tuple[str, ...]) -> dict[str, tuple[str, tuple[int, ...]]]:
        return {key: x for key, x in self.tensors.items() if key.partition(".")[0] in modules}

    def _num_weights(self, modules: tuple[str, ...]) -> int:
        return sum(prod(shape) for _, shape in self._tensors_of(modules).values())


def config_of(settings: bytes) -> Any:
    from transformers import CONFIG_MAPPING

    silence("transformers")
    stated = msgspec.json.decode(settings)
    stated.pop("quantization_config", None)
    return CONFIG_MAPPING[stated["model_type"]].from_dict(stated)


def without_weights(config: Any, dtype: torch.dtype) -> Any:
    """transformers' whole model, on the `meta` device."""
    from transformers import AutoModel

    with torch.device("meta"):
        return AutoModel.from_config(config, dtype=dtype).eval()


class VisionEncoder:
    """Every rank of the first stage holds the whole encoder, and runs it outside any graph."""

    def __init__(self, b: Builder, spec: VisionSpec) -> None:
        weights = {key: b.param(name, *shape) for key, (name, shape) in spec.tensors.items()}
        self._dtype = b.dtype
        self._on_block: Callable[[], None] = lambda: None
        if b.weights is not None:
            self._model = self._load(b, spec, weights)

    def __call__(self, inputs: Mapping[str, Tensor], on_block: Callable[[], None]) -> Tensor:
        """Encode a `Crop`'s inputs, which are on the device, into [tokens, depth * hidden]."""
        self._on_block = on_block
        if "pixel_values" in inputs:
            return self._encode_pixels(dict(inputs))
        features = inputs["input_features"].to(self._dtype)
        output = self._model.get_audio_features(features, inputs["input_features_mask"])
        # Qwen3-ASR's encoder has no mask, since it leaves the padding out by itself.
        unpadded: Tensor = output.pooler_output[output.get("attention_mask", slice(None))]
        return unpadded

    def _encode_pixels(self, inputs: dict[str, Tensor]) -> Tensor:
        pixels = torch.addcmul(inputs.pop("shift"), inputs["pixel_values"], inputs.pop("scale"))
        output = self._model.get_image_features(**inputs | {"pixel_values": pixels.to(self._dtype)})
        depths = output.pooler_output, *(getattr(output, "deepstack_features", None) or ())
        joined = (each if isinstance(each, Tensor) else torch.cat([*each]) for each in depths)
        return torch.cat([each.flatten(0, -2) for each in joined], 1)

    def _load(self, b: Builder, spec: VisionSpec, weights: dict[str, Tensor]) -> Any:
        model = without_weights(config_of(spec.settings), self._dtype)
        names = *spec.modules, *spec.audio_modules
        for part in (each for name in names for each in getattr(model, name).modules()):
            for name, buffer in part.named_buffers(recurse=False):
                setattr(part, name, torch.empty_like(buffer, device=b.device))
            part._is_hf_initialized = False
            if isinstance(part, torch.nn.Conv3d):
                vars(part)["forward"] = partial(_embed_patches, part)
            if isinstance(part, torch.nn.ModuleList):  # Report progress: an image can be slow.
                for block in part:
                    block.register_forward_hook(lambda *_: self._on_block())
        model.initialize_weights()  # fills the buffers that are not stored
        model.load_state_dict(weights, strict=False, assign=True)
        for name, buffer in model.named_buffers():
            if not (buffer.is_meta or name in weights):
                b.adopt(name, buffer)
        return model


def _embed_patches(conv: torch.nn.Conv3d, patches: Tensor) -> Tensor:
    """Qwen's kernel is as large as a patch, so its convolution is a product.

    A CPU computes the product several times faster, and cuDNN would plan for each new image size.
    """
    return F.linear(patches.flatten(1), conv.weight.flatten(1), conv.bias)[..., None, None, None]
