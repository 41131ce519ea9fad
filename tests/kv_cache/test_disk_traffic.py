"""Random traffic through all three tiers, with a simulated disk that is slow and often fails.

The simulated device checks every entry that it reads, so a block that was saved too soon, or read
into memory that a transfer still used, fails an assertion.
"""

import asyncio
import random
from unittest.mock import Mock

import pytest

from aioinfer.config.model import ModelConfig
from aioinfer.engine.kv_cache.disk import DiskTier, reader
from aioinfer.errors import UnavailableError
from aioinfer.specs.cache_layout import pages_needed
from aioinfer.specs.disk import (
    DIGEST_BYTES,
    DiskResult,
    EraseBlocks,
    FindBlocks,
    ReadBlocks,
    SaveBlocks,
)
from aioinfer.specs.messages import Limits
from tests.engine.simulation import NAN, POISON, VOCABULARY, Simulation, unscheduled
from tests.engine.test_scheduler import KINDS, SPECULATION, random_groups


class SimulatedDisk:
    """Implements `DiskRanks`. Time passes in turns of the event loop."""

    def __init__(self, device, rng):
        self.files = {}
        self.calls = []
        self._device, self._random = device, rng

    async def open(self, generation):
        self._opened = generation, self._device._host
        return [b"weights"]

    async def transfer(self, transfers):
        device = self._device
        if transfers:
            assert not device.steps
            device._side_stream.append((transfers.number, transfers.stores))
            device._side_stream.append((transfers.number + 1, transfers.loads))
            device._transfer(transfers.pending_transfer_id)
        device._transfer(0)
        finished = device._transferred
        await self._delay()
        return [finished]

    async def run(self, scope, work):
        self.calls.append(work)
        generation, host = self._opened
        if generation != scope.generation and not isinstance(work, EraseBlocks):
            return [DiskResult(is_stale=True)]
        await self._delay()
        if host is not self._device._host and not isinstance(work, EraseBlocks):
            raise UnavailableError("restarted")
        if self._random.random() < 0.03:
            return [DiskResult(problem="Input/output error")]
        match work:
            case FindBlocks():
                flags = [
                    (run.group, run.digests[start : start + DIGEST_BYTES]) in self.files
                    for run in work.runs
                    for start in range(0, len(run.digests), DIGEST_BYTES)
                ]
            case ReadBlocks():
                flags = [self._read(host, record) for record in work.records]
            case SaveBlocks():
                flags = [self._save(host, record) for record in work.records]
            case _:
                self.files.clear()
                flags = [True]
        return [DiskResult(bytes(flags))]

    def _read(self, host, record):
        memory = host.block(record.group, record.host_id)
        memory.clear()
        if self._random.random() < 0.02:  # damaged
            self.files.pop((record.group, record.digest), None)
        memory.update(self.files.get((record.group, record.digest), {0: "garbage"}))
        return (record.group, record.digest) in self.files

    def _save(self, host, record):
        content = dict(host.block(record.group, record.host_id))
        assert content and NAN not in content.values()
        assert self.files.setdefault((record.group, record.digest), content) == content
        return True

    async def _delay(self):
        for _ in range(self._random.choice([1, 1, 3, 30])):
            await asyncio.sleep(0)


@pytest.fixture(autouse=True)
def no_delays(monkeypatch):
    for name in "link.POLL_SECONDS", "writer.POLL_SECONDS", "writer._DELAY", "reader.POLL_SECONDS":
        monkeypatch.setattr(f"aioinfer.engine.kv_cache.disk.{name}", 0)


def add_disk(device, rng):
    config = ModelConfig(kv_offloading_timeout=10**6, tensor_parallel_size=rng.choice([1, 2]))
    disk = SimulatedDisk(device, rng)
    in_flight = device.scheduler.in_flight
    tier = DiskTier(config, b"", disk, device.kv_cache, device.stats, in_flight, device.submit)
    device.scheduler.disk = tier
    if config.world_size == 1:  # the simulation's own results come from a rank that others lag
        tier.on_result = lambda _: DiskTier.on_result(tier, device._transferred)
    return tier, disk


