"""A device that computes nothing, but knows what every page of every kind of cache holds."""

import random
import zlib
from array import array
from collections import deque

from aioinfer.engine.kv_cache.manager import KVCacheManager
from aioinfer.engine.scheduler import Scheduler
from aioinfer.engine.sequence import Sequence
from aioinfer.engine.stats import Stats
from aioinfer.specs.messages import MAX_STATES, EncoderWork, Limits, StepResult
from tests.engine.simulated_images import NAN_FEATURE, SimulatedTower, features_of

VOCABULARY = 3  # so that prefixes coincide all the time
POISON = 9  # a token whose embedding is NaN
NAN = "NaN"


def next_token(tokens, key):
    return zlib.crc32(bytes([key, *tokens])) % VOCABULARY


def vector_of(tokens):
    return zlib.crc32(bytes(tokens)).to_bytes(4)


def inputs_of(sequence):
    """Its tokens as the model reads them, with features in the place of its images' tokens."""
    features = features_of(sequence.media)
    return [features.get(position, token) for position, token in enumerate(sequence.tokens)]


def is_poisoned(inputs):
    return POISON in inputs or NAN_FEATURE in inputs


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

    def __init__(self, pace=None, wrong_draft=0, **sizes):
        defaults = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "block_size": 4, "blocks": 16}
        self.limits = limits = Limits(**{"max_length": 1000} | defaults | sizes)
        self.kv_cache = KVCacheManager(limits)
        self.pool = self.kv_cache.pool
        self.stats = Stats()
        self.scheduler = Scheduler(limits, self.kv_cache, self._store, self.stats, pace)
        self.arena_is_full = False
        self.steps = deque()
        self.computed_tokens = self.copies = 0
        self.failed = []
        self.nan_readers = 0
        self._wrong_draft = wrong_draft
        self._sequences = {}  # by the id of their tokens
        self._vision_encoder = SimulatedTower()
        self._arrivals = 0
        self._prompts = []
        self._rows = {}
        self._memory = _Memory(limits)
        self._adapters = {-1: None}
        self._host, self._side_stream = _Memory(limits, limits.host_pages), deque()
        self._transferred, self._lateness = 0, random.Random(0)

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
        self._sequences[id(sequence.tokens)] = sequence
        self.scheduler.add(sequence)
        return sequence

    @property
    def held_pages(self):
        tables = [table for each in self.scheduler.running for table in self.kv_cache._tables[each]]
        blocks = {(x.group, x.id) for table in tables for x in table.blocks.values()}
        return sum(1 / self.limits.groups[group].blocks_per_page for group, _ in blocks)

    def submit(self):
        while len(self.steps) < max(2, self.limits.stages) and (step := self.scheduler.schedule()):
            self.steps.append(step)

    def advance(self):
        self.submit()
        if self.steps:
            self.failed += self.scheduler.confirm(self._run(self.steps.popleft()))

    def restart(self):
        """The device loses everything, its steps too. Return the sequences that are blamed."""
        self.steps.clear()
        self._vision_encoder = SimulatedTower()
        self._rows, self._memory = {}, _Memory(self.limits)
        self._adapters = {-1: None}
        self._host, self._side_stream = _Memory(self.limits, self.limits.host_pages), deque()
        return self.scheduler.restart()

    def finish(self):
        self.arena_is_full = False
        for _ in range(20_000):
            self.submit()
            if not self.steps:
                assert not self.scheduler.waiting and not self.scheduler.running
                assert not self.pool.usage and not self.scheduler.waiting.num_prompt_tokens
                return
            self.advance()
        raise AssertionError("no end in sight")

    def _store(self, tokens):
        if self.arena_is_full:
            return None
        sequence = self._sequences.get(id(tokens))  # or they are pixels
        self._prompts.append(inputs_of(sequence) if sequence else tokens.tobytes())
        return len(self._prompts) - 1

    def _run(self, step):
        self._adapters |= step.swaps
        assert max(self._adapters) < self.limits.adapter_slots
        if transfers := step.transfers:
            self._side_stream.append((transfers.number, transfers.stores))
            self._transfer(transfers.pending_transfer_id)
        for group, source, target in _triples(step.copies):
            self._memory.copy(group, source, target)
            self.copies += 1
        if transfers:
            self._side_stream.append((transfers.number + 1, transfers.loads))
            self._transfer(transfers.pending_transfer_id)
        for each in step.admitted:
            tokens = dict(enumerate(self._prompts[each.prompt][: each.length]))
            self._rows[each.row] = _Row(tokens, each, self._adapters)
        for row, column, block in _triples(step.new_blocks):
            self._rows[row].blocks[divmod(column, self.limits.table_columns)] = block
        for row, position, token in _triples(step.new_tokens):
            self._rows[row].tokens[position] = token
        rewinds = array("i", step.rewinds)
        for row, length in zip(rewinds[::2], rewinds[1::2], strict=True):
            self._rows[row].computed = length

        numbers, counts = array("i", step.rows), array("i", step.counts)
        assert len(set(numbers)) == len(numbers) and all(
            x < self.limits.max_num_seqs for x in numbers
        )
        assert all(counts) and sum(counts) <= self.limits.max_num_batched_tokens
        rows = [self._rows[number] for number in numbers]
        chunks = [row.chunk(count) for row, count in zip(rows, counts, strict=True)]
        by_row = dict(zip(numbers, chunks, strict=True))
        self._vision_encoder.run(step.media or EncoderWork(), self._prompts, by_row)
        for row, chunk in zip(rows, chunks, strict=True):
            row.is_nan = is_poisoned(chunk)
        sources = [row.is_nan for row in rows]
        for index, group in enumerate(self.limits.groups):
            if group.recurrent:
                self._recur(index, rows, counts, step.decodes)
            else:
                self._attend(index, group.window or self.limits.max_length, rows, counts)
        for row, chunk in zip(rows, chunks, strict=True):
            row.computed += len(chunk)
            row.summed += chunk
            self.computed_tokens += len(chunk)

        drawn, rejected, drafts, aheads = [], [], [], {}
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
                ahead.append(row.next_token(ahead) if len(ahead) % 3 else self._wrong_draft)
            if self.limits.stages == 1:  # otherwise the first stage has to be told
                row.tokens = dict(enumerate(ahead))
                row.computed -= rejected[-1]
            drawn.append([(token + row.is_nan) % VOCABULARY for token in tokens])
            drafts.append(ahead[-3:])
            aheads[row] = ahead
        if self.limits.speculation and self.limits.speculation.drafter:
            drafts = self._run_draft_model(step.draft_plan, rows[: step.sampled], aheads)
        pooled = [n for n, row in enumerate(rows) if row.pools and row.computed == len(row.tokens)]
        assert all(n >= step.sampled for n in pooled)
        vectors = b"".join(rows[n].vector() for n in pooled)
        result = StepResult(drawn, [], pooled, vectors, *(rejected, drafts) * step.drafting)
        for number, (row, is_source) in enumerate(zip(rows, sources, strict=True)):
            self.nan_readers += row.is_nan and not is_source
            # With sparse attention, a row that has read NaN may be wrong and yet finite.
            if is_source or (row.is_nan and self._lateness.random() < 0.5):
                result.non_finite.append(number)
        self._transfer(0)
        lags = self._side_stream and self._lateness.random() < 0.2  # behind the rank that reports
        result.transferred = self._side_stream[-1][0] if lags else self._transferred
        return result

    def _run_draft_model(self, plan, sampled, aheads):
        """Its entries lie beside the first group's. An `ahead` is a row's tokens and 3 drafts."""

        def entry(row, position):
            column, offset = divmod(position, self.limits.block_size)
            tokens = aheads.get(row) or [row.tokens[at] for at in range(position + 1)]
            content = row.key % 2, row.adapter, tokens[: position + 1]
            return self._memory.block(0, row.blocks[0, column]), ("draft", offset), content

        def write(row, positions):
            for position in positions:
                block, place, content = entry(row, position)
                block[place] = content

        drafts, ends = [[] for _ in sampled], []
        for number, start, count in _triples(plan.reads if plan else b""):
            row = self._rows[number]
            start = len(aheads[row]) - 5 if start < 0 else start
            write(row, range(start, start + count))
            ends.append((row, start + count))
        assert not ends or sum(array("i", plan.reads)[2::3]) <= self.limits.max_num_batched_tokens
        for row, end in ends:
            for block, place, content in (entry(row, position) for position in range(end)):
                assert block.get(place) == content
        for index, (row, end) in zip(plan.sequences if plan else (), ends, strict=False):
            assert row is sampled[index] and end == len(aheads[row]) - 3
            write(row, range(end, end + plan.tokens - 1))
            drafts[index] = aheads[row][end : end + plan.tokens]
        return drafts

    def _transfer(self, awaited):
        """At any time, but in order, and no later than they are waited for."""
        queue = self._side_stream
        while queue and (queue[0][0] <= awaited or self._lateness.random() < 0.1):
            self._transferred, packed = queue.popleft()
            entries = list(_triples(packed))
            for group, block, place in self._lateness.sample(entries, len(entries)):
                source, target = self._memory.block(group, block), self._host.block(group, place)
                if self._transferred % 2:
                    source, target = target, source
                target.clear()
                target.update(source)

    def _attend(self, group, window, rows, counts):
        """As in a layer: write all, then read. NaN anywhere in a chunk spoils all of it."""

        def entry(row, position):
            column, offset = divmod(position, self.limits.block_size)
            return self._memory.block(group, row.blocks[group, column]), offset

        spoiled = None
        while spoiled != (spoiled := [row.is_nan for row in rows]):  # as from layer to layer
            for row, count in zip(rows, counts, strict=True):
                for position in range(row.computed, row.computed + count):
                    block, offset = entry(row, position)
                    block[offset] = NAN if row.is_nan else row.content(position)
            for row, count in zip(rows, counts, strict=True):
                for position in range(max(0, row.computed - window + 1), row.computed + count):
                    block, offset = entry(row, position)
                    row.read(block.get(offset), position)

    def _recur(self, group, rows, counts, decodes):
        """As in a kernel, where rows run in any order: none may touch what another writes."""
        size, reads, writes = self.limits.block_size, [], {}

        def slot(row, tokens):
            if tokens % size == 0 and (group, tokens // size - 1) in row.blocks:
                return row.blocks[group, tokens // size - 1]
            return row.blocks[group, self.limits.first_state_column + tokens - row.first_state_end]

        for number, (row, count) in enumerate(zip(rows, counts, strict=True)):
            if row.computed:
                reads.append((start := slot(row, row.computed), row))
                row.read(self._memory.block(group, start).get("state"), row.computed - 1)
            row.first_state_end = row.computed + (1 if number < decodes else count)
            assert row.computed + count - row.first_state_end < MAX_STATES
            for tokens in range(row.first_state_end, row.computed + count + 1):
                assert slot(row, tokens) not in writes
                writes[slot(row, tokens)] = row, NAN if row.is_nan else row.content(tokens - 1)
        assert all(writes[start][0] is row for start, row in reads if start in writes)
        for target, (_, state) in writes.items():
            self._memory.block(group, target)["state"] = state


class _Memory:
    """Groups lay pages out differently, so one that touches another's page ruins all of it."""

    def __init__(self, limits, size=None):
        self._limits, self._pages, self._size = limits, {}, size or limits.blocks

    def block(self, group, id):
        page, place = divmod(id, self._limits.groups[group].blocks_per_page)
        assert 0 <= page < self._size
        if self._pages.get(page, [None])[0] != group:
            self._pages[page] = group, {}
        return self._pages[page][1].setdefault(place, {})

    def copy(self, group, source, target):
        contents = dict(self.block(group, source))
        self.block(group, target).clear()
        self.block(group, target).update(contents)


class _Row:
    def __init__(self, tokens, admission, adapters):
        self.tokens, self.computed, self.key = tokens, admission.cached, admission.noise_key
        self.blocks, self.pools = {}, admission.pooling
        self.is_nan = False
        self.summed = []  # what it has computed itself
        self.first_state_end = None
        self._slot, self._adapters = admission.adapter_slot, adapters

    @property
    def adapter(self):
        return self._adapters[self._slot]

    def chunk(self, count):
        return [self.tokens[at] for at in range(self.computed, self.computed + count)]

    def read(self, entry, position):
        assert entry in (NAN, self.content(position))
        self.is_nan |= entry == NAN

    def vector(self):
        if self.is_nan:
            return bytes(4)
        return vector_of(self.tokens.values() if self.pools == "last" else self.summed)

    def next_token(self, tokens):
        return next_token(tokens, self.key + 4 * (self.adapter or 0))

    def content(self, position):
        return self.key % 2, self.adapter, bytes(map(self.tokens.get, range(position + 1)))


def _triples(packed):
    values = iter(array("i", packed))
    return zip(values, values, values, strict=True)
