"""Limits, sources, settings and fallbacks for video and audio, and the encoders on one rank."""

import logging
from unittest.mock import Mock

import pytest
import torch
from PIL import Image
from safetensors.numpy import load
from safetensors.torch import load_file, save_file

from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError, OverloadedError, RequestError
from aioinfer.loader import media_settings, vision
from aioinfer.loader.find import find_checkpoint, find_weights
from aioinfer.multimodal import prompts
from aioinfer.multimodal.budget import MediaBudget
from aioinfer.multimodal.prompts import ChatPrompter
from aioinfer.runner.sliced_call import SlicedCall
from aioinfer.text import chat
from tests.multimodal.files import audio_file, encoded, footage, tone, video_file
from tests.multimodal.making import saved
from tests.multimodal.test_settings import recipes_of
from tests.multimodal.test_video_and_audio import CHAT, PHOTO, clip, sound
from tests.multimodal.watching import AUDIO, VIDEO, Sound, WatchingModel, user
from tests.servers import Server
from tests.weights.checkpoints import assert_reloads

CLIP, SOUND = clip("gemma"), sound(1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return WatchingModel(tmp_path_factory.mktemp("watching"), "gemma4-small")


@pytest.fixture(scope="module")
def server(model):
    flags = (
        *("--limit-mm-per-prompt", '{"video": 2, "audio": 2}', "--trust-request-mm-kwargs"),
        *("--media-io-kwargs", '{"video": {"num_frames": 2}}'),
        *("--allowed-local-media-path", model.folder),
    )
    with Server(model.folder, *flags) as server:
        yield server.ready()


def tokens_of(server, *messages, **fields):
    status, reply = server.call("/tokenize", {"messages": messages} | fields)
    assert status == 200, reply
    return reply["tokens"]


def linked(kind, url):
    return {"role": "user", "content": [{"type": f"{kind}_url", f"{kind}_url": {"url": url}}]}


def test_each_way_to_send_a_file_gives_one_prompt(server, model):
    (path := model.folder / "named wrongly.txt").write_bytes(SOUND.data)
    right = tokens_of(server, user(SOUND))
    assert right.count(AUDIO) == 25
    assert tokens_of(server, linked("audio", path.as_uri())) == right
    url = f"data:audio/ogg;base64,{encoded(SOUND.data)}"
    assert tokens_of(server, linked("audio", url)) == right
    assert tokens_of(server, {"role": "user", "content": [{"audio_url": url}]}) == right
    path.write_bytes(CLIP.data)
    assert tokens_of(server, linked("video", path.as_uri())) == tokens_of(server, user(CLIP))


def test_a_request_chooses_its_frames(server):
    assert tokens_of(server, user(CLIP)).count(VIDEO) == 2 * 66
    settings = {"media_io_kwargs": {"video": {"fps": 1}}}
    tokens = tokens_of(server, user(CLIP), **settings)
    assert tokens.count(VIDEO) == 5 * 66
    reply = server.call(CHAT, {"messages": [user(CLIP)], "max_tokens": 1} | settings)[1]
    assert reply["usage"]["prompt_tokens"] == len(tokens)


def test_typed_placeholders_stand_for_no_media(server):
    def counts(*texts):
        messages = [
            user(texts[0]),
            {"role": "assistant", "content": texts[1]},
            user(SOUND, CLIP),
        ]
        body = {"messages": messages, "max_tokens": 1, "return_token_ids": True}
        status, reply = server.call(CHAT, body)
        assert status == 200, reply
        return [reply["prompt_token_ids"].count(token) for token in (VIDEO, AUDIO)]

    assert counts("<video><audio>", "a") == [132, 25]
    assert counts("a", "<video><audio><audio>") == [133, 27]


@pytest.mark.parametrize(
    ("message", "fields", "words"),
    [
        (user(CLIP, CLIP, CLIP), {}, "has 3 videos, and --limit-mm-per-prompt allows 2"),
        (user(SOUND, SOUND, SOUND), {}, "has 3 audio clips, and --limit-mm-per-prompt allows 2"),
        (user(PHOTO, CLIP, CLIP.data[:900]), {}, "Video 2 is not an MP4"),
        (user(CLIP, Sound(CLIP.data, None)), {}, "Audio 1 has no audio track"),
        (user(Sound(audio_file(tone(31, 1000), rate=1000), None)), {}, "longer than 30 seconds"),
        (user(sound(0.01)), {}, "Audio 1 is shorter than 0.04 seconds"),
        (linked("video", "http://127.0.0.1/a.mp4"), {}, "not in --allowed-media-domains"),
        (linked("audio", "file:///a.wav"), {}, "not under --allowed-local-media-path"),
        (linked("video", "data:video/jpeg;base64,AA,AA"), {}, "Video 1 is a list of JPEG frames"),
        (
            user(CLIP),
            {"media_io_kwargs": {"video": {"num_frames": 20}}},
            "video 1 alone takes 1320",
        ),
        (user(CLIP), {"media_io_kwargs": {"video": {"frames": 2}}}, "has no key 'frames'"),
    ],
)
def test_refusals(server, message, fields, words):
    status, reply = server.call(CHAT, {"messages": [message]} | fields)
    assert status == 400 and words in reply["error"]["message"]


def prompter_of(model, **flags):
    config = Config(model=str(model.folder), **flags)
    recipes, limits = recipes_of(model.folder, **flags), Mock(max_length=10**5)
    return ChatPrompter(config, recipes, Mock(), Mock(), limits, MediaBudget(config))


def conversation_of(*parts):
    return chat.Conversation(messages=[chat.Message.of("user", parts)])


@pytest.mark.parametrize(
    ("limits", "served"),
    [
        ({"audio": 0}, {"image", "video"}),
        ({"video": 0, "image": 1}, {"image", "audio"}),
        ({"image": 0}, set()),
        ({"image": 0, "audio": 1}, {"audio"}),
    ],
)
def test_a_limit_of_zero_leaves_an_encoder_out(model, limits, served):
    config = Config(model=str(model.folder), limit_mm_per_prompt=limits)
    spec = find_checkpoint(config, Progress()).spec.vision
    loaded = {key.partition("_tower")[0] for key in spec.tensors} if spec else set()
    assert ("audio" in loaded, "vision" in loaded) == ("audio" in served, "image" in served)
    assert prompter_of(model, limit_mm_per_prompt=limits).modalities == served


def test_only_what_the_model_cannot_take_becomes_a_note(model):
    chats = prompter_of(model, limit_mm_per_prompt={"video": 0}, omit_images=True)
    video, audio = chat.MediaItem("v", modality="video"), chat.MediaItem("a", modality="audio")
    usable = chats._with_usable_media(
        conversation_of("a", video, "b", audio, "c"), prompts.NO_SETTINGS
    )
    text = usable.messages[0].with_media_as(lambda item: f"<{item.modality}>").content
    assert text == "a[A file is left out here, since this model cannot read it.]b<audio>c"


async def test_without_pyav_images_are_served_and_the_extra_is_named(model, monkeypatch):
    monkeypatch.setattr(media_settings, "find_spec", lambda _: None)
    chats = prompter_of(model)
    assert chats.modalities == {"image"}
    with pytest.raises(RequestError, match=r"has a video.*aioinfer\[media\].*--omit-images"):
        await chats.prompt(conversation_of(chat.MediaItem("v", modality="video")), False, None)


async def test_a_decoders_memory_counts_against_the_budget(model):
    chats = prompter_of(model, max_queued_image_bytes=1 << 20)
    data = video_file(footage(1, 320, 240))
    conversation = conversation_of(
        chat.MediaItem(f"data:;base64,{encoded(data)}", modality="video")
    )
    with chats.pixels.reserve(1), pytest.raises(OverloadedError):
        await chats.prompt(conversation, False, None)
    assert chats.pixels.total == 0
    chats.close()


def test_a_bad_flag_ends_the_start(model):
    with pytest.raises(ConfigError, match=r"^--media-io-kwargs has no key 'frames'"):
        recipes_of(model.folder, media_io_kwargs={"video": {"frames": 2}})


def test_the_color_behind_a_transparent_image(model):
    settings = {"image": {"rgba_background_color": [10, 20, 30]}}
    recipe = recipes_of(model.folder, media_io_kwargs=settings)["image"]
    [crop] = recipe.apply(saved(Image.new("RGBA", (8, 8))), "").crops
    assert load(crop.inputs)["pixel_values"][0, 0, :3].tolist() == [10, 20, 30]


def test_a_checkpoint_without_its_audio_weights_keeps_its_images(tmp_path, caplog):
    WatchingModel(tmp_path, "gemma4-small")
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file({key: x for key, x in weights.items() if "audio" not in key}, path)
    config = Config(model=str(tmp_path))
    with caplog.at_level(logging.WARNING):
        served, _ = vision.with_vision_fallback(
            find_checkpoint(config, Progress()), lambda x: find_weights(config, x, Progress())
        )
    assert (served.spec.vision.audio_modules, served.processors.audio) == ((), None)
    assert served.spec.vision.modules and "Serving no audio" in caplog.text


def test_the_audio_encoder_reloads_and_is_the_same_in_slices(model):
    inputs = model.audio_inputs([SOUND])

    @torch.inference_mode()
    def features(rig):
        whole = rig.runner.model.vision_encoder(inputs, lambda: None)
        call = SlicedCall(lambda: rig.runner.model.vision_encoder(inputs, lambda: None), Mock())
        call.advance(10_000)
        torch.testing.assert_close(call.finish(), whole, atol=1e-3, rtol=1e-3, equal_nan=True)
        return whole

    assert_reloads(model.folder, features, kv_cache_memory_bytes=1 << 22, max_model_len=512)
