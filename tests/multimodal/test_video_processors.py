"""Frames are sampled, sized and timed as each of transformers' video processors does it."""

from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from safetensors.numpy import load

from aioinfer.loader.media_settings import (
    MediaSettings,
    Processors,
    SettingsError,
    video_settings,
    with_settings,
)
from aioinfer.models.gemma4_media import Gemma4Vision
from aioinfer.models.gemma4_unified import Gemma4UnifiedVision
from aioinfer.models.qwen_vl import QwenVision
from aioinfer.multimodal.budget import MediaBudget
from aioinfer.multimodal.recipes import Job, VideoRecipe
from aioinfer.multimodal.threads import MediaThreads
from aioinfer.specs.media import Timeline
from tests.multimodal.files import all_frames, footage, video_file

FAMILIES = {
    "Qwen2_5_VL": (QwenVision, "Qwen2VL"),
    "Qwen3VL": (QwenVision, "Qwen3VL"),
    "Gemma4": (Gemma4Vision, "Gemma4"),
    "Gemma4Unified": (Gemma4UnifiedVision, "Gemma4Unified"),
}
FAMILIES = {name: x for name, x in FAMILIES.items() if hasattr(transformers, f"{name}Config")}
CAPPED = {"cap_pixels_per_frame": True}
QWEN3_SIZE = {"size": {"shortest_edge": 4096, "longest_edge": 25165824}}  # as published


def vision_of(name):
    config = getattr(transformers, f"{name}Config")(vision_config={})
    return FAMILIES[name][0](config, "<{}>".format)


def settings_of(vision, stated=None, **fields):
    processors = Processors(video=video_settings(vision.video.Settings, stated or {}))
    return with_settings(vision, processors, MediaSettings(**fields)).video


def plan(name, num_frames, fps, width, height, stated=None, **fields):
    """The number of frames, the second and the last of them, and their width and height."""
    vision = vision_of(name)
    settings = settings_of(vision, stated, **fields)
    indices = vision.video.sample(settings, Timeline(num_frames, fps))
    size = vision.video.size(settings, len(indices), width, height)
    return len(indices), indices[1], indices[-1], *size


# What transformers 5.27's processors give, with `do_sample_frames` and 2 fps for Qwen2.5-VL.
RECORDED = [
    ("Qwen2_5_VL", (301, 30, 1920, 1080), {}, (20, 15, 285, 1008, 560)),
    ("Qwen2_5_VL", (25, 25, 100, 180), {}, (4, 6, 18, 252, 448)),
    ("Qwen2_5_VL", (90000, 30, 640, 480), CAPPED, (768, 117, 89882, 560, 420)),
    ("Qwen3VL", (301, 30, 1920, 1080), QWEN3_SIZE, (20, 16, 300, 1472, 832)),
    ("Qwen3VL", (76, 30, 20, 50), QWEN3_SIZE, (5, 19, 75, 32, 64)),
    ("Qwen3VL", (90000, 30, 1080, 1920), QWEN3_SIZE, (768, 117, 89999, 128, 224)),
    ("Gemma4", (301, 30, 1920, 1080), {}, (32, 9, 291, 528, 288)),
    ("Gemma4", (50, 25, 100, 180), {"max_soft_tokens": 140}, (32, 1, 48, 384, 720)),
]  # fmt: skip


@pytest.mark.parametrize(("name", "video", "stated", "expected"), RECORDED)
def test_frames_and_sizes_are_those_of_transformers(name, video, stated, expected):
    assert plan(name, *video, stated) == expected


@pytest.mark.parametrize(
    ("name", "io", "processor", "count"),
    [
        ("Qwen3VL", {"num_frames": 7.0}, None, 7),
        ("Qwen3VL", {"num_frames": -1, "video_backend": "opencv"}, None, 20),
        ("Qwen3VL", {"num_frames": -1}, {"fps": 4, "do_sample_frames": True}, 40),
        ("Qwen3VL", {"fps": 1}, {"videos_kwargs": {"num_frames": 50}}, 10),
        ("Qwen3VL", {"fps": 4, "num_frames": 32}, None, 32),
        ("Qwen3VL", {"max_frames": 6}, None, 6),
        ("Qwen3VL", {"num_frames": 1000}, None, 300),
        ("Qwen2_5_VL", {"num_frames": 7}, None, 8),
        ("Gemma4", {"fps": 0.5}, None, 5),
        ("Gemma4", None, {"num_frames": 40}, 40),
    ],
)
def test_settings_choose_the_frames(name, io, processor, count):
    fields = {"media_io_kwargs": {"video": io}, "mm_processor_kwargs": processor}
    assert plan(name, 300, 30, 64, 64, **fields)[0] == count