async def play(kinds, seed):
    rng = random.Random(seed)
    sizes = {
        "max_length": 40,
        "block_size": rng.choice([1, 2, 4]),
        "groups": random_groups(kinds, rng),
        "max_num_seqs": 3,
        "max_num_batched_tokens": rng.randint(6, 12),
    }
    pages = pages_needed(Limits(**sizes, blocks=0), 40)
    device = Simulation(
        **sizes,
        blocks=pages + rng.choice([0, 4]),
        host_pages=rng.choice([3, pages, 2 * pages]),
        has_disk=True,
        stages=rng.choice([1, 1, 2]),
        speculation=rng.choice([None, SPECULATION]),
    )
    scheduler = device.scheduler
    tier, _ = add_disk(device, rng)
    stems = [rng.choices(range(VOCABULARY), k=24) for _ in range(5)]
    sequences = []
    for turn in range(20_000):
        action = rng.random() if turn < 500 else 1
        if action < 0.06:
            prompt = rng.choice(stems)[: rng.choice([24, 24, 9])] + rng.choices(range(3), k=3)
            prompt[-1] = POISON if rng.random() < 0.1 else prompt[-1]
            sequences.append(device.add(prompt, rng.randint(1, 9), priority=rng.choice([0, 0, -1])))
        elif action < 0.07 and sequences:
            scheduler.finish(rng.choice(sequences[-3:]), "abort")
        elif action < 0.074:
            rng.choice([device.restart, scheduler.reset_prefix_cache])()
        elif turn >= 500 and not (scheduler.waiting or scheduler.running or device.steps):
            break
        elif rng.random() < 0.6:
            device.advance()
        await asyncio.sleep(0)
    assert await tier.writer.flush(10**6)
    while tier._link._tasks:  # noqa: ASYNC110
        await asyncio.sleep(0)

    assert not scheduler.waiting and not device.pool.usage, seed
    assert not any(x.num_pins for group in device.pool.host._by_id for x in group.values()), seed
    for each in sequences:
        prompt = list(each.tokens[: each.prompt_length])
        if POISON not in prompt:
            assert each not in device.failed, seed
            length = len(each.tokens) if each.finish_reason == "abort" else each.max_length
            assert list(each.tokens) == unscheduled(prompt, 0, length, ()), seed
    return device.stats.disk_read_blocks


@pytest.mark.asyncio
@pytest.mark.parametrize("kinds", [*KINDS, "state"])
async def test_no_hit_is_wrong_and_nothing_stays_pinned(kinds, monkeypatch, caplog):
    monkeypatch.setattr(reader, "_TOKENS_PER_READ", 4)
    monkeypatch.setattr(reader, "_BLOCKS_PER_FIND", 16)
    assert sum([await play(kinds, seed) for seed in range(12)]) > 25
    assert "Unforeseen" not in caplog.text and "Exception in callback" not in caplog.text


@pytest.mark.asyncio
async def test_a_block_is_not_saved_before_its_step_is_known_to_be_finite(caplog):
    device = Simulation(host_pages=16, has_disk=True)
    tier, disk = add_disk(device, random.Random(0))
    poisoned = device.add([1] * 8 + [POISON], 1, reads_cache=False)
    steps = [device.scheduler.schedule()]
    device.scheduler.finish(poisoned, "abort")
    device.add([2], 1)
    steps.append(device.scheduler.schedule())
    assert steps[1].transfers.stores

    results = [device._run(step) for step in steps]
    device._transfer(steps[1].transfers.number + 1)
    for _ in range(200):  # the copies have ended, and the results are still on their way
        await asyncio.sleep(0)
    for result in results:
        device.scheduler.confirm(result)
    assert await tier.writer.flush(10**6)
    assert not disk.files and "Unforeseen" not in caplog.text


@pytest.mark.asyncio
async def test_blocks_that_the_disk_lacks_outlast_those_that_it_has():
    device = Simulation(blocks=12, host_pages=20, has_disk=True)
    tier, disk = add_disk(device, Mock(choice=lambda choices: choices[0], random=lambda: 1))

    def send(token, length):
        device.add([token] * length, 1, reads_cache=False)
        device.finish()

    for length in 30, 45:  # a conversation that returns, and so is protected
        send(0, length)
    assert await tier.writer.flush(10**6)
    for token, length in (1, 29), (2, 29), (3, 45):  # the writer gets no turn meanwhile
        send(token, length)
    assert await tier.writer.flush(10**6)
    assert len(disk.files) == 11 + 7 + 7 + 11


@pytest.mark.asyncio
async def test_many_long_prompts_make_no_call_large_enough_to_be_late(monkeypatch):
    monkeypatch.setattr(reader, "_TOKENS_PER_READ", 8)
    monkeypatch.setattr(reader, "_BLOCKS_PER_FIND", 4)
    device = Simulation(block_size=4, blocks=64, host_pages=128, has_disk=True)
    tier, disk = add_disk(device, Mock(choice=lambda choices: choices[0], random=lambda: 1))

    async def send(*prompts):
        sequences = [device.add(prompt, 1) for prompt in prompts]
        while not all(each.finish_reason for each in sequences):
            device.advance()
            await asyncio.sleep(0)
        assert await tier.writer.flush(10**6)
        return [each.cached_tokens for each in sequences]

    prompts = [[token] * 45 for token in range(3)]
    assert await send(*prompts) == [0, 0, 0]
    assert sum(isinstance(work, FindBlocks) for work in disk.calls) == 3  # each ends at its miss
    device.restart()
    assert await send(*prompts[:2], prompts[2][:26] + [3] * 19) == [44, 44, 24]
    finds = [work.runs for work in disk.calls if isinstance(work, FindBlocks)]
    assert max(sum(len(run.digests) for run in runs) for runs in finds) == 4 * DIGEST_BYTES
    assert max(len(work.records) for work in disk.calls if isinstance(work, ReadBlocks)) == 2
