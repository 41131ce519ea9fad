"""Tiny models that see, with their published switches, and what transformers makes of images."""

import ast
import base64
import io
import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from aioinfer.models.lfm_vl import Lfm2Processor
from aioinfer.models.muse_glimmer import MuseProcessor
from tests.families import GEMMA3, GEMMA4, GEMMA4_UNIFIED, SPARSE, rope
from tests.models.hybrid.making import LFM2, LFM3, QWEN3_5
from tests.tiny import BOS, EOS, byte_tokenizer

IMAGE, START, END = 259, 260, 261
TOKENS = ["<image>", "<start>", "<end>", "[IMG_BREAK]", "[IMG_END]", "<fake_token_around_image>"]
TEXT = {
    "vocab_size": 259 + len(TOKENS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": 258,
}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}
QWEN_TOWER = TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 64}
QWEN_IDS = {"image_token_id": IMAGE, "vision_start_token_id": START, "vision_end_token_id": END}
QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}}


@dataclass
class Seeing:
    kind: str
    text: dict
    vision_encoder: dict
    processor: str | type
    pixels: dict
    mark: str = "<image>"
    whole: dict = field(default_factory=dict)
    call: dict = field(default_factory=dict)
    more_tokens: tuple = ()
    other_marks: dict = field(default_factory=dict)


def qwen(kind, text, vision_encoder):
    vision_encoder = QWEN_TOWER | vision_encoder
    return Seeing(
        kind, text, vision_encoder, "Qwen2VL", QWEN_PIXELS, "<start><image><end>", QWEN_IDS
    )


def gemma4(text):
    return Seeing(
        "Gemma4",
        GEMMA4 | {"vocab_size_per_layer_input": TEXT["vocab_size"]} | text,
        TOWER | LAYERS | {"num_key_value_heads": 2, "head_dim": 16, "standardize": True},
        "Gemma4",
        {"patch_size": 4, "max_soft_tokens": 70},
        whole={"image_token_id": IMAGE, "boi_token_id": START, "eoi_token_id": END},
    )


