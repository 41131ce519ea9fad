"""`python -m bench.gpu` at toy size, so that it works the first time it meets a GPU."""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from bench import ROOT
from bench.gpu import command, nccl, targets, wheels
from bench.gpu.attention import STEPS
from bench.gpu.checkpoint import write_weights
from bench.gpu.comparison import Case, compare
from bench.gpu.families import CONFIGS, known_configs
from bench.gpu.isolation import Outcome
from bench.gpu.parity import Reply, judge
from bench.gpu.parts import PARTS, Options, Part
from bench.gpu.suite import run_tests
from bench.models import TOY
from bench.report import Row
from tests.servers import wait_for


def bench(*flags, program=("bench.gpu",), **env):
    command = [sys.executable, "-m", *program, *flags]
    return subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)


@pytest.mark.timeout(1600)
def test_every_part_runs_at_toy_size(tmp_path):
    flags = ["--toy", "--time-limit=1500", f"--output={tmp_path}/toy.json"]
    # The fork server needs the variables that the benchmark sets for its parts.
    env = dict.fromkeys(["HF_HUB_OFFLINE", "PYTHONUNBUFFERED", "PYTHONFAULTHANDLER"], "1")
    done = bench(*flags, program=("tests.forking", "bench.gpu"), **env)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "toy.json").read_text())
    assert report["ok"] and report["toy"]
    assert "NOT GPU figures" in report["machine"]["device"]
    assert "NOT GPU figures" in done.stdout
    assert report["machine"]["torch"].startswith(torch.__version__.partition("+")[0])

    parts = {p["name"]: {row["name"]: row["figures"] for row in p["rows"]} for p in report["parts"]}
    assert list(parts) == [part.name for part in PARTS]
    assert parts["ceilings"]["copy"]["gb_per_s"] > 0
    assert [len(parts[name]) for name in ("attention", "kernels", "adapters")] == [4, 8, 1]
    for name, figures in (parts["attention"] | parts["kernels"] | parts["adapters"]).items():
        assert figures["speedup"] == pytest.approx(figures["torch_us"] / figures["triton_us"])
        assert figures["error"] < 1e-4 and figures["ceiling_percent"] > 0
        assert name in done.stdout
    products = [figures for name, figures in parts["matrices"].items() if "resident" not in name]
    assert len(products) == 10 and all(figures["error"] < 1e-4 for figures in products)
    assert list(parts["rivals"]) == list(targets.RIVALS_US)
    assert parts["serve"]["second start"]["ready_s"] > 0
    assert parts["serve"]["200 in, 200 out, 512 streams"]["tokens_per_s"] > 0
    assert parts["tests"]["pytest"]["passed"] > 0
    assert parts["nccl"]["pytest"] == {"passed": 7, "failed": 0, "skipped": 0}
    assert parts["dcp"]["served at -tp 2 -dcp 2"]["capacity"] == 2
    assert next(x for name, x in parts["nccl"].items() if "timed" in name)["all_reduce_us"] > 0
    assert done.stdout.splitlines()[-1].startswith("NCCL not run")
    assert parts["serve"]["turn of 128 on a cached 32k"]["first_token_p50_ms"] > 0
    assert len(parts["parity"]) == 3 and all(x["error"] < 1e-4 for x in parts["parity"].values())
    unmeasured = {each["name"].split()[0] for each in report["targets"] if not each["measured"]}
    unknown = {f"{name}:" for name in CONFIGS.keys() - known_configs().keys()}
    assert unmeasured == {"decode", "prefill", "turn"} | unknown  # attention's toy steps are others
    assert "one H100, toy size on a CPU" in done.stdout


