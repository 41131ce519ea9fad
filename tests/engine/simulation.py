"""A device that computes nothing, but knows what every slot of the KV cache holds."""

import zlib
from array import array
from collections import deque

from aioinfer.engine.blocks import BlockPool
from aioinfer.engine.scheduler import Scheduler
from aioinfer.engine.sequence import Sequence
from aioinfer.engine.stats import Stats
from aioinfer.messages import Limits, StepResult

VOCABULARY = 3  # so that prefixes coincide all the time


def next_token(tokens, key):
    return zlib.crc32(bytes([key, *tokens])) % VOCABULARY


def vector_of(tokens):
    return zlib.crc32(bytes(tokens)).to_bytes(4)


def unscheduled(prompt, key, max_length, stop_tokens):
    tokens = list(prompt)
    while len(tokens) < max_length:
        tokens.append(next_token(tokens, key))
        if tokens[-1] in stop_tokens:
            break
    return tokens


class Simulation:
    """Steps run late, when their result is asked for. A key's low bit and its adapter are
    its cache key."""

    def __init__(self, **sizes):
        defaults = {"max_rows": 4, "max_step_tokens": 16, "block_size": 4, "blocks": 16}
        self.limits = limits = Limits(max_length=1000, **defaults | sizes)
        self.pool = BlockPool(limits.blocks, limits.block_size)
        self.stats = Stats()
        self.scheduler = Scheduler(limits, self.pool, self._store, self.stats)
        self.arena_is_full = False
        self.steps = deque()
        self.computed_tokens = 0
        self._arrivals = 0
        self._prompts = []
        self._rows = {}
        self._slots = {}
        self._adapters = {-1: None}

    def add(self, prompt, new_tokens, key=0, priority=0, adapter=None, **options):
        self._arrivals += 1
        sequence = Sequence(
            tokens=array("i", prompt),
            max_length=len(prompt) + new_tokens,
            order=(priority, self._arrivals),
            noise_key=key,
            cache_key=bytes([key % 2, adapter or 0]),
            adapter=adapter,
            **options,
        )
        self.scheduler.add(sequence)
        return sequence

    def submit(self):
        while len(self.steps) < max(2, self.limits.stages) and (step := self.scheduler.schedule()):
            self.steps.append(step)

    def advance(self):
        self.submit()
        if self.steps:
            self.scheduler.confirm(self._run(self.steps.popleft()))

    def finish(self):
        self.arena_is_full = False
        for _ in range(20_000):
            self.submit()
            if not self.steps:
                assert not self.scheduler.waiting and not self.scheduler.running
                assert self.pool.free == self.limits.blocks and not self.scheduler.waiting_tokens
                return
            self.advance()
        raise AssertionError("no end in sight")

    def _store(self, tokens):
        if self.arena_is_full:
            return None
        self._prompts.append(list(tokens))
        return len(self._prompts) - 1

    def _run(self, step):
        self._adapters |= step.swaps
        assert max(self._adapters) < self.limits.adapter_slots
        for each in step.admitted:
            tokens = dict(enumerate(self._prompts[each.prompt][: each.length]))
            self._rows[each.row] = _Row(tokens, each, self._adapters)
        for row, index, block in _triples(step.new_blocks):
            assert 0 <= block < self.limits.blocks
            self._rows[row].blocks[index] = block
        for row, position, token in _triples(step.new_tokens):
            self._rows[row].tokens[position] = token
        rewinds = array("i", step.rewinds)
        for row, length in zip(rewinds[::2], rewinds[1::2], strict=True):
            self._rows[row].computed = length

        numbers, counts = array("i", step.rows), array("i", step.counts)
        assert len(set(numbers)) == len(numbers) and max(numbers) < self.limits.max_rows
        assert min(counts) > 0 and sum(counts) <= self.limits.max_step_tokens
        rows = [self._rows[number] for number in numbers]
        for row, count in zip(rows, counts, strict=True):  # as in a layer: write all, then read
            for position in range(row.computed, row.computed + count):
                self._slots[self._slot(row, position)] = row.content(position)
            row.computed += count
            self.computed_tokens += count
        for row in rows:
            for position in range(row.computed):
                assert self._slots[self._slot(row, position)] == row.content(position)

        drawn, rejected, drafts = [], [], []
        for number, row in enumerate(rows[: step.sampled]):
            tried = counts[number] - 1 if number < step.decodes else 0
            assert step.drafting or not tried
            own = [row.tokens[at] for at in range(row.computed)]
            tokens = [row.next_token(own[: len(own) - tried])]
            while len(tokens) <= tried and tokens[-1] == own[len(tokens) - 1 - tried]:
                tokens.append(row.next_token(own[: len(own) - tried + len(tokens)]))
            rejected.append(tried + 1 - len(tokens))
            ahead = [*own[: row.computed - rejected[-1]], tokens[-1]]
            for _ in range(3):  # drafts, of which every third is a guess
                ahead.append(row.next_token(ahead) if len(ahead) % 3 else 0)
            if self.limits.stages == 1:  # otherwise the first stage has to be told
                row.tokens = dict(enumerate(ahead))
                row.computed -= rejected[-1]
            drawn.append(tokens)
            drafts.append(ahead[-3:])
        pooled = [n for n, row in enumerate(rows) if row.pools and row.computed == len(row.tokens)]
        assert all(n >= step.sampled for n in pooled)
        vectors = b"".join(vector_of(rows[n].tokens.values()) for n in pooled)
        return StepResult(drawn, [], pooled, vectors, *(rejected, drafts) * step.drafting)

    def _slot(self, row, position):
        index, offset = divmod(position, self.limits.block_size)
        return row.blocks[index], offset


class _Row:
    def __init__(self, tokens, admission, adapters):
        self.tokens, self.computed, self.key = tokens, admission.cached, admission.noise_key
        self.blocks, self.pools = {}, bool(admission.pooling)
        self._slot, self._adapters = admission.adapter_slot, adapters

    @property
    def adapter(self):
        return self._adapters[self._slot]

    def next_token(self, tokens):
        return next_token(tokens, self.key + 4 * (self.adapter or 0))

    def content(self, position):
        return self.key % 2, self.adapter, [self.tokens[at] for at in range(position + 1)]


def _triples(packed):
    values = iter(array("i", packed))
    return zip(values, values, values, strict=True)
