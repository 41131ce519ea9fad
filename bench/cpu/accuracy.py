"""How far a server's log-probabilities on real text are from transformers' in float32.

The default may be as far as transformers' own bfloat16 is.
"""

from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import torch
import transformers

from aioinfer.capacity.client import ServerError
from bench.prose import passages
from bench.report import Row


def prompts(model: Path, words: list[int]) -> list[list[int]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return [tokenizer.encode(passage) for passage in passages(words)]


def served(url: str, prompt: list[int]) -> list[float]:
    """The logprob of each of the prompt's tokens but the first."""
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
    exact = _in_transformers(model, prompts, torch.float32)
    errors = (torch.cat([torch.tensor(each) for each in scores]) - exact).abs()
    mean = float(errors.mean())
    limit = float((_in_transformers(model, prompts, torch.bfloat16) - exact).abs().mean())
    figures = {
        "mean_error": mean,
        "largest_error": float(errors.max()),
        "transformers_bfloat16_mean_error": limit,
        "tokens": len(errors),
    }
    problem = f"the mean error is {mean:.4f}, and that of transformers in bfloat16 is {limit:.4f}"
    return Row("logprobs", figures, None if mean <= limit else problem)


@torch.inference_mode()
def _in_transformers(model: Path, prompts: list[list[int]], dtype: torch.dtype) -> torch.Tensor:
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    parts = []
    for tokens in map(torch.tensor, prompts):
        logprobs = reference(tokens[None]).logits[0, :-1].float().log_softmax(-1)
        parts.append(logprobs.gather(1, tokens[1:, None])[:, 0])
    return torch.cat(parts)
