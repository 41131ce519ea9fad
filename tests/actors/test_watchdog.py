"""Who is blamed, and when, in made-up time."""

import pytest

from aioinfer.actors.protocol import Heartbeat
from aioinfer.actors.watchdog import Stall, Symptom, Watchdog
from aioinfer.config.server import Config

IDLE, BUSY, WAITING = Heartbeat(busy=False), Heartbeat(), Heartbeat(waiting=True)
SILENT = None


def watchdog_of(ranks):
    return Watchdog(ranks, Config(), is_serving=lambda: True)


def live(watchdog, seconds, heartbeats, expecting=True):
    for _ in range(seconds):
        watchdog.advance(1, expecting)
        for rank, heartbeat in enumerate(heartbeats):
            if heartbeat is not SILENT:
                watchdog.record(rank, heartbeat)


@pytest.mark.parametrize(
    ("heartbeats", "ranks", "symptom"),
    [
        ([WAITING, BUSY, WAITING], [1], Symptom.STUCK),
        ([BUSY, IDLE, BUSY], [0, 2], Symptom.STUCK),
        ([WAITING, BUSY, SILENT], [2], Symptom.SILENT),
        ([IDLE, WAITING, WAITING], [1, 2], Symptom.WAITING),
        ([IDLE, IDLE, IDLE], [0, 1, 2], Symptom.WAITING),
    ],
)
def test_those_that_stopped_are_blamed_once_the_time_is_up(heartbeats, ranks, symptom):
    watchdog = watchdog_of(3)
    live(watchdog, 10, heartbeats)
    assert watchdog.stall(longer_than=10) is None
    live(watchdog, 1, heartbeats)
    stall = watchdog.stall(longer_than=10)
    assert (stall.seconds, list(stall.ranks), stall.symptom) == (11, ranks, symptom)


def test_one_ranks_progress_is_enough_however_long_it_takes():
    watchdog = watchdog_of(2)
    for ticks in range(1, 50):
        live(watchdog, 9, [WAITING, Heartbeat(ticks=ticks)])
        assert watchdog.stall(longer_than=10) is None


def test_an_idle_group_is_never_late_and_its_next_step_gets_the_whole_time():
    watchdog = watchdog_of(2)
    live(watchdog, 100, [IDLE, IDLE], expecting=False)
    live(watchdog, 10, [BUSY, BUSY])
    assert watchdog.stall(longer_than=10) is None


def test_silence_counts_while_idle_and_while_others_progress():
    for expecting in (False, True):
        watchdog = watchdog_of(2)
        for ticks in range(11):
            live(watchdog, 1, [Heartbeat(ticks=ticks), SILENT], expecting)
        assert watchdog.stall(longer_than=10) == Stall(11, [1], Symptom.SILENT)
        watchdog.record(1, IDLE)
        assert watchdog.stall(longer_than=10) is None


def test_a_late_answer_does_not_take_the_blame_from_a_stuck_rank():
    watchdog = watchdog_of(2)
    live(watchdog, 8, [BUSY, WAITING])
    live(watchdog, 3, [BUSY, SILENT])
    assert watchdog.stall(longer_than=10) == Stall(11, [0], Symptom.STUCK)
