"""Who is blamed, and when, in made-up time."""

import pytest

from aioinfer.actors.deadlines import Stall, Symptom, Watch
from aioinfer.actors.protocol import Heartbeat

IDLE, BUSY, WAITING = Heartbeat(busy=False), Heartbeat(), Heartbeat(waiting=True)
SILENT = None


def live(watch, seconds, positions, expecting=True):
    for _ in range(seconds):
        watch.advance(1, expecting)
        for rank, position in enumerate(positions):
            if position is not SILENT:
                watch.hear(rank, position)


@pytest.mark.parametrize(
    ("positions", "ranks", "symptom"),
    [
        ([WAITING, BUSY, WAITING], [1], Symptom.STUCK),
        ([BUSY, IDLE, BUSY], [0, 2], Symptom.STUCK),
        ([WAITING, BUSY, SILENT], [2], Symptom.SILENT),
        ([IDLE, WAITING, WAITING], [1, 2], Symptom.WAITING),
        ([IDLE, IDLE, IDLE], [0, 1, 2], Symptom.WAITING),
    ],
)
def test_those_that_stopped_are_blamed_once_the_time_is_up(positions, ranks, symptom):
    watch = Watch(3)
    live(watch, 10, positions)
    assert watch.stall(longer_than=10) is None
    live(watch, 1, positions)
    stall = watch.stall(longer_than=10)
    assert (stall.seconds, list(stall.ranks), stall.symptom) == (11, ranks, symptom)


def test_one_ranks_progress_is_enough_however_long_it_takes():
    watch = Watch(2)
    for ticks in range(1, 50):
        live(watch, 9, [WAITING, Heartbeat(ticks=ticks)])
        assert watch.stall(longer_than=10) is None


def test_an_idle_group_is_never_late_and_its_next_step_gets_the_whole_time():
    watch = Watch(2)
    live(watch, 100, [IDLE, IDLE], expecting=False)
    live(watch, 10, [BUSY, BUSY])
    assert watch.stall(longer_than=10) is None


def test_silence_counts_while_idle_and_while_others_progress():
    for expecting in (False, True):
        watch = Watch(2)
        for ticks in range(11):
            live(watch, 1, [Heartbeat(ticks=ticks), SILENT], expecting)
        assert watch.stall(longer_than=10) == Stall(11, [1], Symptom.SILENT)
        watch.hear(1, IDLE)
        assert watch.stall(longer_than=10) is None


def test_a_late_answer_does_not_take_the_blame_from_a_stuck_rank():
    watch = Watch(2)
    live(watch, 8, [BUSY, WAITING])
    live(watch, 3, [BUSY, SILENT])
    assert watch.stall(longer_than=10) == Stall(11, [0], Symptom.STUCK)
