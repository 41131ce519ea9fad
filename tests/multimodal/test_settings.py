"""`mm_processor_kwargs`, as the flag and in a request: each key is honoured, or refused by name."""

from unittest.mock import Mock

import pytest

from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError
from aioinfer.loader.find import find_checkpoint
from aioinfer.loader.media_settings import MediaSettings
from aioinfer.multimodal.errors import MediaError
from aioinfer.multimodal.loading import recipe_for_checkpoint
from tests.checkpoint.folders import edit_json
from tests.multimodal.making import IMAGE, SEEING, SeeingModel, picture, saved

PHOTO = picture(120, 80)


def recipes_of(folder, **flags):
    checkpoint = find_checkpoint(Config(model=str(folder), **flags), Progress())
    return recipe_for_checkpoint(checkpoint, Mock(**{"backend.id_to_token": "<{}>".format}))


def recipe_of(folder, **flags):
    return recipes_of(folder, **flags)["image"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: SeeingModel(tmp_path_factory.mktemp(name), name) for name in SEEING}


def tokens(recipe):
    return recipe.apply(saved(PHOTO), "").text.count(f"<{IMAGE}>")


@pytest.mark.parametrize(
    ("name", "settings", "count"),
    [
        # A token is 8 pixels wide, and Qwen's edges are areas.
        ("qwen3.5", {}, 6 * 9),
        ("qwen3.5", {"size": {"longest_edge": 1536}}, 4 * 6),
        ("qwen3.5", {"max_pixels": 1536, "min_pixels": None, "fps": 2, "use_fast": True}, 4 * 6),
        ("qwen3.5", {"images_kwargs": {"max_pixels": 1536}, "patch_size": 4}, 4 * 6),
        ("qwen3.5", {"min_pixels": 38400, "max_pixels": 10**9}, 20 * 30),
        ("qwen3.5", {"do_resize": False}, 10 * 15),
        ("smolvlm", {"size": {"longest_edge": 48}}, (2 * 3 + 1) * 4),
        ("smolvlm", {"do_image_splitting": False}, 4),
        ("mistral3", {"size": {"longest_edge": 24}}, 2 * 3),
        ("gemma3", {"do_pan_and_scan": False, "image_mean": [0, 0.5, 1]}, 16),
        ("gemma4", {"max_soft_tokens": 140}, 9 * 14),
    ],
)
def test_what_is_honoured(models, name, settings, count):
    folder = models[name].folder
    assert tokens(recipe_of(folder, mm_processor_kwargs=settings)) == count
    assert tokens(recipes_of(folder).with_settings(MediaSettings(settings))["image"]) == count


def test_a_size_overrules_the_checkpoints_max_pixels(tmp_path):
    SeeingModel(tmp_path, "qwen2.5-vl")
    edit_json(tmp_path / "preprocessor_config.json", min_pixels=256, max_pixels=4096)
    assert tokens(recipe_of(tmp_path, mm_processor_kwargs={"size": {"longest_edge": 1536}})) == 24


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("qwen3.5", {"max_pixel": 1536}, "has no key 'max_pixel'.*max_pixels"),
        ("qwen3.5", {"do_reisze": False}, "has no key 'do_reisze'"),
        ("qwen3.5", {"size": {"height": 8}}, r"'size\.height'"),
        ("qwen3.5", {"size": 8}, "'size'"),
        ("qwen3.5", {"max_pixels": "many"}, "wrong 'max_pixels'"),
        ("qwen3.5", {"min_pixels": 10**10}, "wrong 'min_pixels'"),
        ("qwen3.5", {"patch_size": 8}, "cannot change 'patch_size'"),
        ("qwen3.5", {"image_std": 0}, "wrong 'image_std'"),
        ("smolvlm", {"max_pixels": 1536}, "has no key 'max_pixels'"),
        ("smolvlm", {"max_image_size": {"longest_edge": 64}}, "cannot change 'max_image_size"),
        ("mistral3", {"size": {"longest_edge": 49}}, "<= 48"),
        ("gemma3", {"do_pan_and_scan": True}, "cannot change 'do_pan_and_scan'"),
        ("gemma3", {"size": {"longest_edge": 64}}, r"'size\.longest_edge'"),
        ("gemma4", {"max_soft_tokens": 100}, "wrong 'max_soft_tokens'"),
    ],
)
def test_what_is_refused_ends_the_start(models, name, settings, words):
    with pytest.raises(ConfigError, match=f"^--mm-processor-kwargs .*{words}"):
        recipe_of(models[name].folder, mm_processor_kwargs=settings)


@pytest.mark.parametrize("name", SEEING)
@pytest.mark.parametrize("size", [(1, 1), (1, 65535), (65535, 1)])
def test_the_thinnest_images_are_refused_or_fit_the_tower(models, name, size):
    recipe = recipe_of(models[name].folder)
    try:
        crops = recipe.apply(saved(picture(*size)), "").crops
    except MediaError as error:
        assert size != (1, 1) and "does not suit this model" in str(error)
    else:
        assert all(0 < crop.tokens <= recipe.vision.largest[0] for crop in crops)
