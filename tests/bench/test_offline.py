from bench.host import offline
from bench.models import ONE_LAYER
from bench.report import Row


def test_both_ways_run_at_toy_size(tmp_path):
    ONE_LAYER.save(tmp_path)
    workload = str(tmp_path), True, [f"Count on from {n}:" for n in range(50)], 2
    rows = offline.measure_server(*workload) + offline.measure_library(*workload)
    assert len(rows) == 4 and all(row.figures["prompts/s"] > 0 for row in rows)
    assert 0 < rows[2].figures["outputs MiB"] < rows[3].figures["outputs MiB"]


def test_a_missed_target_fails():
    def problem(speed, mebibytes):
        few = Row("few", {"peak beyond MiB": 2})
        many = Row("many", {"prompts/s": speed, "peak beyond MiB": mebibytes})
        return offline.verdict(few, many, Row("http", {"prompts/s": 100}), 100_000).problem

    assert problem(101, 10) is None
    assert "slower" in problem(99, 10) and "grew" in problem(101, 50)
