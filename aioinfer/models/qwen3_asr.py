"""Qwen3-ASR: a Qwen3 whose prompt holds the output of an audio encoder, at 13 tokens a second."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import numpy as np
from msgspec import convert
from msgspec.structs import asdict
from numpy.typing import NDArray

from aioinfer.checkpoint.tensors import usual_name
from aioinfer.errors import UnsupportedError
from aioinfer.models.hearing import Hearing
from aioinfer.models.hf_config import parse, require, text_settings
from aioinfer.models.llama import Llama, LlamaSpec
from aioinfer.models.network import ModelSpec
from aioinfer.models.vision import Cut, Process, Vision
from aioinfer.specs.media import Marks

_MEL_BINS = 128
_CHUNK_FRAMES = 100  # the convolutions take a second of sound at a time
_FRAMES_PER_TOKEN = 8  # three convolutions of stride 2
_CHUNK_TOKENS = -(-_CHUNK_FRAMES // _FRAMES_PER_TOKEN)
_ORIGINAL_NAMES = {
    "audio_tower.proj1.": "multi_modal_projector.linear_1.",
    "audio_tower.proj2.": "multi_modal_projector.linear_2.",
}


class Qwen3AsrHearing(Hearing):
    MODULES: ClassVar[tuple[str, ...]] = ("audio_tower", "multi_modal_projector")
    EXTRACTOR = "Qwen3ASRFeatureExtractor"
    MAX_SECONDS = 120

    @property
    def marks(self) -> Marks:
        token = self.token(self.config.audio_token_id)
        mark = f"<|audio_start|>{token}<|audio_end|>"
        return Marks(self.config.audio_token_id, token, token, mark)

    def expand(self, extractor: Any, samples: NDArray[np.float32]) -> tuple[str, Cut]:
        output = extractor(
            samples,
            sampling_rate=extractor.sampling_rate,
            padding=True,
            return_attention_mask=True,
            return_tensors="np",
        )
        mask = output["attention_mask"]
        chunks, rest = divmod(int(mask.sum()), _CHUNK_FRAMES)
        tokens = chunks * _CHUNK_TOKENS - (-rest // _FRAMES_PER_TOKEN)
        inputs = {"input_features": output["input_features"], "input_features_mask": mask}
        return self.marks.token * tokens, Cut(inputs, 1, tokens)


class Qwen3AsrEncoders(Vision):
    """The family has an audio encoder, and no vision encoder."""

    MODULES: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: Any, token: Callable[[int], str] = str) -> None:
        super().__init__(config, token)
        self.hearing = Qwen3AsrHearing(config, token)

    @property
    def global_layers(self) -> int:
        return 0  # attention stays within windows of a few seconds

    @property
    def widths(self) -> tuple[int, int]:
        return self.config.audio_config.d_model, self.config.audio_config.encoder_ffn_dim

    @property
    def largest(self) -> tuple[int, int]:
        """The first convolution's output is as large as the layers' for a token in each frame."""
        return int(Qwen3AsrHearing.MAX_SECONDS) * _CHUNK_TOKENS, 2 * _FRAMES_PER_TOKEN

    def expand(self, process: Process) -> NoReturn:
        raise ValueError("the model takes no images")


class Qwen3AsrSpec(LlamaSpec, frozen=True, kw_only=True):
    @property
    def transcribes(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Qwen3Asr(Llama):
    multimodal: bool = True
    vision: type[Vision] | None = Qwen3AsrEncoders

    Spec: ClassVar[type[ModelSpec]] = Qwen3AsrSpec

    def in_transformers_layout(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Qwen's own checkpoints, whose names lack `-hf`, put everything under `thinker_config`."""
        if not isinstance(thinker := settings.get("thinker_config"), dict):
            return settings
        converted = thinker | settings
        del converted["thinker_config"]
        if isinstance(audio := thinker.get("audio_config"), dict):
            converted["audio_config"] = audio | {"model_type": "qwen3_asr_encoder"}
        if isinstance(text := thinker.get("text_config"), dict):
            converted["text_config"] = text = text | {"model_type": "qwen3"}
            # Without images, the three axes of M-RoPE always agree, which makes it plain RoPE.
            if isinstance(rope := text.get("rope_scaling"), dict):
                kept = (key for key in rope if "mrope" not in key and key != "interleaved")
                text["rope_scaling"] = {key: rope[key] for key in kept}
        return converted

    def parse(self, settings: dict[str, Any]) -> Any:
        if "classify_num" in settings:
            raise UnsupportedError("it is a forced aligner, which does not transcribe")
        audio = convert(settings.get("audio_config") or {}, dict[str, Any])
        require(audio, {"num_mel_bins": _MEL_BINS, "n_window": _CHUNK_FRAMES // 2})
        return parse(text_settings(settings), "qwen3")

    def describe(self, config: Any) -> Qwen3AsrSpec:
        return Qwen3AsrSpec(**asdict(super().describe(config)))

    def tensor_name(self, key: str) -> str:
        name = usual_name(key.removeprefix("thinker."))
        for original, new in _ORIGINAL_NAMES.items():
            name = name.replace(original, new)
        return name
