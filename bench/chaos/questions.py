"""Requests for a tiny model and its adapters, and the right answer to each.

The answers come from an undisturbed server: one rank, one request at a time, no drafts and no
preemption. transformers and PEFT must then agree with all that they can compute: greedy tokens
and embeddings.
"""

import base64
import io
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import orjson
from PIL import Image

from aioinfer.capacity.client import ServerError
from bench.chaos.models import (
    ADAPTERS,
    BASE,
    IMAGE_MARKS,
    POISON,
    image_processor,
    save_models,
    train_drafter,
)
from bench.models import TOY
from bench.server import serve

_NEWLINE = "198"
TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '"
    + "".join(IMAGE_MARKS)
    + "' }}{% endfor %}{% endif %}{% endfor %}"
)
_SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "is": {"enum": ["a", "b", 3]}},
    "required": ["ok", "is"],
    "additionalProperties": False,
}


@dataclass
class Choice:
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    finish: str | None = None


@dataclass
class Answer:
    choices: dict[int, Choice] = field(default_factory=dict)
    vector: list[float] = field(default_factory=list)
    error: str | None = None
    """The code of an error that is the right answer."""
    prompt: list[int] = field(default_factory=list)

    def add(self, reply: dict[str, Any]) -> None:
        """Add a whole reply, or a stream's next event."""
        if "error" in reply:
            self.error = reply["error"]["code"] or "no code"
        self.prompt = reply.get("prompt_token_ids") or self.prompt
        for item in reply.get("data", []):
            self.vector += item["embedding"]
        for part in reply.get("choices", []):
            choice = self.choices.setdefault(part["index"], Choice())
            self.prompt = part.get("prompt_token_ids") or self.prompt
            message = part.get("message") or part.get("delta") or {}
            choice.tokens += part.get("token_ids") or []
            choice.text += part.get("text") or message.get("content") or ""
            choice.finish = part.get("finish_reason") or choice.finish

    def matches(self, other: "Answer") -> bool:
        same = self.choices == other.choices and len(self.vector) == len(other.vector)
        same &= self.error == other.error
        return same and np.allclose(self.vector, other.vector, atol=1e-4)


@dataclass(frozen=True)
class Question:
    kind: str
    route: str
    body: dict[str, Any]
    answers: dict[str, Answer] = field(default_factory=dict)
    """The right answers, by the name of the model or adapter."""
    picture: Image.Image | None = None

    @property
    def status(self) -> int:
        return 500 if self.kind == "not finite" else 200


def flags_for(folder: Path) -> list[str]:
    """What the undisturbed server and the disturbed ones have in common."""
    return [
        *("--device=cpu", "--dtype=float32", "--max-model-len=124", f"--served-model-name={BASE}"),
        *(f"--chat-template={TEMPLATE}", "--lora-modules"),
        *(f"{name}={folder / name}" for name in ADAPTERS),
    ]


async def prepare(folder: Path, kind: str = "full") -> list[Question]:
    """Save the model in `folder`, and each adapter and the drafter in a folder there."""
    models, questions = save_models(folder, kind), _questions(with_images=kind == "vision")
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    with serve(str(folder), *flags_for(folder), "--kv-cache-memory-bytes=8M", env=env) as server:
        async with aiohttp.ClientSession(server.target.url) as session:
            for question in questions:
                for name in models:
                    body = question.body | {"model": name}
                    async with session.post(question.route, json=body) as response:
                        if response.status != question.status:
                            raise ServerError(f"{body} was refused: {await response.text()}")
                        question.answers[name] = Answer()
                        question.answers[name].add(await response.json())
    _confirm(questions, models, folder)
    answers = [answer for question in questions for answer in question.answers.values()]
    train_drafter(folder, [(x.prompt, y.tokens) for x in answers for y in x.choices.values()])
    return questions


def _questions(with_images: bool) -> list[Question]:
    draw, questions = random.Random(0), []
    for _ in range(2):
        text = draw.randbytes(draw.randint(6, 18)).hex()
        short = {"max_tokens": draw.randint(8, 16), "temperature": 0, "return_token_ids": True}
        plain = short | {"prompt": text}
        chat = short | {"messages": [{"role": "user", "content": text[:8] + text}]}
        schema = {"structured_outputs": {"json": _SCHEMA}, "max_tokens": 80}
        schema["logit_bias"] = {_NEWLINE: -100}  # or indents could use up the tokens
        sampled = {"n": 3, "temperature": 0.8, "top_p": 0.95, "seed": draw.getrandbits(32)}
        few = {"allowed_token_ids": [64, 65, 66], "max_tokens": 24}  # repeats, so drafts hit
        questions += [
            Question("completion", "/v1/completions", plain),
            Question("chat", "/v1/chat/completions", chat),
            Question("schema", "/v1/chat/completions", chat | schema),
            Question("choices", "/v1/completions", plain | sampled),
            Question("drafts", "/v1/completions", plain | few),
            Question("embedding", "/v1/embeddings", {"input": text * 2}),
        ]
        if with_images:  # the images have one size, so only pixels tell their blocks apart
            picture = Image.frombytes("RGB", (32, 24), draw.randbytes(32 * 24 * 3))
            questions.append(_image_question(picture, chat))
    # This request's NaN spoils blocks that the text's completions and embedding would share.
    poisoned = plain | {"prompt": text * 2 + POISON}
    questions.append(Question("not finite", "/v1/completions", poisoned))
    return questions


def _image_question(picture: Image.Image, chat: dict[str, Any]) -> Question:
    picture.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "text", "text": "Describe"}, {"type": "image_url", "image_url": {"url": url}}]
    body = chat | {"messages": [{"role": "user", "content": parts}]}
    return Question("image", "/v1/chat/completions", body, picture=picture)


def _confirm(questions: Sequence[Question], models: dict[str, Any], folder: Path) -> None:
    import torch
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    @torch.inference_mode()
    def is_right(question: Question, answer: Answer, model: Any) -> bool:
        body, pixels = question.body, {}
        if question.status != 200:
            return answer.error == "non_finite_values"
        if "structured_outputs" in body:
            return bool(orjson.loads(answer.choices[0].text).keys() == {"ok", "is"})
        if "seed" in body:
            return bool(len({choice.text for choice in answer.choices.values()}) == body["n"])
        reply = answer.choices[0].tokens if answer.choices else []
        if question.picture:  # transformers checks that the picture fills its tokens
            prompt = answer.prompt
            is_media = torch.tensor([prompt + reply]) == model.config.image_token_id
            pixels = dict(image_processor()(question.picture, return_tensors="pt"))
            pixels["mm_token_type_ids"] = is_media.int()
        else:
            text = body.get("input") or body.get("prompt") or body["messages"][0]["content"]
            prompt = tokenizer.encode(text).ids
        output = model(torch.tensor([prompt + reply]), output_hidden_states=True, **pixels)
        if "input" in body:
            vector = torch.nn.functional.normalize(output.hidden_states[-1][0, -1], dim=0)
            return answer.matches(replace(answer, vector=vector.tolist()))
        allowed = torch.tensor(body.get("allowed_token_ids", range(TOY.vocab_size)))
        best = allowed[output.logits[0, len(prompt) - 1 : -1, allowed].argmax(-1)]
        return bool(reply and best.tolist() == reply)

    for question in questions:
        for name, answer in question.answers.items():
            if not is_right(question, answer, models[name]):
                raise ServerError(f"Undisturbed, {name} gives {answer} for {question.body}")
