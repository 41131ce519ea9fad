"""A tiny model with two adapters, requests for it, and the right answer to each.

The answers come from an undisturbed server: one rank, one request at a time, no drafts and no
preemption. transformers and PEFT must then agree with all that they can compute: greedy tokens
and embeddings.
"""

import copy
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import orjson
from msgspec.structs import asdict

from bench.client import ServerError
from bench.models import TOY
from bench.server import serve

BASE = "base"
ADAPTERS = ("first", "second")
# One model for each kind of cache, as changes to `TOY`.
KINDS: dict[str, dict[str, Any]] = {
    "full": {"model_type": "llama"},
    "windowed": {
        "model_type": "gemma3_text",
        "head_dim": 16,
        "tie_word_embeddings": False,  # or it would only repeat a token
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "recurrent": {
        "model_type": "qwen3_5_text",
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    },
    "latent": {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "q_lora_rank": 48,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
    },
}
_NEWLINE = "198"
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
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

    def add(self, reply: dict[str, Any]) -> None:
        """A whole reply, or a stream's next event."""
        for item in reply.get("data", []):
            self.vector += item["embedding"]
        for part in reply.get("choices", []):
            choice = self.choices.setdefault(part["index"], Choice())
            message = part.get("message") or part.get("delta") or {}
            choice.tokens += part.get("token_ids") or []
            choice.text += part.get("text") or message.get("content") or ""
            choice.finish = part.get("finish_reason") or choice.finish

    def matches(self, other: "Answer") -> bool:
        same = self.choices == other.choices and len(self.vector) == len(other.vector)
        return same and np.allclose(self.vector, other.vector, atol=1e-4)


@dataclass(frozen=True)
class Question:
    kind: str
    route: str
    body: dict[str, Any]
    answers: dict[str, Answer] = field(default_factory=dict)
    """By the name of the model or adapter."""


def flags_for(folder: Path) -> list[str]:
    """What the undisturbed server and the disturbed ones have in common."""
    return [
        *("--device=cpu", "--dtype=float32", "--max-model-len=124", f"--served-model-name={BASE}"),
        *(f"--chat-template={_TEMPLATE}", "--lora-modules"),
        *(f"{name}={folder / name}" for name in ADAPTERS),
    ]


async def prepare(folder: Path, kind: str = "full") -> list[Question]:
    """Save the model in `folder`, and each adapter in a folder of its name there."""
    models, questions = _save_models(folder, kind), _questions()
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    with serve(str(folder), *flags_for(folder), "--kv-cache-memory-bytes=8M", env=env) as server:
        async with aiohttp.ClientSession(server.target.url) as session:
            for question in questions:
                for name in models:
                    body = question.body | {"model": name}
                    async with session.post(question.route, json=body) as response:
                        if response.status != 200:
                            raise ServerError(f"{body} was refused: {await response.text()}")
                        question.answers[name] = Answer()
                        question.answers[name].add(await response.json())
    _confirm(questions, models, folder)
    return questions


def _questions() -> list[Question]:
    draw, questions = random.Random(0), []
    for _ in range(2):
        text = draw.randbytes(draw.randint(6, 18)).hex()
        short = {"max_tokens": draw.randint(8, 16), "temperature": 0, "return_token_ids": True}
        plain = short | {"prompt": text}
        chat = short | {"messages": [{"role": "user", "content": text[:8] + text}]}
        schema = {"structured_outputs": {"json": _SCHEMA}, "max_tokens": 80}
        schema["logit_bias"] = {_NEWLINE: -100}  # or indents could take all 80
        sampled = {"n": 3, "temperature": 0.8, "top_p": 0.95, "seed": draw.getrandbits(32)}
        few = {"allowed_token_ids": [64, 65, 66], "max_tokens": 24}  # it repeats, so drafts hit
        questions += [
            Question("completion", "/v1/completions", plain),
            Question("chat", "/v1/chat/completions", chat),
            Question("schema", "/v1/chat/completions", chat | schema),
            Question("choices", "/v1/completions", plain | sampled),
            Question("drafts", "/v1/completions", plain | few),
            Question("embedding", "/v1/embeddings", {"input": text * 2}),
        ]
    return questions


def _save_models(folder: Path, kind: str) -> dict[str, Any]:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    def scramble(model: Any, part: str) -> Any:
        """With weights so large that a wrong block or adapter changes the tokens."""
        for name, weight in model.named_parameters():
            if part in name and "norm" not in name:
                weight.data = 0.2 * torch.randn(weight.shape, generator=generator)
        return model.eval()

    disable_progress_bar()
    generator = torch.Generator().manual_seed(0)
    TOY.save(folder)
    marks = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": TOY.vocab_size - 1}
    settings: dict[str, Any] = asdict(TOY) | marks | KINDS[kind]
    config = AutoConfig.for_model(**settings)
    models = {BASE: scramble(AutoModelForCausalLM.from_config(config), "")}
    models[BASE].save_pretrained(folder)
    # PEFT takes any MLP of DeepSeek's for experts.
    targets = ["q_b_proj", "kv_a_proj_with_mqa", "o_proj"] if kind == "latent" else "all-linear"
    for name in ADAPTERS:
        lora = LoraConfig(r=4, target_modules=targets)
        models[name] = scramble(get_peft_model(copy.deepcopy(models[BASE]), lora), "lora_")
        models[name].save_pretrained(folder / name)
    return models


def _confirm(questions: Sequence[Question], models: dict[str, Any], folder: Path) -> None:
    import torch
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    @torch.inference_mode()
    def is_right(body: dict[str, Any], answer: Answer, model: Any) -> bool:
        if "structured_outputs" in body:
            return bool(orjson.loads(answer.choices[0].text).keys() == {"ok", "is"})
        if "seed" in body:
            return bool(len({choice.text for choice in answer.choices.values()}) == body["n"])
        text = body.get("input") or body.get("prompt") or body["messages"][0]["content"]
        prompt = tokenizer.encode(text).ids
        reply = answer.choices[0].tokens if answer.choices else []
        output = model(torch.tensor([prompt + reply]), output_hidden_states=True)
        if "input" in body:
            vector = torch.nn.functional.normalize(output.hidden_states[-1][0, -1], dim=0)
            return answer.matches(replace(answer, vector=vector.tolist()))
        allowed = torch.tensor(body.get("allowed_token_ids", range(TOY.vocab_size)))
        best = allowed[output.logits[0, len(prompt) - 1 : -1, allowed].argmax(-1)]
        return bool(reply and best.tolist() == reply)

    for question in questions:
        for name, answer in question.answers.items():
            if not is_right(question.body, answer, models[name]):
                raise ServerError(f"Undisturbed, {name} gives {answer} for {question.body}")
