"""Counts what one request takes from the engine, and holds the request to its key's limits."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from aioinfer.engine.meter import METER
from aioinfer.engine.request import Delta
from aioinfer.errors import OverloadedError
from aioinfer.http.core.keys import Key, ModelUsage
from aioinfer.text.events import Text


class RequestMeter:
    """Implements the engine's `Meter`. `key` is None if the server has no API keys."""

    def __init__(self) -> None:
        self.key: Key | None = None
        self.model_name: str | None = None
        """The model or adapter, once the engine has taken the request."""
        self.finish_reasons: Counter[str] = Counter()
        self.first_content_at = 0.0
        """When the first text that is neither reasoning nor a tool call was read."""
        self.exceeded_limit: str | None = None
        self._usage: ModelUsage | None = None
        self._retry_after = 0

    @contextmanager
    def measure(self) -> Iterator[None]:
        """Meter the engine's work in this task, and count the request as one of its key's."""
        METER.set(self)
        if (key := self.key) is None:
            yield
            return
        limit = key.entry.max_concurrent_requests
        if limit is not None and key.num_requests >= limit:
            self.exceeded_limit = "max-concurrent-requests"
            raise OverloadedError(
                f"This API key may have {limit} requests at once, and has {key.num_requests} under "
                "way. Try again when one has ended."
            )
        key.num_requests += 1
        try:
            yield
        finally:
            key.num_requests -= 1

    def require_tokens(self, num_tokens: int | None = None) -> None:
        """Refuse a prompt of that size, or one of any size if the key has no token left."""
        if self.key is None or (bucket := self.key.bucket) is None:
            return
        if seconds := bucket.seconds_until(num_tokens or 1):
            self.exceeded_limit = "tokens-per-minute"
            self._retry_after = math.ceil(seconds)
            prompt = f", and the prompt has {num_tokens:,}" if num_tokens else ""
            raise OverloadedError(
                f"This API key may use {bucket.capacity:,} tokens a minute. It has "
                f"{bucket.remaining:,} left{prompt}. Try again in {self._retry_after} s."
            )

    def on_prompts(self, model_name: str, num_tokens: int) -> None:
        """A request that queues prompts several times, as long audio does, is checked only once."""
        is_first = self.model_name is None
        self.model_name = model_name
        if (key := self.key) is None:
            return
        if is_first:
            self.require_tokens(num_tokens)
        if key.bucket is not None:
            key.bucket.spend(num_tokens)
        self._usage = key.usage[model_name]
        self._usage.requests += is_first
        self._usage.prompt_tokens += num_tokens

    def on_deltas(self, deltas: list[Delta]) -> None:
        num_tokens = 0
        for delta in deltas:
            num_tokens += len(delta.tokens)
            if delta.finish_reason:
                self.finish_reasons["tool_calls" if delta.called else delta.finish_reason] += 1
            if not self.first_content_at and any(isinstance(part, Text) for part in delta.parts):
                self.first_content_at = time.monotonic()
        if self.key is not None and self._usage is not None:
            self._usage.generation_tokens += num_tokens
            if self.key.bucket is not None:
                self.key.bucket.spend(num_tokens)

    def on_cached(self, num_tokens: int) -> None:
        if self._usage is not None:
            self._usage.cached_tokens += num_tokens

    def headers(self) -> dict[str, str]:
        """OpenAI's headers about a key's tokens, by which clients and gateways pace themselves."""
        if self.key is None or (bucket := self.key.bucket) is None:
            return {}
        headers = {
            "X-RateLimit-Limit-Tokens": str(bucket.capacity),
            "X-RateLimit-Remaining-Tokens": str(bucket.remaining),
            "X-RateLimit-Reset-Tokens": f"{math.ceil(bucket.seconds_until(bucket.capacity))}s",
        }
        if self._retry_after:
            headers["Retry-After"] = str(self._retry_after)
        return headers
