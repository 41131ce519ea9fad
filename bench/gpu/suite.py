"""The tests that a GPU adds something to: those marked `offline` only stand in for one."""

import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from xml.etree import ElementTree

from bench.gpu.parts import Options
from bench.report import Row

NCCL_TESTS = "tests/gpu/test_nccl.py"  # a part of their own
_SELECTION = ("tests/kernels", "tests/gpu", f"--ignore={NCCL_TESTS}", "-m", "not offline")
_TOY_FILTER = ("-k", "silu")


def run(options: Options) -> Iterator[Row]:
    return run_tests(*_SELECTION, *(_TOY_FILTER if options.toy else ()))


def run_tests(
    *selection: str, env: Mapping[str, str] | None = None, tell_skips: bool = False
) -> Iterator[Row]:
    """What a test gives `record_property` becomes a row. Skips fail only if all do, untold."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "junit.xml")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        command += ["--continue-on-collection-errors", f"--junitxml={report}", *selection]
        command += ["-o", "junit_family=xunit1"]  # the one that has properties
        status = subprocess.run(command, stdout=sys.stderr, env=env, check=False).returncode
        tests = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []

    counts = Counter(passed=0, failed=0, skipped=0)
    skips: dict[str, None] = {}
    for test in tests:
        if figures := {p.attrib["name"]: float(p.attrib["value"]) for p in test.iter("property")}:
            yield Row(test.get("name", "").removeprefix("test_").replace("_", " "), figures)
        if faults := [*test.iter("failure"), *test.iter("error")]:
            counts["failed"] += 1
            reason = faults[0].get("message", "").partition("\n")[0] or "no message"
            yield Row(test.get("name", ""), problem=reason[:200])
        elif (skip := test.find("skipped")) is not None:
            counts["skipped"] += 1
            skips[skip.get("message", "")] = None
        else:
            counts["passed"] += 1
    if tell_skips:
        yield from (Row("skipped", note=reason) for reason in skips)
    problem = None
    if status:
        problem = f"it ended with status {status}; its output is above"
    elif not (counts["passed"] or tell_skips):
        problem = "every test was skipped"
    yield Row("pytest", dict(counts), problem)
