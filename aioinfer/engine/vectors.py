"""Embedding, classification and scoring: runs pooling requests, and turns vectors into results."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aioinfer.checkpoint.pooling import Dense, Floats
from aioinfer.engine.client import EngineClient
from aioinfer.engine.pooling_prompts import PoolingParams, PoolingPrompter, Text
from aioinfer.engine.request import PoolingRequest
from aioinfer.errors import RequestError
from aioinfer.loader import Checkpoint
from aioinfer.multimodal.prompts import ChatPrompter, Prompt
from aioinfer.text.prompts import Prompter
from aioinfer.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class PoolingResult:
    values: Floats
    """A vector, the scores of all labels, or one score, for each input."""
    prompts: list[list[int]]
    """The token ids that were computed. A cosine has two prompts, and the queries come first."""

    @property
    def num_tokens(self) -> int:
        return sum(map(len, self.prompts))


class Vectors:
    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        prompter: Prompter,
        engine: EngineClient,
        answers: Dense | None,
        chats: ChatPrompter,
    ) -> None:
        self.answers = answers
        """Maps a causal reranker's last hidden state to its score for a pair."""
        self._spec = checkpoint.spec
        self._pooler = checkpoint.pooler
        self._prompter = PoolingPrompter(checkpoint, tokenizer, prompter, chats, engine.adapters)
        self._engine = engine

    async def embed(
        self, inputs: list[Any], params: PoolingParams, dimensions: int | None = None
    ) -> PoolingResult:
        dense = self._pooler.dense
        if (dimensions or 0) > (size := len(dense[-1].weight) if dense else self._spec.hidden_size):
            raise RequestError(f"`dimensions` is over this model's {size}.", "dimensions")
        prompts = await self._prompter.for_inputs(inputs, params)
        vectors, tokens = await self._pool(prompts, [], params)
        vectors = np.ascontiguousarray(vectors[:, :dimensions])
        normalize = self._pooler.normalize if params.activate is None else params.activate
        return PoolingResult(_normalized(vectors) if normalize else vectors, tokens)

    async def classify(self, inputs: list[Any], params: PoolingParams) -> PoolingResult:
        prompts = await self._prompter.for_inputs(inputs, params)
        logits, tokens = await self._pool(prompts, [], params)
        return PoolingResult(self._activated(logits, params), tokens)

    async def score(
        self, queries: Sequence[Text], texts: Sequence[Text], params: PoolingParams
    ) -> PoolingResult:
        """Score texts against one query, or one query each. An embedding model gives cosines."""
        prompts, segments = await self._prompter.for_pairs(queries, texts, params)
        pooled, tokens = await self._pool(prompts, segments, params)
        if self._spec.head is None:
            left, right = np.split(_normalized(pooled), [len(queries)])
            return PoolingResult((left * right).sum(1), tokens)
        logits = pooled if self.answers is None else self.answers(pooled)
        return PoolingResult(self._activated(logits, params)[:, 0], tokens)

    async def _pool(
        self, prompts: list[Prompt], segments: list[int], params: PoolingParams
    ) -> tuple[Floats, list[list[int]]]:
        request = PoolingRequest(
            prompts=[prompt.tokens for prompt in prompts],
            media=[prompt.media for prompt in prompts],
            second_segments=segments,
            adapter=params.adapter,
            priority=params.priority,
            cache_salt=params.cache_salt,
            prompt_field=params.field,
        )
        vectors = await self._engine.embed(request)
        for layer in self._pooler.dense:
            vectors = await asyncio.to_thread(layer, vectors)
        return vectors, request.prompts

    def _activated(self, logits: Floats, params: PoolingParams) -> Floats:
        if params.activate is False or self._pooler.activation == "identity":
            return logits
        if self._pooler.activation == "sigmoid":
            totals = np.logaddexp(logits, np.float32(0))
        else:
            totals = np.logaddexp.reduce(logits, 1, keepdims=True)
        scores: Floats = np.exp(logits - totals)
        return scores


def _normalized(vectors: Floats) -> Floats:
    units: Floats = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return units
