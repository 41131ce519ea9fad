"""Two layers at Llama-3.1-8B's widths, served in bfloat16, against transformers on the same card.

Both are measured against transformers in float32, on the tokens that the server chose. Neither
rounds as the other does, so the server may be off by twice as much as transformers is.
"""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from aioinfer.capacity.client import ServerError
from bench.gpu.parts import Options
from bench.gpu.serve import fell_back
from bench.report import Row
from bench.server import serve

_ROPE = {
    "rope_theta": 500_000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_FLOOR = 1e-3  # where transformers is exact, in float32


class Reply(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]


def run(options: Options) -> Iterator[Row]:
    # The longest takes several steps, and they run together, so steps mix prefill and decode.
    lengths, turn, count = ((1, 70), 9, 4) if options.toy else ((1, 17, 300, 2500, 9000), 40, 48)
    torch.manual_seed(0)
    *prompts, more = (
        torch.randint(options.model.vocab_size, [n]).tolist() for n in (*lengths, turn)
    )
    with tempfile.TemporaryDirectory() as folder:
        model = _save_model(options, Path(folder))
        flags = [
            f"--device={options.device}",
            f"--dtype={options.model.dtype}",
            f"--kv-cache-memory-bytes={'16M' if options.toy else '1G'}",
            f"--tensor-parallel-size={options.tensor_parallel_size}",
        ]
        with serve(folder, *flags, patience=0.7 * options.seconds) as server:
            first, _ = _complete(server.target.url, prompts, count)
            history = first[-1].prompt + first[-1].tokens
            [second], cached = _complete(server.target.url, [history + more], count)
            yield from map(fell_back, server.fallbacks())
    if cached < lengths[-1] - 16:
        yield Row("prefix cache", problem=f"the next turn reused only {cached} tokens")
    replies = {f"prompt of {len(reply.prompt)}": reply for reply in first}
    replies[f"turn of {turn} on a cached {len(history)}"] = second
    rounded = {name: _logprobs(model, reply) for name, reply in replies.items()}
    model.float()
    for name, reply in replies.items():
        yield judge(name, reply, rounded[name], _logprobs(model, reply))


def judge(name: str, reply: Reply, rounded: Tensor, exact: Tensor) -> Row:
    """`rounded` and `exact` are transformers' log-probabilities, in the served type and float32."""
    chosen = exact.gather(1, torch.tensor(reply.tokens)[:, None])[:, 0]
    errors = {
        "error": float((torch.tensor(reply.logprobs) - chosen).abs().mean()),
        "below_best": float((exact.amax(1) - chosen).mean()),  # of a token that was not the best
    }
    # Over the likeliest tokens, since a larger logit is rounded more coarsely.
    best = exact.topk(8).indices
    theirs = float((rounded - exact).gather(1, best).abs().mean())
    allowed = 2 * theirs + _FLOOR
    problems = [
        f"its mean {kind} is {value:.3g}, over {allowed:.3g}"
        for kind, value in errors.items()
        if not value <= allowed
    ]
    return Row(name, errors | {"transformers_error": theirs}, "; ".join(problems) or None)


def _save_model(options: Options, folder: Path) -> Any:
    shape = replace(options.model, num_hidden_layers=2)
    shape.save(folder, **({} if options.toy else _ROPE))
    with torch.device(options.device), torch.no_grad():
        config = AutoConfig.from_pretrained(folder)
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, shape.dtype))
        for weight in model.parameters():  # so that logits and attention scores spread by about 1
            weight.normal_(*((1, 0.2) if weight.ndim == 1 else (0, shape.hidden_size**-0.5)))
    model.save_pretrained(folder)
    return model.eval()


def _complete(url: str, prompts: list[list[int]], count: int) -> tuple[list[Reply], int]:
    """Also how many of the prompts' tokens were cached."""
    body = {"prompt": prompts, "max_tokens": count, "temperature": 0, "logprobs": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        connection.request("POST", "/v1/completions", msgspec.json.encode(body))
        response = connection.getresponse()
        data = response.read()
    if response.status != 200:
        raise ServerError(f"HTTP {response.status}: {data[:300]!r}")
    answer = msgspec.json.decode(data)
    replies = [
        Reply(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
        for prompt, choice in zip(prompts, answer["choices"], strict=True)
    ]
    return replies, answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@torch.inference_mode()
def _logprobs(model: Any, reply: Reply) -> Tensor:
    tokens = torch.tensor([reply.prompt + reply.tokens[:-1]], device=model.device)
    logits: Tensor = model(tokens, logits_to_keep=len(reply.tokens), use_cache=False).logits[0]
    return logits.float().log_softmax(-1).cpu()
