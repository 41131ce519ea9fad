"""Admits requests, and keeps the ranks supplied with steps."""

import asyncio
import itertools
import random
import secrets
from array import array

from xxhash import xxh3_64_intdigest

from aioinfer.engine.blocks import BlockPool
from aioinfer.engine.choice import Choice
from aioinfer.engine.delivery import Delivery
from aioinfer.engine.generation import Generation
from aioinfer.engine.request import Request
from aioinfer.engine.scheduler import Scheduler
from aioinfer.engine.sequence import Sequence
from aioinfer.errors import AioinferError
from aioinfer.messages import Limits, Ranks, StepResult
from aioinfer.text.tokenizer import Tokenizer

_LAUNCH_WAIT = 0.005  # seconds that delivery waits, at most, for a GPU's next launch


class Engine:
    """Lives on the event loop, and never waits there."""

    def __init__(
        self,
        ranks: Ranks,
        limits: Limits,
        tokenizer: Tokenizer,
        *,
        vocab_size: int,
        eos_tokens: frozenset[int],
        on_gpu: bool,
    ) -> None:
        self.limits = limits
        self.vocab_size = vocab_size
        self.pool = BlockPool(limits.blocks, limits.block_size, secrets.randbits(64))
        self.scheduler = Scheduler(limits, self.pool, ranks.store)
        self._ranks = ranks
        self._tokenizer = tokenizer
        self._eos_tokens = eos_tokens
        self._launch_wait = _LAUNCH_WAIT if on_gpu else 0
        self._depth = max(2, limits.stages)  # one step runs while the next is prepared
        self._delivery = Delivery()
        self._generations: set[Generation] = set()
        self._arrivals = itertools.count()
        self._seeds = random.Random()
        self._error: AioinferError | None = None

    def generate(self, request: Request) -> Generation:
        """Queue all of the request, or raise and queue none of it."""
        if self._error:
            raise self._error
        request.check(self.vocab_size, self.limits.max_length)
        generation = Generation(request, self.scheduler, self._delivery, self._generations.remove)
        self._generations.add(generation)
        stop_tokens = request.stop_token_ids | (set() if request.ignore_eos else self._eos_tokens)
        for prompt in request.prompts:
            seed = self._seeds.getrandbits(63) if request.seed is None else request.seed
            tokens = array("i", prompt)
            room = self.limits.max_length - len(prompt)
            # Choices run in order, so all but the first find the prompt in the prefix cache.
            for number in range(request.n):
                sequence = Sequence(
                    tokens=tokens[:],
                    max_length=len(prompt)
                    + (room if request.max_tokens is None else request.max_tokens),
                    order=(request.priority, next(self._arrivals)),
                    sampling=request.sampling,
                    noise_key=xxh3_64_intdigest(b"%d %d" % (seed, number)),
                    stop_tokens=stop_tokens,
                    cache_key=request.cache_salt.encode(),
                    on_tokens=generation.on_tokens,
                )
                generation.add(Choice(len(generation.choices), sequence, request, self._tokenizer))
        # Later in this turn of the loop, so that requests that arrive together share a step.
        asyncio.get_running_loop().call_soon(self._submit_steps)
        return generation

    def fail(self, error: AioinferError) -> None:
        """End every request, present and future, with this error."""
        self._error = error
        for generation in self._generations:
            generation.fail(error)

    def on_launch(self) -> None:
        self._delivery.start()

    def on_result(self, result: StepResult) -> None:
        self.scheduler.confirm(result)
        submitted = self._submit_steps(answer=True)
        self._delivery.start(within=self._launch_wait if submitted else 0)

    def _submit_steps(self, answer: bool = False) -> bool:
        in_flight, submitted = self.scheduler.in_flight, False
        while len(in_flight) < self._depth and (step := self.scheduler.schedule()):
            self._ranks.submit(step)
            submitted = True
        # A rank reports a step once it has launched the next, or has heard that there is none.
        if len(in_flight) == 1 and (submitted or answer):
            self._ranks.submit(None)
        return submitted
