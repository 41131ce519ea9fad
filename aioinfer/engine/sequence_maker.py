"""Makes a request's sequences, with all that the server's settings add to them."""

import itertools
import random
from array import array

import numpy as np
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from aioinfer.config.model import ModelConfig
from aioinfer.engine.lora import Adapter
from aioinfer.engine.request import Handover, PoolingRequest, Request
from aioinfer.engine.sequence import Sequence
from aioinfer.errors import RequestError
from aioinfer.loader import Checkpoint
from aioinfer.specs.messages import MAX_BIASES, SECOND_SEGMENT, SamplingParams


class SequenceMaker:
    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        tokenizer_eos: frozenset[int],
        max_length: int,
    ) -> None:
        self._config = config
        self._max_length = max_length
        self._vocab_size = checkpoint.spec.vocab_size
        self._default_reply = int(checkpoint.sampling_defaults.get("max_new_tokens", max_length))
        eos = checkpoint.eos_token_ids | tokenizer_eos
        self.eos = frozenset(token for token in eos if token < checkpoint.spec.vocab_size)
        self._pooler = checkpoint.pooler
        self._is_encoder = checkpoint.spec.encoder
        self._arrivals = itertools.count()
        self._seeds = random.Random(config.seed)

    def begin(self, request: Request | PoolingRequest) -> Handover:
        """Refuse what cannot be served, and settle all that is left to chance."""
        request.check(self._vocab_size, self._max_length)
        if isinstance(request, PoolingRequest):
            return Handover(self._max_length)
        _check_stop_tokens(request, self._stop_tokens(request))
        unseeded = request.prompts if request.seed is None else ()
        return Handover(self._max_length, [self._seeds.getrandbits(63) for _ in unseeded])

    def _noise_key(self, seed: int, choice: int) -> int:
        """The token whose id is a key's high half would get the largest noise at every position."""
        key = xxh3_64_intdigest(b"%d %d" % (seed, choice))
        return key if key >> 32 >= self._vocab_size else key | 1 << 63

    def max_length(self, request: Request, prompt: list[int], handover: Handover) -> int:
        reply = request.max_tokens
        if reply is None:
            reply = max(self._default_reply, request.sampling.min_tokens)
        return min(len(prompt) + reply, handover.max_length)

    def make(
        self, request: Request, adapter: Adapter | None, handover: Handover
    ) -> list[list[Sequence]]:
        """For each prompt, its choices. They run in order, so all but the first find it cached."""
        stop_tokens, families = self._stop_tokens(request), []
        sampling = _sampling(request, stop_tokens)
        unscored = replace(sampling, prompt_logprobs=None)
        for at, prompt in enumerate(request.prompts):
            seed = handover.seeds[at] if request.seed is None else request.seed
            tokens, cache_key = array("i", prompt), self._cache_key(request.cache_salt, adapter)
            replies = handover.replies[at * request.n : (at + 1) * request.n]
            ended = {choice for choice, reply in enumerate(replies) if reply is None}
            first = min(set(range(request.n)) - ended, default=0)
            family = [
                Sequence(
                    tokens=tokens[:],
                    max_length=self.max_length(request, prompt, handover),
                    order=self._order(request.priority),
                    sampling=sampling if choice == first else unscored,
                    noise_key=self._noise_key(seed, choice),
                    stop_tokens=stop_tokens,
                    cache_key=cache_key,
                    reads_cache=choice != first or sampling.prompt_logprobs is None,
                    may_be_reused=self._config.enable_prefix_caching or request.n > 1,
                    matcher=request.new_matcher(),
                    images=request.images,
                    adapter=adapter.id if adapter else None,
                    finish_reason="stop" if choice in ended else None,
                )
                for choice in range(request.n)
            ]
            for sequence in family[first + 1 :]:
                sequence.parent = family[first]
            families.append(family)
        return families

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

    def _stop_tokens(self, request: Request) -> frozenset[int]:
        endless = request.ignore_eos and request.grammar is None  # after which only EOS can come
        return request.stop_token_ids | (frozenset() if endless else self.eos)

    def _order(self, priority: int) -> tuple[int, int]:
        return priority if self._config.scheduling_policy == "priority" else 0, next(self._arrivals)

    def _cache_key(self, salt: str, adapter: Adapter | None) -> bytes:
        if not self._config.enable_prefix_caching:  # so only one prompt's choices share it
            return b"%d" % next(self._arrivals)
        return f"{adapter.identity if adapter else ''} {salt}".encode()


def _sampling(request: Request, stop_tokens: frozenset[int]) -> SamplingParams:
    sampling, allowed = request.sampling, request.allowed_token_ids
    if allowed:
        bits = np.packbits(np.bincount(list(allowed)) > 0, bitorder="little")
        sampling = replace(sampling, allowed_bits=bits.tobytes())
    return replace(sampling, stop_tokens=tuple(stop_tokens)) if sampling.min_tokens else sampling


def _check_stop_tokens(request: Request, stop_tokens: frozenset[int]) -> None:
    banned = stop_tokens if request.sampling.min_tokens else frozenset()
    if request.allowed_token_ids and banned.issuperset(request.allowed_token_ids):
        raise RequestError(
            "`min_tokens` cannot be met: every one of `allowed_token_ids` ends the reply.",
            "min_tokens",
        )
    if len(request.sampling.biases) + len(banned) > MAX_BIASES:
        raise RequestError(f"`logit_bias` and stop tokens come to over {MAX_BIASES}.", "logit_bias")
