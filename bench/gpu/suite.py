"""The tests that a GPU adds something to: those marked `offline` only stand in for one."""

import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from bench.gpu.parts import Options
from bench.report import Row

_SELECTION = ("tests/kernels", "tests/gpu", "-m", "not offline")
_TOY_FILTER = ("-k", "silu")


def run(options: Options) -> Iterator[Row]:
    return run_tests(*_SELECTION, *(_TOY_FILTER if options.toy else ()))


def run_tests(*selection: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "junit.xml")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        command += ["--continue-on-collection-errors", f"--junitxml={report}", *selection]
        status = subprocess.run(command, stdout=sys.stderr, check=False).returncode
        tests = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []

    counts = Counter(passed=0, failed=0, skipped=0)
    for test in tests:
        if faults := [*test.iter("failure"), *test.iter("error")]:
            counts["failed"] += 1
            reason = faults[0].get("message", "").partition("\n")[0] or "no message"
            yield Row(test.get("name", ""), problem=reason[:200])
        else:
            counts["passed" if test.find("skipped") is None else "skipped"] += 1
    problem = None
    if status:
        problem = f"it ended with status {status}; its output is above"
    elif not counts["passed"]:
        problem = "every test was skipped"
    yield Row("pytest", dict(counts), problem)