SEEING = {
    "smolvlm": Seeing(
        "Idefics3",
        {"model_type": "llama"},
        TOWER | LAYERS | {"image_size": 16},
        "Idefics3",
        {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        whole={"image_token_id": IMAGE, "scale_factor": 2, "pad_token_id": 258},
    ),
    "qwen2-vl": qwen(
        "Qwen2VL",
        rope("default", mrope_section=[2, 3, 3]),
        {"embed_dim": 32, "mlp_ratio": 2, "hidden_size": 64},
    ),
    "qwen2.5-vl": qwen(
        "Qwen2_5_VL",
        rope("default", mrope_section=[2, 3, 3]),
        {"window_size": 16, "fullatt_block_indexes": [1]},
    ),
    "qwen3-vl": qwen(
        "Qwen3VL",
        rope("default", mrope_section=[4, 2, 2], mrope_interleaved=True),
        {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
    ),
    "qwen3-vl-moe": qwen(
        "Qwen3VLMoe",
        # Every expert is chosen, so that no near tie between two can decide a test.
        SPARSE
        | {"num_experts_per_tok": SPARSE["num_experts"]}
        | rope("default", mrope_section=[4, 2, 2], mrope_interleaved=True),
        {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
    ),
    "qwen3.5": qwen("Qwen3_5", QWEN3_5, {"num_position_embeddings": 16}),
    "gemma3": Seeing(
        "Gemma3",
        GEMMA3,
        TOWER | LAYERS | {"image_size": 32, "vision_use_head": False},
        "Gemma3",
        {"size": {"height": 32, "width": 32}},
        "<start>",
        {"mm_tokens_per_image": 16, "image_token_index": IMAGE}
        | {"boi_token_index": START, "eoi_token_index": END},
    ),
    "gemma4": gemma4({"use_bidirectional_attention": "vision"}),
    "gemma4-small": gemma4({"hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2}),
    "gemma4-unified": Seeing(
        "Gemma4Unified",
        GEMMA4_UNIFIED,
        {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32},
        "Gemma4",
        {"patch_size": 4, "max_soft_tokens": 70},
        whole={"image_token_id": IMAGE, "boi_token_id": START, "eoi_token_id": END},
    ),
    "mistral3": Seeing(
        "Mistral3",
        {"model_type": "mistral", "sliding_window": None},
        TOWER | LAYERS | {"model_type": "pixtral", "image_size": 48, "head_dim": 16},
        "Pixtral",
        {"size": {"longest_edge": 48}, "patch_size": {"height": 4, "width": 4}},
        whole={"image_token_index": IMAGE},
        call={"patch_size": 8},
    ),
    "lfm2-vl": Seeing(
        "Lfm2Vl",
        LFM2 | {"model_type": "lfm2", "block_auto_adjust_ff_dim": False},
        TOWER | LAYERS | {"num_patches": 16, "vision_use_head": False},
        Lfm2Processor,
        {"encoder_patch_size": 4, "tile_size": 16, "max_tiles": 4}
        | {"min_image_tokens": 2, "max_image_tokens": 8, "image_mean": [0.2, 0.5, 0.7]},
        whole={"image_token_id": IMAGE, "projector_hidden_size": 48},
    ),
    "lfm3-vl": Seeing(
        "Lfm3Vl",
        LFM3 | {"model_type": "lfm3"},
        TOWER | LAYERS | {"num_key_value_heads": 1, "layer_types": ["conv", "full_attention"]},
        "Qwen2VL",
        QWEN_PIXELS,
        "<start><image><end>",
        QWEN_IDS | {"projector_hidden_size": 48},
    ),
    "muse-glimmer": Seeing(
        "MuseGlimmer",
        {"sliding_window": 8},
        TOWER | LAYERS | {"pos_emb_height": 4, "pos_emb_width": 4},
        MuseProcessor,
        {"patch_size": 4, "max_image_tokens": 20, "image_mean": [0.2, 0.5, 0.7]},
        whole={"image_token_id": IMAGE, "out_hidden_size": 128, "projector_hidden_size": 48},
    ),
}
SEEING = {name: how for name, how in SEEING.items() if hasattr(transformers, f"{how.kind}Config")}


def template(mark, **others):
    marks = {"image": mark} | others
    return (
        "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
        f"{{% for p in m.content %}}{{{{ p.text if p.type == 'text' else {marks}[p.type] }}}}"
        "{% endfor %}{% endif %}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    )


class SeeingModel:
    def __init__(self, folder, name, **text):
        self.folder, self._how = folder, (how := SEEING[name] if isinstance(name, str) else name)
        config = getattr(transformers, f"{how.kind}Config")(
            text_config=TEXT | how.text | text, vision_config=dict(how.vision_encoder), **how.whole
        )
        model = self.model = getattr(transformers, f"{how.kind}ForConditionalGeneration")(config)
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for key, weight in model.eval().state_dict().items():
                is_scale = "norm" in key or key.endswith(("scalar", "std_scale"))
                noise = torch.randn(weight.shape, generator=generator)
                weight.copy_(1 + 0.3 * noise if is_scale else 0.2 * noise)
                if key.endswith(("put_min", "put_max")):  # the bounds of Gemma's clipped layers
                    weight.add_(2 if key.endswith("max") else -2)
        model.save_pretrained(folder)
        if isinstance(how.processor, str):
            self.processor = getattr(transformers, f"{how.processor}ImageProcessorPil")(
                **how.pixels
            )
            self.processor.save_pretrained(folder)
        else:
            self.processor = how.processor(**how.pixels)
            (folder / "preprocessor_config.json").write_text(json.dumps(how.pixels))
        self.tokenizer = byte_tokenizer()
        self.tokenizer.add_tokens([*TOKENS, *how.more_tokens], special_tokens=True)
        self.tokenizer.chat_template = template(how.mark, **how.other_marks)
        self.tokenizer.save_pretrained(folder)

    def inputs(self, images):
        if self._how.kind == "Lfm2Vl":
            return lfm2_inputs(self.processor, images)
        if self._how.kind == "MuseGlimmer":
            return muse_inputs(self.processor, images)
        inputs = dict(self.processor(images, return_tensors="pt", **self._how.call))
        for unused in "num_crops", "num_soft_tokens_per_image":
            inputs.pop(unused, None)
        if self._how.kind == "Gemma4Unified":
            return merged_patches(**inputs)
        return inputs

    def token_types(self, ids):
        return (ids == IMAGE).int()

    @torch.inference_mode()
    def logprobs(self, tokens, images):
        """[tokens, vocabulary]. transformers checks that the images fill their tokens."""
        inputs = self.inputs(images)
        ids = torch.tensor([tokens])
        if self._how.kind not in ("Idefics3", "Mistral3", "Lfm2Vl", "Lfm3Vl", "MuseGlimmer"):
            types = "token_type_ids" if self._how.kind == "Gemma3" else "mm_token_type_ids"
            inputs[types] = self.token_types(ids)
        if self._how.kind == "Gemma4Unified":
            # Its `forward` alone would let global layers look ahead too, which `generate` does not.
            inputs["attention_mask"] = self.model.create_masks_for_generate(
                self.model.config,
                torch.zeros(*ids.shape, 1),
                None,
                None,
                torch.arange(len(tokens))[None],
                mm_token_type_ids=inputs[types],
            )
        return self.model(ids, **inputs).logits[0].log_softmax(-1)


def normalized(processor, pixels):
    """For pixels whose last axis is the channel."""
    return (torch.tensor(pixels) / 255 - torch.tensor(processor.image_mean)) / processor.image_std


def lfm2_inputs(processor, images):
    """Our processor's crops, padded as transformers pads. test_pillow_processors.py checks them."""
    crops = []
    for tiles, whole in map(processor.cut, images):
        crops += *(tile for row in tiles for tile in row), whole
    pixels = [normalized(processor, crop).flatten(2).flatten(0, 1) for crop in crops]
    return {
        "pixel_values": pad_sequence(pixels, batch_first=True),
        "pixel_attention_mask": pad_sequence([torch.ones(len(x)) for x in pixels], True).int(),
        "spatial_shapes": torch.tensor([crop.shape[:2] for crop in crops]),
    }


def muse_inputs(processor, images):
    cuts = [processor.cut(image).inputs for image in images]
    pixels = np.concatenate([cut["pixel_values"] for cut in cuts])
    channels_last = pixels.reshape(len(pixels), 2, 3, -1).swapaxes(2, 3)
    return {
        "pixel_values": normalized(processor, channels_last).mT.flatten(1),
        "image_grid_thw": torch.tensor(np.concatenate([cut["image_grid_thw"] for cut in cuts])),
    }


def merged_patches(pixel_values, image_position_ids):
    """Gemma 4's small patches, merged by the unified models' own function.

    The module of that function imports torchvision, which only its other parts use.
    """
    folder = Path(transformers.models.gemma4_unified.__file__).parent
    module = ast.parse((folder / "image_processing_gemma4_unified.py").read_text())
    module.body = [x for x in module.body if getattr(x, "name", None) == "patches_merge"]
    exec(compile(module, "patches_merge", "exec"), scope := {"math": math, "torch": torch})
    pixels = torch.zeros(len(pixel_values), 70, 9 * pixel_values.shape[-1])
    positions = torch.full((len(pixel_values), 70, 2), -1)
    for index, count in enumerate((image_position_ids[..., 0] >= 0).sum(1).tolist()):
        small = (x[None, index, :count] for x in (pixel_values, image_position_ids))
        merged = scope["patches_merge"](*small, count // 9)
        pixels[index, : count // 9], positions[index, : count // 9] = (x[0] for x in merged)
    return {"pixel_values": pixels, "image_position_ids": positions}


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else saved(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def user(*parts):
    """Of texts and pictures."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": "user", "content": content}
