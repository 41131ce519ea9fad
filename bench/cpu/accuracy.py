"""How far a server's log-probabilities on real text are from transformers' in float32."""

from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import torch
import transformers

from bench.client import ServerError
from bench.prose import passages
from bench.report import Row

MAX_MEAN_ERROR = 0.01


def prompts(model: Path, words: list[int]) -> list[list[int]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return [tokenizer.encode(passage) for passage in passages(words)]


def served(url: str, prompt: list[int]) -> list[float]:
    """Of each token but the first."""
    body = {"prompt": prompt, "max_tokens": 1, "echo": True, "logprobs": 0}
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=600)) as connection:
        connection.request("POST", "/v1/completions", msgspec.json.encode(body))
        response = connection.getresponse()
        reply = response.read()
    if response.status != 200:
        raise ServerError(f"HTTP {response.status}: {reply[:300]!r}")
    scores: list[float] = msgspec.json.decode(reply)["choices"][0]["logprobs"]["token_logprobs"]
    return scores[1 : len(prompt)]


def compare(model: Path, prompts: list[list[int]], scores: list[list[float]]) -> Row:
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    parts = []
    for prompt, theirs in zip(prompts, scores, strict=True):
        tokens = torch.tensor(prompt)
        with torch.inference_mode():
            logprobs = reference(tokens[None]).logits[0, :-1].log_softmax(-1)
        parts.append((logprobs.gather(1, tokens[1:, None])[:, 0] - torch.tensor(theirs)).abs())
    errors = torch.cat(parts)
    mean = float(errors.mean())
    figures = {"mean_error": mean, "largest_error": float(errors.max()), "tokens": len(errors)}
    problem = f"the mean error is {mean:.4f}, and the target is under {MAX_MEAN_ERROR}"
    return Row("logprobs", figures, None if mean < MAX_MEAN_ERROR else problem)
