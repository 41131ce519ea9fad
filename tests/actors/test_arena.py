import os
import random
from array import array
from collections import deque
from pathlib import Path

import pytest

from aioinfer.actors.arena import ArenaReader, ArenaWriter, create_shared_memory
from aioinfer.engine.kv_cache.manager import KVCacheManager
from aioinfer.engine.scheduler import Scheduler
from aioinfer.engine.sequence import Sequence
from aioinfer.engine.stats import Stats
from aioinfer.specs.messages import Limits, SamplingParams, StepResult

SIZE = 100


@pytest.fixture
def fd():
    fd = create_shared_memory()
    yield fd
    os.close(fd)


def tokens(count, value=1):
    return array("i", range(value, value + count))


def test_it_has_no_name_and_its_pages_are_reserved(fd):
    ArenaWriter(fd, 1 << 16)
    assert not Path(f"/proc/self/fd/{fd}").readlink().exists()
    assert os.fstat(fd).st_blocks * 512 >= 4 << 16


@pytest.mark.parametrize("seed", range(5))
def test_the_ring_never_overwrites_a_prompt_that_a_step_holds(fd, seed):
    writer, reader, draw = ArenaWriter(fd, SIZE), ArenaReader(fd), random.Random(seed)
    steps, stored, refused = deque(), 0, 0
    for _ in range(2000):
        step = []
        for _ in range(draw.randrange(3)):
            prompt = tokens(draw.choice([1, draw.randint(1, 40), SIZE]), draw.getrandbits(30))
            if (id := writer.store(prompt)) is None:
                assert step or any(steps)  # an empty ring takes anything, wherever it stands
                refused += 1
            else:
                step.append((id, prompt.tolist()))
                stored += len(prompt)
        writer.end_step()
        steps.append(step)
        while steps and draw.random() < 0.6:
            for id, prompt in steps.popleft():
                assert reader.read(id, len(prompt)).tolist() == prompt
            writer.release_step()
    assert stored > 100 * SIZE and refused > 100


def test_a_full_arena_makes_requests_wait_and_holds_no_blocks_for_them(fd):
    writer, reader = ArenaWriter(fd, SIZE), ArenaReader(fd)
    limits = Limits(
        max_length=SIZE, max_num_seqs=8, max_num_batched_tokens=512, block_size=4, blocks=100
    )
    kv_cache = KVCacheManager(limits)
    scheduler = Scheduler(limits, kv_cache, writer.store, Stats())
    prompts = [tokens(60, 1000), tokens(60, 2000), tokens(60, 3000)]
    for arrival, prompt in enumerate(prompts):
        scheduler.add(
            Sequence(tokens=prompt[:], max_length=61, order=(0, arrival), sampling=SamplingParams())
        )
    for index, prompt in enumerate(prompts):
        [admitted] = scheduler.schedule().admitted
        writer.end_step()
        assert scheduler.schedule() is None
        assert (len(scheduler.waiting), kv_cache.pool.usage) == (2 - index, 0.15)
        assert reader.read(admitted.prompt, admitted.length).tolist() == prompt.tolist()
        writer.release_step()
        scheduler.confirm(StepResult([[7]]))
    assert kv_cache.pool.usage == 0
