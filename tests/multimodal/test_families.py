"""Each family that sees, as real servers run it, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.multimodal.making import SEEING, SeeingModel, picture, user
from tests.servers import Server

WIDE, TALL, OTHER = picture(56, 30), picture(20, 44, 1), picture(56, 30, 2)
FLAGS = "--dtype", "float32", "--block-size", 4


def ask(server, model, images, count=4, **fields):
    """Check each choice's tokens and their scores, and return how many tokens were cached."""
    messages = [user("Compare ", images[0], " with ", *images[1:], "now, please.")]
    body = {"messages": messages, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": True, "return_token_ids": True}
    body["logit_bias"] = {"259": -100}  # which transformers would take for a further image's
    status, reply = server.call("/v1/chat/completions", body | fields)
    assert status == 200, reply
    prompt = reply["prompt_token_ids"]
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    for choice in reply["choices"]:
        right = model.logprobs(prompt + choice["token_ids"][:-1], images)[-count:].clone()
        right[:, 259] = -100
        assert choice["token_ids"] == right.argmax(1).tolist()
        found = [each["logprob"] for each in choice["logprobs"]["content"]]
        assert found == pytest.approx(right.amax(1).tolist(), abs=1e-3)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], len(prompt)


def chunks_for(name):
    """An image of Gemma's is never cut."""
    return "--max-num-batched-tokens", {"gemma3": 21, "gemma4": 75, "gemma4-unified": 75}.get(
        name, 13
    )


@pytest.mark.parametrize("name", SEEING)
def test_two_images_chunked_cached_and_told_apart(name, tmp_path):
    model = SeeingModel(tmp_path, name)
    with Server(tmp_path, *FLAGS, *chunks_for(name)) as server:
        assert ask(server.ready(), model, [WIDE, TALL], n=2)[0] == 0
        cached, length = ask(server, model, [WIDE, TALL])
        assert cached == (length - 1) // 4 * 4
        # The same tokens, of another image. This tokenizer spells LFM2's labels in 34 bytes.
        assert ask(server, model, [OTHER, TALL])[0] < (50 if name == "lfm2-vl" else 40)
        with ThreadPoolExecutor(3) as clients:
            pairs = [TALL, WIDE], [WIDE, OTHER], [OTHER, OTHER]
            list(clients.map(lambda images: ask(server, model, images, count=8), pairs))
        server.await_idle()


# These launch no kernel that another family here, or their own text model's test, does not.
SAME_KERNELS = {"qwen2-vl", "qwen3-vl-moe", "gemma4-unified", "lfm2-vl", "lfm3-vl"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *((name, flags) for name in SEEING for flags in ("-tp 2", "-pp 2")),
        *((name, "--kernels triton") for name in SEEING if name not in SAME_KERNELS),
    ],
)
def test_on_two_ranks_and_through_triton(name, flags, tmp_path):
    model = SeeingModel(tmp_path, name)
    gpu = 90 if "triton" in flags else None
    with Server(tmp_path, *FLAGS, *chunks_for(name), *flags.split(), emulate=gpu) as server:
        assert ask(server.ready(), model, [WIDE, TALL], count=2)[0] == 0
        assert ask(server, model, [WIDE, TALL], count=2)[0] > 0


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"])
def test_preempted(name, tmp_path):
    model, memory = SeeingModel(tmp_path, name), {"qwen3-vl": "160K", "gemma3": "110K"}[name]
    with Server(tmp_path, *FLAGS, *chunks_for(name), "--kv-cache-memory-bytes", memory) as server:
        ask(server.ready(), model, [WIDE, TALL], count=100, n=4)
        assert server.metric("vllm:num_preemptions_total")