def test_targets_are_met_missed_or_not_measured():
    serve = [
        Row("one stream", {"per_token_p50_ms": 5.8}),
        Row("200 in, 200 out, 512 streams", {"tokens_per_s": 16_000}, problem="requests failed"),
        Row("second start, reading no weights", {"ready_s": 9}),
    ]
    attention = [
        Row("decode 1 x 1k", {"triton_us": 15.1}),
        Row("decode 1 x 32k", {"triton_us": 74.4}),
        Row("prefill 2k", {"triton_us": 115}),
    ]
    outcomes = [Outcome("attention", True, 1, attention), Outcome("serve", False, 1, serve)]
    standings = targets.standings(outcomes)
    assert [each.met for each in standings[:8]] == [True, None, None, False, True, None, None, True]
    lines = [" ".join(line.split()) for line in targets.table(standings).splitlines()]
    assert lines[0] == "one stream: ms a token 5.8 at most 5.9 met"
    assert lines[1].endswith("at least 17,000 not measured")
    assert lines[3] == "decode 1 x 1k: us, 1.1x FA3's 15.1 at most 15 missed"
    assert {each.name.partition(":")[0] for each in standings[3:]} <= {*STEPS}
    assert targets.standings([Outcome("kernels", True, 1, [])]) == []


def test_the_written_weights_are_a_whole_checkpoint(tmp_path):
    TOY.save(tmp_path)
    with pytest.raises(OSError, match="too little time"):
        write_weights(TOY, tmp_path, time.monotonic())
    assert not list(tmp_path.glob("*.safetensors*"))
    write_weights(TOY, tmp_path, time.monotonic() + 600)
    _, faults = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(faults.values())


