import json
import subprocess
import sys

from bench import ROOT


def test_a_round_trip_is_timed_against_its_target(tmp_path):
    command = [sys.executable, "-m", "bench.ranks", "--steps=20", f"--output={tmp_path}/out.json"]
    output = subprocess.check_output(command, cwd=ROOT, text=True, timeout=200)
    report = json.loads((tmp_path / "out.json").read_text())
    figures = [row["figures"] for row in report["rows"]]
    assert len(figures) == 2 and all(0 < each["median_ms"] <= each["p99_ms"] for each in figures)
    assert report["within_target"] == all(each["median_ms"] < 0.5 for each in figures)
    assert ("OVER" not in output) == report["within_target"]
