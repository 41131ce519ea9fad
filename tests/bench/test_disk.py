"""The disk tier's benchmark, and its scenario of `bench.chaos`, at toy size."""

import json
import subprocess
import sys

from bench.cpu import disk
from tests.servers import ROOT


def test_each_part_measures_something_and_fails_exactly_when_it_misses(tiny, monkeypatch):
    rows = []
    monkeypatch.setattr(disk, "table", rows.extend)
    targets = {"GAIN": 1e9, "HIT_SHARE": 0, "THROUGHPUT": 0, "START_RATIO": 1e9}
    for name, value in targets.items():
        monkeypatch.setattr(disk, name, value)
    sizes = "--tokens=100", "--cache=150000", "--records=20", "--repeats=1"
    assert disk.main(["--model", str(tiny.folder), *sizes]) == 1
    assert [row.name for row in rows if row.problem] == ["restart"]
    assert [len(row.figures) for row in rows] == [4, 2, 3, 3]


def test_servers_that_are_killed_while_they_write_cause_no_wrong_answer(tmp_path):
    flags = f"--disk 2 --kinds full --step-timeout 60 --output {tmp_path}/out.json".split()
    subprocess.run([sys.executable, "-m", "bench.chaos", *flags], cwd=ROOT, check=True)
    lives = [row["figures"] for row in json.loads((tmp_path / "out.json").read_text())["disk"]]
    assert [each["kills"] for each in lives] == [1, 1]
