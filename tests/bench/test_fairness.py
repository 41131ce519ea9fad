"""The fairness benchmark runs from end to end, and fails exactly when it misses a target."""

import pytest

from bench.cpu import fairness

MET = {
    "light_p99_alone_seconds": 0.1,
    "light_p99_beside_flood_seconds": 0.29,
    "token_ratio": 2.75,
    "one_key_tokens_per_second": 1000,
    "two_keys_tokens_per_second": 975,
    "flood_and_light_tokens_per_second": 900,
}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, [True, True, True]),
        ({"light_p99_beside_flood_seconds": 0.31}, [False, True, True]),
        ({"token_ratio": 3.35}, [True, False, True]),
        ({"two_keys_tokens_per_second": 965}, [True, True, False]),
    ],
)
def test_each_target_is_judged(change, expected):
    assert [is_met for is_met, _ in fairness.verdicts(MET | change)] == expected


def test_it_runs_at_toy_size(tiny, capsys):
    sizes = "--seconds 0.4 --light-requests 3 --concurrency 12 --max-num-seqs 4"
    code = fairness.main([str(tiny.folder), *sizes.split(), "--", "--dtype", "float32"])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 3 and code == any(line.startswith("MISSED") for line in lines)
