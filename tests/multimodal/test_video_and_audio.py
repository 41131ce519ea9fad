"""Video and audio in chat, as real servers run them, against transformers."""

import re
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
import torch

from tests.multimodal.files import audio_file, footage, video_file
from tests.multimodal.making import IMAGE, picture
from tests.multimodal.watching import AUDIO, VIDEO, WATCHING, Clip, Sound, WatchingModel, user
from tests.servers import Server

PHOTO = picture(20, 44, 1)
CHAT = "/v1/chat/completions"
FLAGS = "--dtype", "float32", "--block-size", 4, "--media-io-kwargs", '{"video": {"num_frames": 4}}'
HEARING = [name for name, how in WATCHING.items() if "audio_config" in how.whole]


def clip(name, seed=0, fps=4):
    indices = [0, 6, 13, 19] if name.startswith(("qwen3", "qwen4")) else [0, 5, 10, 15]
    return Clip(video_file(footage(20, 40, 22, seed), fps), indices, 20 / fps)


def sound(seconds, seed=0):
    samples = np.random.default_rng(seed).uniform(-0.5, 0.5, int(16000 * seconds)).astype("f4")
    return Sound(audio_file(samples), samples)


def flags(name):
    """A frame of Gemma's is never cut, if its tokens attend to each other."""
    is_whole = name in ("gemma4", "gemma4-unified")
    return *FLAGS, "--max-num-batched-tokens", 75 if is_whole else 13


def ask(server, model, *items, count=4, **fields):
    """Check each choice's tokens and their scores. Return the prompt, and how much was cached."""
    body = {"messages": [user("See ", *items, "now, please.")], "max_tokens": count}
    body |= {"temperature": 0, "ignore_eos": True, "logprobs": True, "return_token_ids": True}
    body["logit_bias"] = dict.fromkeys((IMAGE, VIDEO, AUDIO), -100)
    status, reply = server.call(CHAT, body | fields)
    assert status == 200, reply
    prompt = reply["prompt_token_ids"]
    for choice in reply["choices"]:
        right = model.logprobs(prompt + choice["token_ids"][:-1], items)[-count:].clone()
        right[:, [IMAGE, VIDEO, AUDIO]] = -100
        chosen = right[torch.arange(count), choice["token_ids"]].tolist()
        assert chosen == pytest.approx(right.amax(1).tolist(), abs=2e-3)
        found = [each["logprob"] for each in choice["logprobs"]["content"]]
        assert found == pytest.approx(chosen, abs=1e-3)
    return prompt, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def outline(model, prompt):
    text = model.tokenizer.decode(prompt)
    return re.sub(r"(<video>|<audio>)\1*", lambda run: f"{len(run[0]) // 7}{run[1]}", text)


def timed(count, separator, *times):
    return separator.join(f"{time}<start>{count}<video><end>" for time in times)


OUTLINES = {
    "qwen2": "<start>30<video><end>",
    "qwen3": timed(15, "", "<0.8 seconds>", "<4.0 seconds>"),
    "gemma": timed(66, " ", "00:00 ", "00:01 ", "00:02 ", "00:03 "),
}


@pytest.mark.parametrize("name", WATCHING)
def test_chunked_cached_and_told_apart(name, tmp_path):
    model = WatchingModel(tmp_path, name)
    first, other = clip(name), clip(name, seed=1)
    with Server(tmp_path, *flags(name)) as server:
        prompt, cached = ask(server.ready(), model, first, n=2)
        expected = f"[user]See {OUTLINES[name[:5]]}now, please.[assistant]"
        assert (outline(model, prompt), cached) == (expected, 0)
        assert ask(server, model, first) == (prompt, (len(prompt) - 1) // 4 * 4)
        same, cached = ask(server, model, other)
        assert same == prompt and cached <= prompt.index(VIDEO)
        if name == "qwen2.5-vl":  # only M-RoPE tells the same frames at another speed apart
            same, cached = ask(server, model, clip(name, fps=1))
            assert same == prompt and cached <= prompt.index(VIDEO) + 15
        mixes = [(other, PHOTO, first), (PHOTO, " and ", other)]
        if name in HEARING:
            prompt, _ = ask(server, model, sound(3.3))
            assert "See <audio_start>83<audio><audio_end>now" in outline(model, prompt)
            assert ask(server, model, sound(3.3))[1] == (len(prompt) - 1) // 4 * 4
            same, cached = ask(server, model, sound(3.3, seed=1))
            assert same == prompt and cached <= prompt.index(AUDIO)
            mixes += (sound(0.5), PHOTO, sound(1.01, 2), first), (sound(0.04),)
        with ThreadPoolExecutor(len(mixes)) as clients:
            list(clients.map(lambda items: ask(server, model, *items), mixes))
        server.await_idle()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *((name, "-tp 2") for name in WATCHING if name != "qwen2-vl"),
        ("qwen2.5-vl", "-pp 2"),
        ("qwen2.5-vl", "-dp 2"),
        ("gemma4-unified", "-pp 2"),
    ],
)
def test_on_two_ranks(name, ranks, tmp_path):
    model = WatchingModel(tmp_path, name)
    items = [sound(1)] * (name in HEARING) + [clip(name), PHOTO]
    with Server(tmp_path, *flags(name), *ranks.split()) as server:
        assert ask(server.ready(), model, *items, count=2)[1] == 0
        cached = ask(server, model, *items, count=2)[1]
        assert cached or ranks == "-dp 2"  # either replica may get the request


def test_positions_may_run_past_the_models_length(tmp_path):
    """Ten minutes in four frames are 1,200 of Qwen2.5-VL's positions, and its length is 1,024."""
    model = WatchingModel(tmp_path, "qwen2.5-vl")
    frames = footage(20, 40, 22)
    slow = Clip(video_file(frames, Fraction(1, 30)), [0, 5, 10, 15], 600)
    with Server(tmp_path, *FLAGS) as server:
        ask(server.ready(), model, slow)
        status, reply = server.call(CHAT, {"messages": [user(*[slow] * 14)]})
        assert status == 400 and "videos last too long" in reply["error"]["message"]
