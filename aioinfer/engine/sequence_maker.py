"""Turns a request into sequences, applying the server's and the checkpoint's defaults."""

import itertools
import random
from array import array

import numpy as np
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from aioinfer.config.model import ModelConfig
from aioinfer.engine.lora import Adapter
from aioinfer.engine.queues import FLEX_PRIORITY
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
        self._default_max_tokens = int(
            checkpoint.sampling_defaults.get("max_new_tokens", max_length)
        )
        eos = checkpoint.eos_token_ids | tokenizer_eos
        self.eos = frozenset(token for token in eos if token < checkpoint.spec.vocab_size)
        self._pooler = checkpoint.pooler
        self._is_encoder = checkpoint.spec.encoder
        self.encoder_tokens = checkpoint.spec.encoder_tokens
        """The tokens that a request's clip takes beside its prompt, or 0 if it needs no clip."""
        self._arrivals = itertools.count()
        self._seeds = random.Random(config.seed)

    def begin(self, request: Request | PoolingRequest) -> Handover:
        """Validate the request, and pick the seeds that it does not give."""
        if self.encoder_tokens and not (isinstance(request, Request) and request.media):
            raise RequestError(
                "This model only transcribes. Use /v1/audio/transcriptions.", "model"
            )
        request.check(self._vocab_size, self._max_length)
        if isinstance(request, PoolingRequest):
            return Handover(self._max_length)
        _check_stop_tokens(request, self._stop_tokens(request))
        unseeded = request.prompts if request.seed is None else ()
        seeds = request.seeds or [self._seeds.getrandbits(63) for _ in unseeded]
        return Handover(self._max_length, seeds)

    def _noise_key(self, seed: int, choice: int) -> int:
        """Derive a choice's noise key, whose high 32 bits are never a token id.

        The token with that id would get the largest noise at every position.
        """
        key = xxh3_64_intdigest(b"%d %d" % (seed, choice))
        return key if key >> 32 >= self._vocab_size else key | 1 << 63

    def max_length(self, request: Request, prompt: list[int], handover: Handover) -> int:
        max_tokens = request.max_tokens
        if max_tokens is None:
            max_tokens = max(self._default_max_tokens, request.sampling.min_tokens)
        return min(len(prompt) + max_tokens, handover.max_length)

    def make(
        self, request: Request, adapter: Adapter | None, handover: Handover
    ) -> list[list[Sequence]]:
        """Return each prompt's choices. The first computes the prompt, and the rest reuse it."""
        stop_tokens = self._stop_tokens(request)
        by_prompt = []
        sampling = _sampling(request, stop_tokens)
        without_prompt_logprobs = replace(sampling, prompt_logprobs=None)
        for index, prompt in enumerate(request.prompts):
            seed = handover.seeds[index] if request.seed is None else request.seed
            tokens = array("i", prompt)
            cache_key = self._cache_key(request.cache_salt, adapter)
            replies = handover.replies[index * request.n : (index + 1) * request.n]
            ended = {choice for choice, reply in enumerate(replies) if reply is None}
            first = min(set(range(request.n)) - ended, default=0)
            choices = [
                Sequence(
                    tokens=tokens[:],
                    max_length=self.max_length(request, prompt, handover),
                    order=self._order(request),
                    client=request.client,
                    sampling=sampling if choice == first else without_prompt_logprobs,
                    noise_key=self._noise_key(seed, choice),
                    stop_tokens=stop_tokens,
                    cache_key=cache_key,
                    reads_cache=choice != first or sampling.prompt_logprobs is None,
                    may_be_reused=self._config.enable_prefix_caching or request.n > 1,
                    matcher=request.new_matcher(),
                    media=request.media,
                    adapter=adapter.id if adapter else None,
                    finish_reason="stop" if choice in ended else None,
                )
                for choice in range(request.n)
            ]
            for sequence in choices[first + 1 :]:
                sequence.parent = choices[first]
            by_prompt.append(choices)
        return by_prompt

    def make_pooled(self, request: PoolingRequest, adapter: Adapter | None) -> list[Sequence]:
        prompts = [array("i", prompt) for prompt in request.prompts]
        for tokens in prompts:
            while len(tokens) > 1 and tokens[-1] == self._pooler.padding:
                tokens.pop()
        for tokens, start in zip(prompts, request.second_segments, strict=False):
            np.frombuffer(tokens, np.int32)[start:] += SECOND_SEGMENT
        # Queue by length, so that a step has texts of similar length and a CPU pads them less.
        by_length = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        orders = {index: self._order(request) for index in by_length}
        return [
            Sequence(
                tokens=tokens,
                max_length=len(tokens),
                order=orders[index],
                client=request.client,
                cache_key=self._cache_key(request.cache_salt, adapter),
                reads_cache=self._pooler.method == "last" and not self._is_encoder,
                may_be_reused=self._config.enable_prefix_caching,
                may_be_chunked=not self._is_encoder,
                media=request.media[index] if request.media else (),
                adapter=adapter.id if adapter else None,
                pooling=self._pooler.method,
            )
            for index, tokens in enumerate(prompts)
        ]

    def _stop_tokens(self, request: Request) -> frozenset[int]:
        # A finished grammar allows nothing but EOS, so a grammar overrides `ignore_eos`.
        ignores_eos = request.ignore_eos and request.grammar is None
        return request.stop_token_ids | (frozenset() if ignores_eos else self.eos)

    def _order(self, request: Request | PoolingRequest) -> tuple[int, int]:
        priority = request.priority if self._config.scheduling_policy == "priority" else 0
        if request.client.is_flex:
            priority += FLEX_PRIORITY
        return priority, next(self._arrivals)

    def _cache_key(self, salt: str, adapter: Adapter | None) -> bytes:
        if not self._config.enable_prefix_caching:  # only one prompt's choices share this key
            return b"%d" % next(self._arrivals)
        return f"{adapter.identity if adapter else ''} {salt}".encode()


def _sampling(request: Request, stop_tokens: frozenset[int]) -> SamplingParams:
    sampling = request.sampling
    if allowed := request.allowed_token_ids:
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
