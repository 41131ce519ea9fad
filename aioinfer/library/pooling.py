"""Runs the prompts of one call to `LLM.embed`, `LLM.classify` or `LLM.score`.

Prompts with equal settings go to the engine in chunks, the longest first. A chunk then needs little
padding, and a prompt that is too long ends the call at its start.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import groupby, islice
from typing import Any, Literal

from aioinfer.api.fields import from_python
from aioinfer.api.pooling import EmbeddingRequest
from aioinfer.api.scoring import ScoreRequest
from aioinfer.api.waiting_room import WaitingRoom
from aioinfer.app.assembly import Model
from aioinfer.engine.vectors import PoolingResult
from aioinfer.errors import RequestError
from aioinfer.library.adapters import RequestedAdapters
from aioinfer.library.batching import Batch, run_together
from aioinfer.library.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from aioinfer.library.params import LoRARequest, PoolingParams
from aioinfer.library.prompts import RawPrompt

_CHUNK_PROMPTS = 128


@dataclass(slots=True)
class PoolingJob:
    index: int
    given: Any
    """A prompt, or a pair's document, in the caller's form."""
    params: PoolingParams | None
    lora: LoRARequest | None
    query: Any = None

    @property
    def size(self) -> int:
        given = self.given
        if isinstance(given, Mapping):
            given = given.get("prompt_token_ids", given.get("prompt"))
        return len(given) if hasattr(given, "__len__") else 0


@dataclass
class PoolingRun:
    model: Model
    room: WaitingRoom
    adapters: RequestedAdapters
    batch: Batch[Any]
    task: Literal["embed", "classify", "score"]
    keywords: dict[str, Any]
    """The request fields that the call gives to all of its prompts."""

    async def run(self, jobs: Iterable[PoolingJob]) -> None:
        chunks = self._chunks(sorted(jobs, key=lambda job: -job.size))

        async def work() -> None:
            for chunk in chunks:
                with self.batch.blaming(chunk[0].index):
                    async with self.adapters.holding(chunk[0].lora) as adapter:
                        await self.batch.settle(chunk, partial(self._pool, adapter))

        num_workers = 2 + self.model.engine.limits.max_num_seqs // _CHUNK_PROMPTS
        await run_together(work() for _ in range(num_workers))

    def _chunks(self, jobs: list[PoolingJob]) -> Iterator[list[PoolingJob]]:
        for _, alike in groupby(jobs, self._settings):
            while chunk := list(islice(alike, _CHUNK_PROMPTS)):
                yield chunk

    def _settings(self, job: PoolingJob) -> object:
        """Return all that two jobs must have in common to share a request."""
        with self.batch.blaming(job.index):
            if not isinstance(job.params, PoolingParams | None):
                raise RequestError("`pooling_params` needs PoolingParams.", "pooling_params")
            if self.task == "score":
                return job.params, job.lora
            prompt = RawPrompt.of(job.given)
        alone = job.index if prompt.has_media else None
        return job.params, job.lora, isinstance(prompt.content, str), prompt.cache_salt, alone

    async def _pool(self, adapter: str | None, chunk: list[PoolingJob]) -> None:
        params = chunk[0].params or PoolingParams()
        if params.dimensions is not None and self.task != "embed":
            raise RequestError("`dimensions` can shorten only an embedding.", "dimensions")
        fields = self.keywords | asdict(params) | {"model": adapter}
        compute = self._pairs if self.task == "score" else self._singles
        pooled = await self.room.call(partial(compute, chunk, fields))
        for job, value, tokens in zip(chunk, pooled.values.tolist(), pooled.prompts, strict=True):
            id = self.batch.request_id(job.index)
            output: object
            if self.task == "embed":
                output = EmbeddingRequestOutput(id, EmbeddingOutput(value), tokens)
            elif self.task == "classify":
                output = ClassificationRequestOutput(id, ClassificationOutput(value), tokens)
            else:
                output = ScoringRequestOutput(id, ScoringOutput(value), tokens)
            self.batch.add(job.index, output)

    async def _singles(self, chunk: list[PoolingJob], fields: dict[str, Any]) -> PoolingResult:
        prompts = [RawPrompt.of(job.given) for job in chunk]
        salt = prompts[0].cache_salt or fields.get("cache_salt")
        body = from_python(EmbeddingRequest, fields | {"cache_salt": salt})
        params = body.params(self.model, "prompt")
        inputs: list[Any] = [each.content for each in prompts]
        if prompts[0].has_media:
            inputs = [await prompts[0].with_media(self.model, False, params.media_settings)]
        if self.task == "classify":
            return await self.model.vectors.classify(inputs, params)
        return await self.model.vectors.embed(inputs, params, body.dimensions)

    async def _pairs(self, chunk: list[PoolingJob], fields: dict[str, Any]) -> PoolingResult:
        queries = [job.query for job in chunk]
        if all(query is queries[0] for query in queries):
            queries = queries[:1]
        sides = {"data_1": _texts(queries), "data_2": _texts([job.given for job in chunk])}
        pooled = await from_python(ScoreRequest, fields | sides).score(self.model)
        if len(prompts := pooled.prompts) == len(chunk):
            return pooled
        # An embedding model computed the queries and the documents apart.
        documents = enumerate(prompts[len(queries) :])
        return replace(pooled, prompts=[prompts[at % len(queries)] + x for at, x in documents])


def _texts(sides: Sequence[Any]) -> list[Any]:
    """A side is a text, a `TextPrompt`, or an object whose `content` has parts as a chat's has."""
    return [x["prompt"] if isinstance(x, Mapping) and {*x} == {"prompt"} else x for x in sides]
