"""Makes a request's sequences, with all that the server's settings add to them."""

import itertools
import random
from array import array

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from aioinfer.checkpoint.load import Checkpoint
from aioinfer.config import Config
from aioinfer.engine.request import Request
from aioinfer.engine.sequence import Sequence
from aioinfer.errors import RequestError
from aioinfer.messages import MAX_BIASES, Sampling


class SequenceMaker:
    def __init__(
        self, config: Config, checkpoint: Checkpoint, tokenizer_eos: frozenset[int], max_length: int
    ) -> None:
        self._config = config
        self._max_length = max_length
        self._default_reply = int(checkpoint.sampling_defaults.get("max_new_tokens", max_length))
        eos = checkpoint.eos_token_ids | tokenizer_eos
        self._eos = frozenset(token for token in eos if token < checkpoint.spec.vocab_size)
        self._arrivals = itertools.count()
        self._seeds = random.Random(config.seed)

    def make(self, request: Request, prompt: list[int]) -> list[Sequence]:
        """One for each choice. They run in order, so all but the first find the prompt cached."""
        stop_tokens = request.stop_token_ids | (frozenset() if request.ignore_eos else self._eos)
        sampling = _with_stop_tokens(request.sampling, stop_tokens)
        unscored = replace(sampling, prompt_logprobs=None)
        seed = self._seeds.getrandbits(63) if request.seed is None else request.seed
        priority = request.priority if self._config.scheduling_policy == "priority" else 0
        reply = request.max_tokens
        if reply is None:
            reply = max(self._default_reply, sampling.min_tokens)
        tokens, arrivals = array("i", prompt), [next(self._arrivals) for _ in range(request.n)]
        caching = self._config.enable_prefix_caching
        cache_key = request.cache_salt.encode() if caching else b"%d" % arrivals[0]
        return [
            Sequence(
                tokens=tokens[:],
                max_length=min(len(prompt) + reply, self._max_length),
                order=(priority, arrival),
                sampling=unscored if choice else sampling,
                noise_key=xxh3_64_intdigest(b"%d %d" % (seed, choice)),
                stop_tokens=stop_tokens,
                cache_key=cache_key,
                reads_cache=choice > 0 or sampling.prompt_logprobs is None,
            )
            for choice, arrival in enumerate(arrivals)
        ]


def _with_stop_tokens(sampling: Sampling, stop_tokens: frozenset[int]) -> Sampling:
    if sampling.min_tokens:
        sampling = replace(sampling, stop_tokens=tuple(stop_tokens))
        if sampling.allowed_tokens and stop_tokens.issuperset(sampling.allowed_tokens):
            raise RequestError(
                "`min_tokens` cannot be met: every one of `allowed_token_ids` ends the reply.",
                "min_tokens",
            )
    if len(sampling.biases) + len(sampling.stop_tokens) > MAX_BIASES:
        raise RequestError(f"`logit_bias` and stop tokens come to over {MAX_BIASES}.", "logit_bias")
    return sampling
