"""Tiny models that watch and hear, and what transformers makes of their video and audio.

transformers' video processors need torchvision, so each frame goes through its image processor.
`test_video_processors.py` compares ours with the real ones.
"""

import json
from dataclasses import dataclass, replace

import torch
import transformers
from PIL import Image

from tests.multimodal.files import all_frames, encoded
from tests.multimodal.making import IMAGE, SEEING, TEXT, SeeingModel, data_url, merged_patches

VIDEO, AUDIO, AUDIO_START, AUDIO_END = range(TEXT["vocab_size"], TEXT["vocab_size"] + 4)
TOKENS = "<video>", "<audio>", "<audio_start>", "<audio_end>"
CONFORMER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2} | {
    "subsampling_conv_channels": [128, 4],
    "output_proj_dims": 48,
}


def watching(name, **whole):
    how = SEEING[name]
    sizes = {"vocab_size": AUDIO_END + 1}
    if "vocab_size_per_layer_input" in how.text:
        sizes["vocab_size_per_layer_input"] = AUDIO_END + 1
    if name.startswith("gemma"):
        whole |= {"audio_token_id": AUDIO, "boa_token_id": AUDIO_START}
        whole |= {"eoa_token_index": AUDIO_END}
    return replace(
        how,
        text=how.text | sizes,
        whole=how.whole | {"video_token_id": VIDEO} | whole,
        more_tokens=TOKENS,
        other_marks={"video": how.mark.replace("<image>", "<video>"), "audio": "<audio>"},
    )


WATCHING = {
    name: watching(name, **whole)
    for name, whole in {
        "qwen2-vl": {},
        "qwen2.5-vl": {},
        "qwen3-vl": {},
        "qwen3.5": {},
        "gemma4": {},
        "gemma4-small": {"audio_config": CONFORMER},
        "gemma4-unified": {"audio_config": {"audio_embed_dim": 640}},
    }.items()
    if name in SEEING
}


@dataclass
class Clip:
    """A video file, and the frames that a model should take from it."""

    data: bytes
    indices: list
    seconds: float


@dataclass
class Sound:
    data: bytes
    samples: object


def part(item):
    if isinstance(item, str):
        return {"type": "text", "text": item}
    if isinstance(item, Image.Image):
        return {"type": "image_url", "image_url": {"url": data_url(item)}}
    if isinstance(item, Sound):
        return {"type": "input_audio", "input_audio": {"data": encoded(item.data), "format": "wav"}}
    data = item.data if isinstance(item, Clip) else item
    return {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{encoded(data)}"}}


def user(*items):
    return {"role": "user", "content": [*map(part, items)]}


class WatchingModel(SeeingModel):
    def __init__(self, folder, name):
        super().__init__(folder, WATCHING[name])
        self.name = name
        settings = self.processor.to_dict()
        if name.startswith(("qwen3", "qwen4")):  # its bounds are for all frames together
            settings["size"] = {"shortest_edge": 256, "longest_edge": 10**6}
        (folder / "video_preprocessor_config.json").write_text(json.dumps(settings, default=dict))

    def video_inputs(self, clips):
        frames = [[*map(Image.fromarray, all_frames(x.data)[x.indices])] for x in clips]
        each = [self.processor(images, return_tensors="pt") for images in frames]
        if self.name.startswith("gemma"):
            inputs = {
                key: torch.cat([x[key] for x in each])
                for key in ("pixel_values", "image_position_ids")
            }
            inputs = merged_patches(**inputs) if self.name == "gemma4-unified" else inputs
            return {
                "pixel_values_videos": inputs["pixel_values"],
                "video_position_ids": inputs["image_position_ids"],
                "num_frames_per_video": torch.tensor([*map(len, frames)]),
            }
        pixels, grids = [], []
        for made in each:
            # The image processor fills both of a patch's frames with the same image.
            count = len(made.image_grid_thw)
            patches = made.pixel_values.view(count // 2, 2, -1, 3, 2, 16)[:, :, :, :, 0]
            pixels.append(patches.permute(0, 2, 3, 1, 4).reshape(-1, 3 * 2 * 16))
            grids.append([count // 2, *made.image_grid_thw[0, 1:]])
        inputs = {"pixel_values_videos": torch.cat(pixels), "video_grid_thw": torch.tensor(grids)}
        if self.name == "qwen2.5-vl":
            seconds = [2 / (len(clip.indices) / clip.seconds) for clip in clips]
            inputs["second_per_grid_ts"] = torch.tensor(seconds)
        return inputs

    def audio_inputs(self, sounds):
        extractor = getattr(transformers, f"{self._how.kind}AudioFeatureExtractor")()
        return dict(extractor([x.samples for x in sounds], return_tensors="pt"))

    def inputs(self, items):
        kinds = (Image.Image, super().inputs), (Clip, self.video_inputs), (Sound, self.audio_inputs)
        inputs = {}
        for kind, make in kinds:
            if own := [item for item in items if isinstance(item, kind)]:
                inputs |= make(own)
        return inputs

    def token_types(self, ids):
        return (ids == IMAGE) + 2 * (ids == VIDEO).int() + 3 * (ids == AUDIO).int()
