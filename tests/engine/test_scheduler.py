import itertools
import random
from array import array

import pytest
from msgspec.structs import replace

from aioinfer.engine.pace import STEP_SECONDS, PrefillPace
from aioinfer.multimodal.crops import Crop, MediaSpan
from aioinfer.specs.cache_layout import pages_needed
from aioinfer.specs.messages import CacheGroup, DraftSpec, Limits, Speculation
from tests.engine.simulated_images import add_images
from tests.engine.simulation import (
    POISON,
    VOCABULARY,
    Simulation,
    inputs_of,
    is_poisoned,
    unscheduled,
    vector_of,
)

SPECULATION = Speculation(tokens=3, min_match=1, max_match=1, step_tokens=12, max_rows=4)
DRAFT_MODEL = replace(SPECULATION, drafter=DraftSpec(method="draft_model", max_length=30, cost=0.1))
KINDS = ["full", "window", "full window", "full window window", "full state", "full window state"]


def random_groups(kinds, rng):
    return tuple(
        CacheGroup(
            window=rng.randint(1, 9) if kind == "window" else None,
            recurrent=kind == "state",
            blocks_per_page=rng.choice([1, 1, 2, 5]) if " " in kinds else 1,
        )
        for kind in kinds.split()
    )


@pytest.mark.parametrize(("stages", "offloads"), [(1, False), (3, False), (1, True), (2, True)])
@pytest.mark.parametrize("kinds", [*KINDS, "state"])
def test_random_traffic_on_a_tiny_pool_leaks_nothing_and_shares_nothing_wrongly(
    kinds, stages, offloads, monkeypatch
):
    """With embeddings, images, drafts, adapters, NaN, aborts and restarts, all at once."""
    monkeypatch.setattr("aioinfer.engine.encoder_cache.ENCODER_CACHE_TOKENS", 8)
    monkeypatch.setattr("aioinfer.engine.encoder_cache.PIECE_BYTES", 8)
    preemptions = hits = accepted = copies = loads = failures = nan_readers = images = 0
    for seed in range(45):
        rng = random.Random(seed)
        capacity = rng.choice([16, 24, 40])
        rows = rng.randint(1, 6)
        sizes = {
            "max_length": capacity,
            "block_size": rng.choice([1, 2, 4]),
            "groups": random_groups(kinds, rng),
            "max_num_seqs": rows,
            "max_num_batched_tokens": rng.randint(rows, 12),
        }
        clock = itertools.accumulate(map(random.Random(seed).expovariate, itertools.repeat(4)))
        device = Simulation(
            **sizes,
            pace=PrefillPace(sizes["max_num_batched_tokens"], clock.__next__)
            if seed % 5 < 2
            else None,
            blocks=pages_needed(Limits(**sizes, blocks=0), capacity) + rng.choice([0, 0, 3]),
            host_pages=[2, 7, 40][seed // 3 % 3] * offloads,
            stages=stages,
            wrong_draft=POISON if seed % 7 == 3 else 0,
            encoder_step_flops=seed % 2 * 1000,
            adapter_slots=rng.randint(1, 2),
            speculation=[SPECULATION, DRAFT_MODEL if "full" in kinds else None, None][seed % 3],
        )
        stems = [rng.choices(range(VOCABULARY), k=12) for _ in range(2)]
        sequences = []
        for _ in range(150):
            action = rng.random()
            if action < 0.25:
                # Also a whole earlier exchange, as the next turn of a chat is.
                stem = rng.choice(
                    [
                        *stems,
                        *([x % VOCABULARY for x in each.tokens[:13]] for each in sequences[-2:]),
                    ]
                )
                own = rng.choice([2, 2, rng.randint(1, capacity - 13)])
                prompt = stem[: rng.randint(0, 13)] + rng.choices(range(VOCABULARY), k=own)
                if seed % 3 != 1 and rng.random() < 0.15:
                    prompt[-rng.randint(1, own)] = POISON
                pooling = rng.choice(["last", "mean"]) if rng.random() < 0.15 else None
                spans = (
                    add_images(prompt, rng, device.limits) if seed % 4 < 2 and not pooling else ()
                )
                sequences.append(
                    device.add(
                        prompt,
                        0 if pooling else rng.randint(0, capacity - len(prompt)),
                        pooling=pooling,
                        media=spans,
                        adapter=rng.choice([None, 1, 2, 3]) if seed % 2 else None,
                        key=rng.randrange(4),
                        priority=rng.choice([0, 0, -1]),
                        stop_tokens=frozenset(rng.choice([(), (), (0,)])),
                        reads_cache=rng.random() < 0.9 and pooling != "mean",
                        may_be_reused=rng.random() < 0.9,
                    )
                )
            elif action < 0.32 and sequences:
                device.scheduler.finish(rng.choice(sequences[-6:]), "abort")
            elif action < 0.36:
                device.arena_is_full = not device.arena_is_full
            elif action < 0.375 and seed % 4 == 0:
                device.restart()
            elif action < 0.45:
                device.submit()
            else:
                device.advance()
            assert abs(device.pool.usage * device.limits.blocks - device.held_pages) < 1e-9, seed
        device.finish()

        for each in sequences:
            prompt = inputs_of(each)[: each.prompt_length]
            if is_poisoned(prompt) and each.finish_reason != "abort":
                assert kinds == "window" and device.limits.groups[0].window == 1  # it reads none
            elif is_poisoned(prompt):
                assert len(each.tokens) == len(prompt) or kinds == "window", seed
                continue
            assert each not in device.failed, seed
            key = each.noise_key + 4 * (each.adapter or 0)
            expected = unscheduled(prompt, key, each.max_length, each.stop_tokens)
            if each.finish_reason == "abort":
                expected = expected[: len(each.tokens)]
            elif each.pooling:
                assert each.vector == vector_of(list(prompt)), seed
            assert inputs_of(each) == expected, seed
            images += bool(each.media)
            hits += bool(each.cached_tokens)
        preemptions += device.stats.preemptions
        accepted += device.stats.accepted_tokens
        copies += device.copies
        failures += len(device.failed)
        nan_readers += device.nan_readers
        loads += device.stats.loaded_blocks
    assert (loads > 25) == offloads
    assert min(hits, accepted, failures, nan_readers, images) > 25
    assert preemptions > 10 or kinds == "state"  # which never grows
    assert (copies > 25) == (" " in kinds)


def test_choices_of_one_prompt_prefill_it_once():
    device = Simulation(blocks=64)
    choices = [device.add([1] * 41, 1, key=2 * n) for n in range(4)]
    device.finish()
    assert [each.cached_tokens for each in choices] == [0, 40, 40, 40]
    assert device.computed_tokens == 41 + 3


def test_a_reply_is_cached_for_the_next_turn_but_not_under_another_key():
    device = Simulation()
    first = device.add([1, 2], 11)
    device.finish()
    same, other = device.add(first.tokens, 1), device.add(first.tokens, 1, key=1)
    device.finish()
    assert (same.cached_tokens, other.cached_tokens) == (12, 0)


@pytest.mark.parametrize("kinds", KINDS)
def test_conversations_that_outgrow_the_device_come_back_from_the_host(kinds):
    groups = random_groups(kinds, random.Random(1))
    sizes = {"max_length": 120, "block_size": 4, "max_num_seqs": 4, "max_num_batched_tokens": 16}
    blocks = pages_needed(Limits(**sizes, groups=groups, blocks=0), 120)
    device = Simulation(**sizes, groups=groups, blocks=blocks, host_pages=1000)
    rng = random.Random(0)
    firsts = [device.add(rng.choices(range(VOCABULARY), k=80), 9) for _ in range(12)]
    device.finish()
    seconds = [device.add([*each.tokens, 1, 2], 5) for each in firsts]
    device.finish()
    assert [each.cached_tokens for each in seconds] == [88] * 12
    assert device.stats.loaded_blocks >= 12


def test_decodes_do_not_wait_for_another_sequences_blocks():
    device = Simulation(blocks=32, host_pages=100)
    for token in 0, 1:
        device.add([token] * 120, 1)
        device.finish()
    for _ in range(50):  # in which the last stores end
        device.add([2], 1)
        device.finish()
    device.add([2], 10)
    device.advance()
    device.advance()
    returning = device.add([0] * 81, 1)
    device.submit()
    transfers = device.steps[-1].transfers
    assert transfers.loads and transfers.pending_transfer_id < transfers.number
    assert returning.cached_tokens == returning.num_computed_tokens == 80
    device.finish()


def test_a_prompt_that_waits_for_its_first_image_keeps_its_blocks():
    device = Simulation(blocks=16, encoder_step_flops=100)
    crop = Crop(bytes([1]) * 8, b"1", (1, 2), False, flops=300)
    first = device.add([0] * 40, 1, media=(MediaSpan(0, 2, crop, 0),))
    second = device.add([1] * 40, 20)
    device.finish()
    assert first.first_token_at < second.first_token_at and not device.stats.preemptions


def test_decodes_come_first_and_prefill_gets_the_rest():
    device = Simulation(max_num_batched_tokens=8)
    device.add([1], 20)
    device.advance()
    device.add([2] * 30, 1)
    device.submit()
    assert list(array("i", device.steps[-1].counts)) == [1, 7]


def test_the_youngest_is_preempted():
    device = Simulation(blocks=4)
    old, young = device.add([1] * 7, 9), device.add([2] * 7, 9)
    while not device.stats.preemptions:
        device.advance()
    assert (device.scheduler.running, device.scheduler.waiting) == ([old], [young])


def test_a_sequence_that_may_not_be_chunked_waits_for_a_whole_step():
    device = Simulation(max_num_batched_tokens=8)
    device.add([1] * 5, 1)
    device.add([2] * 6, 1, may_be_chunked=False)
    device.submit()
    assert [list(array("i", step.counts)) for step in device.steps] == [[5], [6]]


def test_every_pipeline_stage_has_a_batch():
    device = Simulation(stages=4, max_num_seqs=8, blocks=64)
    for n in range(8):
        device.add([n % 3], 20)
    for _ in range(10):
        device.advance()
    device.submit()
    assert [step.sampled for step in device.steps] == [2, 2, 2, 2]


def test_an_adapter_without_a_slot_neither_starves_nor_holds_up_the_others():
    device = Simulation(adapter_slots=2, max_num_seqs=16, blocks=256)
    device.add([1], 10, adapter=1), device.add([1], 10, adapter=2)
    device.advance()
    third = device.add([1], 1, adapter=3)
    plain, resident = device.add([1], 1), device.add([1], 1, adapter=2)
    for step in range(14):  # the two that have slots are never without work
        device.add([1], 5, adapter=1), device.add([1], 5, adapter=2)
        device.advance()
        if step == 3:
            assert plain.finish_reason and resident.finish_reason and not third.finish_reason
    assert third.finish_reason


def test_the_least_recently_used_adapter_gives_up_its_slot():
    device, swaps = Simulation(adapter_slots=2), []
    for adapter in 1, 2, 1, 3, 1:
        device.add([1], 1, adapter=adapter)
        device.submit()
        swaps += device.steps[-1].swaps
        device.finish()
    assert swaps == [(0, 1), (1, 2), (1, 3)]


@pytest.mark.parametrize(
    ("cost", "rows", "length"), [(0.1, 1, 3), (0.4, 1, 2), (0.8, 1, 0), (0, 4, 2)]
)
def test_a_learned_drafter_makes_as_many_as_pay(cost, rows, length):
    how = replace(DRAFT_MODEL, drafter=replace(DRAFT_MODEL.drafter, cost=cost))
    device = Simulation(speculation=how, blocks=64)
    for _ in range(rows):
        device.add([1], 10)
    plan = device.scheduler.schedule().draft_plan
    assert (plan.tokens if plan else 0) == length


def test_drafts_give_way_to_a_large_batch_and_to_a_poor_record():
    def drafted(rows, record):
        device = Simulation(speculation=SPECULATION, max_num_seqs=8, blocks=64)
        for _ in range(rows):
            device.add([1], 10, acceptance_rate=record)
        device.finish()
        return device.stats.drafted_tokens

    assert drafted(1, 0.5) > 0 == drafted(5, 0.5) == drafted(1, 0.1)


@pytest.mark.parametrize("cached", [0, 200])
def test_a_short_prompt_shares_steps_with_a_long_one(cached):
    device = Simulation(blocks=512)
    device.add([2] * cached + [0], 1)
    device.finish()
    long = device.add([1] * 400, 1)
    device.advance()
    other, short = device.add([0] * 300, 1), device.add([2] * (cached + 5), 1)
    for _ in range(3):
        device.advance()
    assert short.finish_reason and long.num_computed_tokens < 80 and not other.num_computed_tokens


def test_a_choice_that_finds_its_prompt_cached_does_not_pass_the_one_that_scores_it():
    device = Simulation(blocks=512)
    device.add([1] * 100, 1)
    device.finish()
    first = device.add([1] * 100, 1, reads_cache=False)
    second = device.add([1] * 100, 1, parent=first)
    device.advance()
    assert first.num_computed_tokens == 2 * device.limits.max_num_batched_tokens
    device.finish()
    assert 0 < first.first_token_at <= second.first_token_at


@pytest.mark.parametrize("token_seconds", [0.0001, 0.002, 0.005])
def test_a_long_prompt_gets_what_fits_in_a_step_while_others_decode(token_seconds):
    pace = PrefillPace(160, lambda: device.computed_tokens * token_seconds)
    device = Simulation(pace, max_num_batched_tokens=160, blocks=1024)
    stream = device.add([2], 14)
    device.advance()
    longs, sizes = [device.add([n] * 900, 1) for n in (0, 1)], []
    while not all(each.finish_reason for each in longs):
        before = device.computed_tokens
        device.advance()
        sizes.append((stream.finish_reason is None, device.computed_tokens - before))
    fitting = min(STEP_SECONDS / token_seconds, 160)
    assert 0.9 * fitting <= max(size for decodes, size in sizes if decodes) <= fitting + 1
    assert max(size for _, size in sizes) == 160


@pytest.mark.parametrize("lacking", [{}, {"max_num_seqs": 1}, {"blocks": 110}])
def test_an_urgent_prompt_runs_within_a_few_steps(lacking):
    device = Simulation(**{"blocks": 512} | lacking)
    long = device.add([1] * 400, 1, priority=10)
    device.advance()
    urgent = device.add([2] * 48, 1, priority=-10)
    for _ in range(5):
        device.advance()
    assert urgent.finish_reason and not long.finish_reason
    assert device.stats.preemptions == bool(lacking)
    device.finish()


def test_many_choices_that_await_a_slot_hold_up_nobody():
    device = Simulation(adapter_slots=1, blocks=256)
    device.add([1], 50, adapter=1)
    device.advance()
    for _ in range(200):
        device.add([1], 1, adapter=2)
    plain = device.add([1], 1)
    for _ in range(3):
        device.advance()
    assert plain.finish_reason


def test_what_ran_at_two_faults_runs_alone_and_is_blamed_for_a_third():
    device = Simulation(blocks=256)
    first, second = device.add([1], 100), device.add([2], 100)
    for _ in range(2):
        device.advance()
        assert device.restart() == []
    while len(first.tokens) < 10:
        device.advance()
        assert device.scheduler.running == [first]
    while second not in device.scheduler.running:
        device.advance()
    assert device.scheduler.running == [second] and len(first.tokens) < 30
    assert device.restart() == [second]


def test_preempting_everything_blames_nobody_and_changes_no_output():
    device = Simulation(blocks=256, speculation=SPECULATION)
    sequences = [device.add([token] * 20, 90) for token in range(3)]
    for _ in range(4):
        for _ in range(6):
            device.advance()
        assert device.scheduler.running == sequences
        device.scheduler.preempt_all()
        assert device.scheduler.waiting == sequences and not device.pool.usage
    assert device.restart() == []
    device.finish()
    for each in sequences:
        assert not each.faults and list(each.tokens) == unscheduled(each.tokens[:20], 0, 110, ())


def test_suspects_share_steps_again_after_their_trials():
    device = Simulation(blocks=256)
    sequences = [device.add([token], 200) for token in range(4)]
    for _ in range(2):
        device.advance()
        device.restart()
    for _ in range(100):
        device.advance()
    assert device.scheduler.running == sequences