def test_a_key_is_for_video_unless_it_is_scoped_to_images():
    def size(**settings):
        return plan("Qwen2_5_VL", 300, 30, 1120, 1120, mm_processor_kwargs=settings)[3:]

    assert size(max_pixels=448**2) == size(videos_kwargs={"size": {"longest_edge": 448**2}})
    assert size(max_pixels=448**2) == (448, 448) != size(images_kwargs={"max_pixels": 448**2})


@pytest.mark.parametrize(
    ("field", "settings", "words"),
    [
        ("media_io_kwargs", {"videos": {}}, "has no key 'videos'"),
        ("media_io_kwargs", {"video": 8}, "wrong 'video'"),
        ("media_io_kwargs", {"video": {"frames": 8}}, "no key 'frames' in `video`.*num_frames"),
        ("media_io_kwargs", {"video": {"num_frames": 0}}, ">= 1.*num_frames"),
        ("media_io_kwargs", {"video": {"num_frames": 10**6}}, "<= 4096"),
        ("media_io_kwargs", {"video": {"fps": "two"}}, "fps"),
        ("media_io_kwargs", {"image": {"rgba_background_color": [0, 0]}}, "rgba_background"),
        ("mm_processor_kwargs", {"videos_kwargs": {"patch_size": 8}}, "no key 'patch_size'"),
        ("mm_processor_kwargs", {"videos_kwargs": {"size": {"height": 8}}}, "no key 'height'"),
        ("mm_processor_kwargs", {"fsp": 2}, "no key 'fsp'"),
        ("mm_processor_kwargs", {"fps": 0}, "fps"),
    ],
)
def test_bad_settings_are_named(field, settings, words):
    with pytest.raises(SettingsError, match=words) as caught:
        settings_of(vision_of("Qwen3VL"), **{field: settings})
    assert caught.value.field == field


async def processed(vision, settings, data):
    recipe = VideoRecipe(vision, SimpleNamespace(flops=int), Processors(video=settings))
    threads = MediaThreads()
    with MediaBudget(SimpleNamespace(max_queued_image_bytes=1)).reserve() as reservation:
        made = await recipe.process(data, Job(threads, reservation, "", 10**6, 0))
    threads.close()
    return made


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_video_of_one_frame_is_served(name):
    vision = vision_of(name)
    made = await processed(vision, settings_of(vision), video_file(footage(1)))
    assert made.text.count(vision.video.marks.token) == sum(x.tokens for x in made.crops) > 0


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("count", "fps", "width", "height"), [(76, 30, 200, 120), (45, Fraction(2, 3), 90, 700)]
)
async def test_text_and_pixels_are_those_of_transformers(name, count, fps, width, height):
    """torchvision's resampling rounds otherwise than Pillow's."""
    pytest.importorskip("torchvision")
    vision, data = vision_of(name), video_file(footage(count, width, height), fps)
    made = await processed(vision, settings_of(vision), data)

    processor = getattr(transformers, f"{FAMILIES[name][1]}VideoProcessor")()
    sampling = {"do_sample_frames": True, "fps": 2} if name == "Qwen2_5_VL" else {}
    metadata = {"total_num_frames": count, "fps": float(fps)}
    theirs = processor(
        [all_frames(data)],
        video_metadata=[metadata],
        return_metadata=True,
        return_tensors="pt",
        **sampling,
    )
    whole = object.__new__(getattr(transformers, f"{name}Processor"))
    whole.video_processor, whole.video_token = processor, vision.video.marks.token
    for key in "vision_start_token", "vision_end_token", "boi_token", "eoi_token":
        setattr(whole, key, f"<{getattr(vision.config, f'{key}_id', '')}>")
    assert made.text == whole.replace_video_token(theirs, 0)

    right = theirs.pixel_values_videos
    inputs = [load(crop.inputs) for crop in made.crops]
    if name.startswith("Gemma"):
        is_real = theirs.video_position_ids[..., 0] >= 0
        positions = np.concatenate([x["image_position_ids"][0] for x in inputs])
        assert positions.tolist() == theirs.video_position_ids[is_real].tolist()
        right = right[is_real]
    ours = np.concatenate([x["pixel_values"] * x["scale"] + x["shift"] for x in inputs], -2)
    np.testing.assert_allclose(
        ours.reshape(right.shape), right, atol=2.1 * inputs[0]["scale"].max()
    )
