"""Makes a request's sequences, with all that the server's settings add to them."""

import itertools
import random
from array import array

import numpy as np
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from aioinfer.config import Config
from aioinfer.engine.lora import Adapter
from aioinfer.engine.request import PoolingRequest, Request
from aioinfer.engine.sequence import Sequence
from aioinfer.errors import RequestError
from aioinfer.loader import Checkpoint
from aioinfer.messages import MAX_BIASES, SECOND_SEGMENT, Sampling


class SequenceMaker:
    def __init__(
        self, config: Config, checkpoint: Checkpoint, tokenizer_eos: frozenset[int], max_length: int
    ) -> None:
        self._config = config
        self._max_length = max_length
        self._default_reply = int(checkpoint.sampling_defaults.get("max_new_tokens", max_length))
        eos = checkpoint.eos_token_ids | tokenizer_eos
        self.eos = frozenset(token for token in eos if token < checkpoint.spec.vocab_size)
        self._pooler = checkpoint.pooler
        self._is_encoder = checkpoint.spec.encoder
        self._arrivals = itertools.count()
        self._seeds = random.Random(config.seed)

    def make(self, request: Request, adapter: Adapter | None) -> list[list[Sequence]]:
        """For each prompt, its choices. They run in order, so all but the first find it cached."""
        endless = request.ignore_eos and request.grammar is None  # after which only EOS can come
        stop_tokens = request.stop_token_ids | (frozenset() if endless else self.eos)
        sampling = _sampling(request, stop_tokens)
        return [self._choices(request, x, adapter, sampling, stop_tokens) for x in request.prompts]

    def _choices(
        self,
        request: Request,
        prompt: list[int],
        adapter: Adapter | None,
        sampling: Sampling,
        stop_tokens: frozenset[int],
    ) -> list[Sequence]:
        unscored = replace(sampling, prompt_logprobs=None)
        seed = self._seeds.getrandbits(63) if request.seed is None else request.seed
        reply = request.max_tokens
        if reply is None:
            reply = max(self._default_reply, sampling.min_tokens)
        tokens, cache_key = array("i", prompt), self._cache_key(request.cache_salt, adapter)
        return [
            Sequence(
                tokens=tokens[:],
                max_length=min(len(prompt) + reply, self._max_length),
                order=self._order(request.priority),
                sampling=unscored if choice else sampling,
                noise_key=xxh3_64_intdigest(b"%d %d" % (seed, choice)),
                stop_tokens=stop_tokens,
                cache_key=cache_key,
                reads_cache=choice > 0 or sampling.prompt_logprobs is None,
                may_be_reused=self._config.enable_prefix_caching or request.n > 1,
                matcher=request.new_matcher(),
                images=request.images,
                adapter=adapter.id if adapter else None,
            )
            for choice in range(request.n)
        ]

    def make_pooled(self, request: PoolingRequest, adapter: Adapter | None) -> list[Sequence]:
        prompts = [array("i", prompt) for prompt in request.prompts]
        for tokens in prompts:
            while len(tokens) > 1 and tokens[-1] == self._pooler.padding:
                tokens.pop()
        for tokens, start in zip(prompts, request.second_segments, strict=False):
            np.frombuffer(tokens, np.int32)[start:] += SECOND_SEGMENT
        # Texts of like length then share a step, which a CPU's attention pads least.
        by_length = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        orders = {index: self._order(request.priority) for index in by_length}
        return [
            Sequence(
                tokens=tokens,
                max_length=len(tokens),
                order=orders[index],
                cache_key=self._cache_key(request.cache_salt, adapter),
                reads_cache=self._pooler.method == "last" and not self._is_encoder,
                may_be_reused=self._config.enable_prefix_caching,
                may_be_chunked=not self._is_encoder,
                adapter=adapter.id if adapter else None,
                pooling=self._pooler.method,
            )
            for index, tokens in enumerate(prompts)
        ]

    def _order(self, priority: int) -> tuple[int, int]:
        return priority if self._config.scheduling_policy == "priority" else 0, next(self._arrivals)

    def _cache_key(self, salt: str, adapter: Adapter | None) -> bytes:
        if not self._config.enable_prefix_caching:  # so only one prompt's choices share it
            return b"%d" % next(self._arrivals)
        return b"%d %b" % (adapter.id if adapter else 0, salt.encode())


def _sampling(request: Request, stop_tokens: frozenset[int]) -> Sampling:
    sampling, allowed = request.sampling, request.allowed_token_ids
    if allowed:
        bits = np.packbits(np.bincount(list(allowed)) > 0, bitorder="little")
        sampling = replace(sampling, allowed_bits=bits.tobytes())
    if sampling.min_tokens:
        sampling = replace(sampling, stop_tokens=tuple(stop_tokens))
        if allowed and stop_tokens.issuperset(allowed):
            raise RequestError(
                "`min_tokens` cannot be met: every one of `allowed_token_ids` ends the reply.",
                "min_tokens",
            )
    if len(sampling.biases) + len(sampling.stop_tokens) > MAX_BIASES:
        raise RequestError(f"`logit_bias` and stop tokens come to over {MAX_BIASES}.", "logit_bias")
    return sampling
