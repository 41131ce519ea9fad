"""Images in each API, and a model that is served without its tower."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

import aioinfer
from tests.actors.hosts.network import SECRET
from tests.conftest import downloaded
from tests.lifecycle.faults import inject
from tests.multimodal.making import IMAGE, SeeingModel, data_url, picture, user
from tests.multimodal.test_families import TALL, WIDE, ask
from tests.servers import Server, free_port

CHAT = "/v1/chat/completions"
SHORT = {"max_tokens": 3, "temperature": 0}


def as_block(image):
    source = {"type": "base64", "media_type": "image/png", "data": data_url(image).split(",")[1]}
    return {"type": "image", "source": source}


def as_item(image):
    return {"type": "input_image", "image_url": data_url(image), "detail": "auto"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return SeeingModel(tmp_path_factory.mktemp("seeing"), "qwen2.5-vl")


@pytest.fixture(scope="module")
def server(model):
    with Server(model.folder, "--dtype", "float32", "--limit-mm-per-prompt", "image=3") as server:
        yield server.ready()


def prompt_of(server, messages):
    tokens = server.call("/tokenize", {"messages": messages})[1]["tokens"]
    return server.call("/detokenize", {"tokens": tokens})[1]["prompt"]


def test_an_image_in_a_tools_result_is_the_same_prompt_in_each_api(server):
    call = {"id": "c1", "function": {"name": "shot", "arguments": "{}"}}
    messages = [
        user("Look"),
        {"role": "assistant", "tool_calls": [call]},
        user("Here:", WIDE) | {"role": "tool", "tool_call_id": "c1"},
    ]
    assert f"Here:<start>{'<image>' * 28}<end>" in prompt_of(server, messages)
    chat = server.call(CHAT, {"messages": messages} | SHORT)[1]
    length, text = chat["usage"]["prompt_tokens"], chat["choices"][0]["message"]["content"]

    output = [{"type": "input_text", "text": "Here:"}, as_item(WIDE)]
    items = [
        {"role": "user", "content": "Look"},
        {"type": "function_call", "call_id": "c1", "name": "shot", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": output},
    ]
    assert server.call("/v1/responses/input_tokens", {"input": items})[1]["input_tokens"] == length
    reply = server.call("/v1/responses", {"input": items, "max_output_tokens": 3, "temperature": 0})
    assert reply[1]["output"][0]["content"][0]["text"] == text
    later = {"input": "And?", "previous_response_id": reply[1]["id"], "max_output_tokens": 1}
    usage = server.call("/v1/responses", later)[1]["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] >= length // 16 * 16

    result = [{"type": "text", "text": "Here:"}, as_block(WIDE)]
    turns = [
        {"role": "user", "content": "Look"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "shot"}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c1", "content": result}],
        },
    ]
    assert (
        server.call("/v1/messages/count_tokens", {"messages": turns})[1]["input_tokens"] == length
    )
    assert server.call("/v1/messages", {"messages": turns} | SHORT)[1]["content"][0]["text"] == text


@pytest.mark.parametrize(("role", "typed_tokens"), [("user", 0), ("assistant", 1)])
def test_a_placeholder_that_is_typed_takes_no_image(server, role, typed_tokens):
    def scores(part):
        messages = [{"role": role, "content": "<image>ab"}, user(part)]
        body = {"messages": messages, "prompt_logprobs": 0, "return_token_ids": True}
        reply = server.call(CHAT, body | SHORT)[1]
        return reply["prompt_token_ids"], reply["prompt_logprobs"]

    (tokens, with_image), (_, alone) = scores(WIDE), scores("c")
    assert tokens.count(IMAGE) == typed_tokens + 28
    for ours, right in zip(with_image[1:14], alone[1:14], strict=True):
        [(ours,), (right,)] = ours.values(), right.values()
        assert ours["logprob"] == pytest.approx(right["logprob"], abs=1e-4)


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (user(WIDE, b"nonsense"), "Image 2 is not a PNG"),
        (user(WIDE, WIDE, WIDE, b""), "--limit-mm-per-prompt allows 3"),
        (user(picture(900, 2)), "Image 1 does not suit this model"),
        ({"role": "user", "content": [{"type": "video_url"}]}, "no `video_url`"),
        ({"role": "user", "content": [{"type": "input_audio"}]}, "no `input_audio`"),
    ],
)
def test_a_refusal_names_its_cause_and_harms_nothing(server, model, message, words):
    status, reply = server.call(CHAT, {"messages": [message]})
    assert status == 400 and words in reply["error"]["message"]
    ask(server, model, [WIDE, TALL])


def test_a_requests_settings_need_trust_unless_it_has_no_image(server):
    body = {"mm_processor_kwargs": {"max_pixels": 512}} | SHORT
    status, reply = server.call(CHAT, {"messages": [user(WIDE)]} | body)
    assert (status, reply["error"]["param"]) == (400, "mm_processor_kwargs")
    assert "--trust-request-mm-kwargs" in reply["error"]["message"]
    assert server.call(CHAT, {"messages": [user("Hi")]} | body)[0] == 200


def test_a_trusted_requests_settings_hold_in_each_api_and_for_it_alone(model):
    flags = "--dtype", "float32", "--trust-request-mm-kwargs"
    chat, responses = {"messages": [user(WIDE)]}, {"input": [{"role": "user"}]}
    responses["input"][0]["content"] = [as_item(WIDE)]
    with Server(model.folder, *flags) as server:
        whole = server.ready().call("/tokenize", chat)[1]["count"]
        small = {"mm_processor_kwargs": {"size": {"longest_edge": 512}}} | SHORT
        assert {
            server.call("/tokenize", chat | small)[1]["count"],
            server.call(CHAT, chat | small)[1]["usage"]["prompt_tokens"],
            server.call("/v1/responses", responses | small)[1]["usage"]["input_tokens"],
            server.call("/v1/responses/input_tokens", responses | small)[1]["input_tokens"],
        } == {whole - 4 * 7 + 2 * 3}
        status, reply = server.call(CHAT, chat | {"mm_processor_kwargs": {"max_pixel": 512}})
        assert status == 400 and "no key 'max_pixel'" in reply["error"]["message"]
        ask(server, model, [WIDE, TALL])


async def test_the_python_api_and_batch_files(model, server, tmp_path):
    body = {"messages": [user("What?", WIDE)]} | SHORT
    right = server.call(CHAT, body)[1]["choices"][0]["message"]["content"]
    async with aioinfer.open(model.folder, dtype="float32") as llm:
        assert (await llm.chat(**body)).text == right
    (tmp_path / "in").write_text(json.dumps({"custom_id": "a", "url": CHAT, "body": body}))
    files = "-i", tmp_path / "in", "-o", tmp_path / "out"
    with Server("batch", model.folder, *files, "--dtype", "float32") as batch:
        assert batch.wait() == 0
    answer = json.loads((tmp_path / "out").read_text())["response"]["body"]
    assert answer["choices"][0]["message"]["content"] == right


def test_without_its_tower_an_image_is_refused_or_becomes_a_note(model):
    messages = [user("See ", WIDE)]
    with Server(model.folder, "--language-model-only") as server:
        status, reply = server.ready().call(CHAT, {"messages": messages})
        assert status == 400 and "--omit-images" in reply["error"]["message"]
    with Server(model.folder, "--limit-mm-per-prompt.image", 0, "--omit-images") as server:
        assert "See [An image is left out" in prompt_of(server.ready(), messages)
        assert server.call(CHAT, {"messages": messages} | SHORT)[0] == 200


@pytest.mark.parametrize("lacking", ["weights", "processor"])
def test_a_checkpoint_whose_tower_is_not_whole_serves_text(tmp_path, lacking):
    SeeingModel(tmp_path, "gemma3")
    if lacking == "processor":
        (tmp_path / "preprocessor_config.json").unlink()
    else:
        tensors = load_file(path := tmp_path / "model.safetensors")
        save_file({key: x.clone() for key, x in tensors.items() if "vision" not in key}, path)
    with Server(tmp_path) as server:
        assert server.ready().call(CHAT, {"messages": [user("Hi")]} | SHORT)[0] == 200
        assert "Serving text alone" in server.log


@pytest.mark.slow
def test_pixels_that_outgrow_the_arena_reach_another_host_in_pieces(tmp_path):
    model = SeeingModel(tmp_path, "qwen3-vl")
    small = """
        from aioinfer.actors import lifecycle
        from aioinfer.engine import encoder_cache
        lifecycle.arena_tokens = lambda *_: 1024
        encoder_cache.PIECE_BYTES, encoder_cache.ENCODER_CACHE_TOKENS = 1500, 30
    """
    flags = tmp_path, "-tp", 2, "--nnodes", 2, "--master-port", free_port(), "--dtype", "float32"
    with (
        Server(*flags, env=SECRET | inject(tmp_path, small)) as server,
        Server(*flags, "--node-rank", 1, env=SECRET),
        ThreadPoolExecutor(2) as clients,
    ):
        server.ready()
        list(clients.map(partial(ask, server, model), [[WIDE, TALL], [TALL, WIDE]] * 2))


@pytest.mark.slow
def test_the_real_model_gives_transformers_tokens_in_each_api():
    folder = downloaded("HuggingFaceTB/SmolVLM-256M-Instruct")
    image, question = Image.new("RGB", (400, 110), "white"), "What is in the image?"
    ImageDraw.Draw(image).ellipse((150, 10, 250, 100), "red")
    processor = AutoProcessor.from_pretrained(folder)
    content = [{"type": "image"}, {"type": "text", "text": question}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[image], return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    length = inputs.input_ids.shape[1]
    right = model.generate(**inputs, max_new_tokens=10, do_sample=False)[0, length:].tolist()
    answer = processor.decode(right, skip_special_tokens=True)

    with Server(str(folder), "--dtype", "float32") as server:
        how = {"max_tokens": 10, "temperature": 0}
        body = {"messages": [user(image, question)], "return_token_ids": True}
        reply = server.ready().call(CHAT, body | how)[1]
        assert reply["prompt_token_ids"] == inputs.input_ids[0].tolist()
        assert reply["choices"][0]["token_ids"] == right
        turn = {
            "role": "user",
            "content": [as_item(image), {"type": "input_text", "text": question}],
        }
        reply = server.call("/v1/responses", {"input": [turn], "max_output_tokens": 10} | how)[1]
        assert reply["output"][0]["content"][0]["text"] == answer
        turn = {"role": "user", "content": [as_block(image), content[1]]}
        reply = server.call("/v1/messages", {"messages": [turn]} | how)[1]
        assert reply["content"][0]["text"] == answer
