"""Images, video and audio as Python objects, in raw prompts and in chats, against transformers."""

import numpy as np
import pytest
import torch

from aioinfer import LLM, RequestError, SamplingParams
from tests.multimodal.files import all_frames, footage, video_file
from tests.multimodal.making import IMAGE, picture, saved
from tests.multimodal.watching import AUDIO, VIDEO, Clip, Sound, WatchingModel, user
from tests.speech.making import START, babble, make_whisper, whisper_logits

PHOTO = picture(20, 44, 1)
OTHER = picture(30, 30, 2)
SOUND = Sound(b"", np.random.default_rng(0).uniform(-0.5, 0.5, 8000).astype("f4"))
PARAMS = SamplingParams(max_tokens=2, logprob_token_ids=[1, 2, 3], allowed_token_ids=[5])


@pytest.fixture(scope="module")
def clip():
    return Clip(video_file(footage(20, 40, 22), 4), [0, 5, 10, 15], 5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return WatchingModel(tmp_path_factory.mktemp("hearing"), "gemma4-unified")


@pytest.fixture(scope="module")
def llm(model):
    """The budget for pixels is so small that only one prompt with media runs at a time."""
    keywords = {"media_io_kwargs": {"video": {"num_frames": 4}}, "max_queued_image_bytes": 1}
    with LLM(model.folder, dtype="float32", **keywords) as llm:
        yield llm


def check(model, output, *items):
    [completion] = output.outputs
    truth = model.logprobs(output.prompt_token_ids + completion.token_ids[:-1], items)[-2:]
    found = [[position[token].logprob for token in (1, 2, 3)] for position in completion.logprobs]
    assert np.allclose(found, truth[:, 1:4], atol=1e-3)


def test_every_form_of_an_image(llm, model, tmp_path):
    pixels = np.asarray(PHOTO)
    (tmp_path / "photo.png").write_bytes(saved(PHOTO))
    forms = [PHOTO, [PHOTO], pixels, torch.tensor(pixels).permute(2, 0, 1), pixels[None]]
    forms += saved(PHOTO), tmp_path / "photo.png", PHOTO.convert("RGBA")
    prompts = [{"prompt": "See <image>.", "multi_modal_data": {"image": x}} for x in forms]
    outputs = llm.generate([*prompts, "See nothing."], PARAMS)
    for output in outputs[:-1]:
        assert output.prompt == "See <image>."
        check(model, output, PHOTO)
    assert IMAGE not in outputs[-1].prompt_token_ids


def test_kinds_take_their_placeholders_in_order_in_text_and_in_token_ids(llm, model, clip):
    frames = all_frames(clip.data)[clip.indices]
    metadata = {"fps": 4, "total_num_frames": 20, "frames_indices": clip.indices}
    data = {"image": [PHOTO, OTHER], "video": (frames, metadata), "audio": (SOUND.samples, 16000)}
    text = "<image>a<audio>b<video><image>c"
    ids = llm.get_tokenizer().encode(text)
    prompts = [{"prompt": text}, {"prompt_token_ids": ids}]
    outputs = llm.generate([each | {"multi_modal_data": data} for each in prompts], PARAMS)
    assert outputs[0].prompt_token_ids == outputs[1].prompt_token_ids
    assert {IMAGE, VIDEO, AUDIO} < {*outputs[0].prompt_token_ids}
    for output in outputs:
        check(model, output, PHOTO, SOUND, clip, OTHER)


def test_a_chat_takes_objects_as_it_takes_files(llm, model, clip):
    whole = all_frames(clip.data), {"fps": 4, "do_sample_frames": True}
    parts = [{"type": "image_pil", "image_pil": PHOTO}, {"type": "video", "video": whole}]
    parts.append({"type": "audio", "audio": np.stack([SOUND.samples] * 2, 1)})
    conversations = [[{"role": "user", "content": parts}], [user(PHOTO, clip)]]
    objects, files = llm.chat(conversations, PARAMS)
    check(model, objects, PHOTO, clip, SOUND)
    check(model, files, PHOTO, clip)
    assert objects.prompt.startswith(files.prompt.removesuffix("[assistant]"))


def test_a_calls_own_template(llm, model):
    template = (
        "{% for m in messages %}Q: {% for p in m.content %}"
        "{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}{% endfor %} A:"
    )
    text, seen = llm.chat([[user("Hi")], [user("Hi", PHOTO)]], PARAMS, chat_template=template)
    assert text.prompt == "Q: Hi A:" and seen.prompt.startswith("Q: Hi<")
    check(model, seen, PHOTO)
    assert llm.chat([user("Hi")], PARAMS)[0].prompt == "[user]Hi[assistant]"
    with pytest.raises(RequestError, match="chat-template"):
        llm.chat([user("Hi")], chat_template="{% if %}")


def test_an_image_is_embedded_as_in_a_chat(llm):
    prompt = {"prompt": "[user]<image>", "multi_modal_data": {"image": PHOTO}}
    [output] = llm.embed(prompt, tokenization_kwargs={"add_special_tokens": False})
    reply = llm._thread.run(llm._llm.post("/v1/embeddings", {"messages": [user(PHOTO)]}))
    assert output.outputs.embedding == pytest.approx(reply["data"][0]["embedding"], abs=1e-5)


@pytest.mark.parametrize(
    ("prompt", "data", "words"),
    [
        ("none", {"image": PHOTO}, r"0 placeholder\(s\) for 1 image"),
        ("<image><image>", {"image": PHOTO}, r"2 placeholder\(s\) for 1 image"),
        ("<image>", {"images": PHOTO}, "Did you mean `image`"),
        ("<image>", {"image": torch.zeros(4, 64)}, "uint8 pixels"),
        ("<image>", {"image": b"nonsense"}, "Image 1 is not a PNG"),
        ("<audio>", {"audio": np.zeros(8000, np.int16)}, "must be floats"),
        ("<video>", {"video": ([PHOTO], {"frames_indices": [1, 2]})}, "`frames_indices`"),
    ],
)
def test_bad_media(llm, prompt, data, words):
    with pytest.raises(RequestError, match=words):
        llm.generate({"prompt": prompt, "multi_modal_data": data})


def test_whisper_takes_a_clip_beside_its_decoders_prompt(tmp_path):
    model = make_whisper(tmp_path)
    clips = [babble(1, seed) for seed in range(2)]
    prompts = [
        {"prompt": text, "multi_modal_data": {"audio": (clip, 16000)}}
        for text, clip in zip(["<|startoftranscript|>", ""], clips, strict=True)
    ]
    with LLM(tmp_path, dtype="float32") as llm:
        outputs = llm.generate(prompts, PARAMS)
        with pytest.raises(RequestError, match="longer than 2 seconds"):
            llm.generate({"prompt": "", "multi_modal_data": {"audio": babble(3)}})
    for output, clip in zip(outputs, clips, strict=True):
        truth = whisper_logits(model, clip, [START, 5]).log_softmax(-1)[:, 1:4].detach()
        positions = output.outputs[0].logprobs
        assert np.allclose([[x[n].logprob for n in (1, 2, 3)] for x in positions], truth, atol=1e-3)
