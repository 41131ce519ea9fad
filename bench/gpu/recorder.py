"""A pytest plugin that tells `suite.py` of each test as it ends, so that a kill loses no result."""

import os
import sys
from pathlib import Path

import msgspec
import pytest

from bench.gpu.suite import SKIPPED
from bench.report import Row


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--rows-fd", type=int, help="where to write a line of JSON for each test")
    parser.addoption("--done", help="a JSON list of the tests to leave out")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers report to the first process
        config.pluginmanager.register(_Recorder(config.option.rows_fd))


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    done = msgspec.json.decode(Path(config.option.done).read_bytes(), type=set[str])
    items[:] = [item for item in items if item.nodeid not in done]


def pytest_runtest_teardown(item: pytest.Item) -> None:
    """A CUDA fault would fail every later test of this worker, so xdist is made to replace it."""
    torch = sys.modules.get("torch")
    if hasattr(item.config, "workerinput") and torch and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


class _Recorder:
    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._rows = os.fdopen(fd, "wb")
        self._failed: set[str] = set()
        self._unconfirmed: dict[str, Row] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._fail(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """A failure is told at once, and anything else once the teardown has passed too."""
        test = report.nodeid
        if report.failed:
            self._fail(report)
        elif report.skipped:
            reason = (
                report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            )
            self._unconfirmed[test] = Row(test, detail=SKIPPED + reason.removeprefix("Skipped: "))
        elif report.when == "call":
            figures = {name: float(str(value)) for name, value in report.user_properties}
            self._unconfirmed[test] = Row(test, figures)
        elif report.when == "teardown" and test not in self._failed:
            self._write(self._unconfirmed.pop(test))

    def _fail(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.nodeid not in self._failed:
            self._failed.add(report.nodeid)
            text = report.longreprtext
            errors = [line[1:].strip() for line in text.splitlines() if line.startswith("E ")]
            reason = errors[0] if errors else text.strip().rpartition("\n")[2] or "no message"
            self._write(Row(report.nodeid, problem=reason[:200], detail=text[-4000:]))

    def _write(self, row: Row) -> None:
        self._rows.write(msgspec.json.encode(row) + b"\n")
        self._rows.flush()
