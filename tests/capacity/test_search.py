"""A level's verdict, the search over levels and the conversations, with no server and no clock."""

import pytest

from aioinfer.capacity.client import Reply, ServerError, Usage
from aioinfer.capacity.levels import Limits, capacity, next_users, summarize
from aioinfer.capacity.workload import WORKLOADS, Conversation, filler
from aioinfer.errors import ConfigError

LIMITS = Limits(ttft_ms=1000, tpot_ms=50, attainment=75)
FAST = Reply([0.5, 0.6, 0.9], Usage(100, 11))
LATE = Reply([1.1, 1.2], Usage(100, 11))
SLOW = Reply([0.5, 1.1], Usage(100, 11))


def level(users, outcomes):
    return summarize(users, outcomes, LIMITS, seconds=2, cpu_seconds=0.5)


def test_a_levels_figures():
    found = level(3, [FAST, FAST, FAST, ServerError("busy")])
    assert (found.passed, found.attainment, found.failures) == (True, 75, {"busy": 1})
    assert (found.requests_per_s, found.output_tokens_per_s) == (1.5, 16.5)
    assert (found.ttft_ms.p50, found.tpot_ms.p50, found.longest_pause_ms.p50) == pytest.approx(
        (500, 40, 300)
    )
    assert (found.cached_percent, found.client_cpu_percent) == (None, 25)


@pytest.mark.parametrize("bad", [LATE, SLOW, ServerError("busy")])
def test_either_limit_or_a_failure_counts_against_a_level(bad):
    assert not level(3, [FAST, FAST, bad]).passed


@pytest.mark.parametrize("start", [1, 4, 100])
@pytest.mark.parametrize("truth", [0, 1, 3, 4, 37, 500, 999, 1000, 5000])
def test_the_search_finds_the_capacity_within_a_tenth(truth, start):
    levels, users = [], start
    while users is not None:
        assert 1 <= users <= 1000 and users not in [each.users for each in levels]
        levels.append(level(users, [FAST if users <= truth else LATE]))
        users = next_users(levels, max_users=1000)
    assert min(truth, 1000) / 1.1 <= capacity(levels) <= truth
    assert len(levels) <= 15


def test_each_turn_extends_the_last_until_the_conversation_starts_over():
    conversation = Conversation(WORKLOADS["chat"], "shared")
    lengths = []
    for turn in range(10):
        before = conversation.messages
        assert conversation.past_messages[:-1] == before[:-1]
        conversation.add_reply(f"reply {turn}")
        after = conversation.messages
        assert after[:-1] in (
            [*before, {"role": "assistant", "content": f"reply {turn}"}],
            before[:1],
        )
        lengths.append(len(after))
    assert sorted(lengths) == [2, 2, 4, 4, 6, 6, 8, 8, 10, 10]


def test_conversations_are_cut_to_the_context():
    assert WORKLOADS["agent"].within(8192).turns == 2
    assert WORKLOADS["agent"].within(131072) == WORKLOADS["agent"]
    with pytest.raises(ConfigError, match="context of 4096 tokens is too short"):
        WORKLOADS["agent"].within(4096)


def test_a_word_of_filler_is_one_real_token(real_tokenizer):
    assert len(real_tokenizer.encode(" " + filler(2000), add_special_tokens=False)) == 2000