def test_a_skip_says_that_nccl_was_not_run(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    *_, skip, counts = nccl.run(Options())
    assert skip.note.startswith("NCCL not run")
    assert (counts.figures["skipped"], counts.problem) == (7, None)


def faulty(**limits):
    return [Part(name, f"tests.bench.faulty_parts:{name}", n, "") for name, n in limits.items()]


def test_it_carries_on_past_parts_that_fail(tmp_path, capsys):
    parts = faulty(raises=60, dies=60, hangs=4, works=60, left_out=60)
    flags = ["--toy", "-tp", "4", "-pp", "2", f"--output={tmp_path}/toy.json"]
    assert command.main([*flags, "--only", "raises", "dies", "hangs", "works"], parts) == 1

    report = json.loads((tmp_path / "toy.json").read_text())
    raises, dies, hangs, works = report["parts"]
    assert not report["ok"]
    for part, reason in [(raises, "illegal memory"), (dies, "signal 9"), (hangs, "its limit of")]:
        before, fault = part["rows"]
        assert not part["ok"] and before["figures"] and reason in fault["problem"]
    assert works["ok"] and works["rows"][0]["figures"] == {"tp": 4, "pp": 2}
    assert "Failed: raises, dies, hangs." in capsys.readouterr().out
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(int(hangs["rows"][0]["figures"]["pid"])).status() == "zombie"


def test_a_second_command_does_what_the_first_left(tmp_path, capsys):
    parts, first, second = faulty(raises=60, slow=60, works=60), tmp_path / "1", tmp_path / "2"
    flags = ["--toy", f"--output={first}"]
    assert command.main([*flags, "--only", "raises"], parts) == 1
    assert command.main([*flags, "--resume", "--time-limit=4"], parts) == 1
    before = json.loads(first.read_text())
    assert before["left"] == ["slow", "works", "raises"]
    capsys.readouterr()

    assert command.main(["--toy", f"--resume={first}", f"--output={second}"], parts) == 1
    assert re.findall(r"Running (\w+)", capsys.readouterr().err) == ["slow", "works", "raises"]
    after = json.loads(second.read_text())
    raises, slow, works = after["parts"]
    assert not after["left"] and slow["ok"] and works["ok"] and len(raises["rows"]) == 2
    assert [row["name"] for row in slow["rows"]] == ["first", "second"]
    assert slow["rows"][0] == before["parts"][1]["rows"][0]

    command.main(["--toy", "--resume", f"--output={second}"], parts)
    assert re.findall(r"Running (\w+)", capsys.readouterr().err) == ["raises"]
    with pytest.raises(SystemExit):
        command.main([*flags, "--resume", "-tp", "2"], parts)
    assert "another --toy, -tp or -pp" in capsys.readouterr().err


def test_a_row_is_in_the_report_while_its_part_still_runs(tmp_path):
    file = tmp_path / "toy.json"
    with ThreadPoolExecutor() as pool:
        flags = ["--toy", "--time-limit=8", f"--output={file}"]
        status = pool.submit(command.main, flags, faulty(slow=60))
        wait_for(lambda: file.exists() and '"first"' in file.read_text())
        assert not status.done()
    assert status.result() == 75


def test_a_served_model_that_is_off_fails_its_parity():
    torch.manual_seed(0)
    exact = torch.randn(48, 1000).log_softmax(-1)

    def problem(noise, tokens):
        ours = exact[range(48), tokens] + noise * torch.randn(48)
        reply = Reply([], tokens.tolist(), ours.tolist())
        return judge("", reply, exact + 0.01 * torch.randn(48, 1000), exact).problem

    assert problem(0.01, exact.argmax(1)) is None
    assert "mean error" in problem(0.05, exact.argmax(1))
    assert "mean error is nan" in problem(torch.nan, exact.argmax(1))
    assert "below_best" in problem(0.01, exact.topk(2).indices[:, 1])


def test_the_wheels_are_those_that_a_machine_with_torch_lacks():
    assert {"msgspec", "llguidance", "pytest-xdist"} <= {*wheels.requirements()}
    assert {"torch", "triton", "transformers", "numpy"}.isdisjoint(wheels.requirements())


def test_without_a_gpu_it_says_so(tmp_path):
    done = bench(f"--output={tmp_path}/gpu.json", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert "no NVIDIA GPU" in done.stderr and "--toy" in done.stderr


def test_a_wrong_kernel_gets_no_figures_and_hides_no_other():
    right = torch.randn(1000, 16)

    def case(name, kernel):
        return Case(name, lambda: (lambda: [right, kernel()], lambda: [right, right]), right.nbytes)

    one_line = torch.tensor([500])
    cases = [
        case("one line wrong", lambda: right.index_fill(0, one_line, 0)),
        case("NaN", lambda: right.index_fill(0, one_line, torch.nan)),
        case("raises", lambda: right[1000]),
        case("right", right.clone),
    ]
    rows = list(compare(Options(toy=True), cases))
    assert [bool(row.problem) for row in rows] == [True, True, True, False]
    assert [bool(row.figures) for row in rows] == [False, False, False, True]


@pytest.mark.parametrize(
    ("body", "counts", "problem"),
    [
        ("assert 1 == 2", {"passed": 0, "failed": 1, "skipped": 0}, "assert 1 == 2"),
        ("pytest.skip()", {"passed": 0, "failed": 0, "skipped": 1}, "every test was skipped"),
    ],
)
def test_tests_that_fail_or_all_skip_are_a_problem(tmp_path, body, counts, problem):
    (tmp_path / "test_one.py").write_text(f"import pytest\ndef test_one(): {body}\n")
    rows = list(run_tests(str(tmp_path)))
    assert rows[-1].figures == counts
    assert next(row.problem for row in rows if row.problem) == problem


def test_results_come_as_tests_end_and_outlive_a_workers_crash(tmp_path):
    (tmp_path / "test_one.py").write_text(
        f"""
import os, pathlib, time
def test_first(): pass
def test_waits_for_the_first_to_be_heard():
    while not pathlib.Path({str(tmp_path / "heard")!r}).exists(): time.sleep(0.05)
def test_crashes(): os._exit(1)
def test_done_before(): assert False
def test_last(record_property): record_property("us", 3)
"""
    )
    rows = run_tests(
        str(tmp_path), f"--rootdir={tmp_path}", workers=1, done=["test_one.py::test_done_before"]
    )
    assert next(rows) == Row("test_one.py::test_first")
    (tmp_path / "heard").touch()
    _, crashed, last, counts = rows
    assert "crashed" in crashed.problem and last.figures == {"us": 3}
    assert counts.figures == {"passed": 3, "failed": 1, "skipped": 0, "done_earlier": 1}
