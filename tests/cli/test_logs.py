"""Log lines, from a process of their own, since logging's set-up is the whole process's."""

import json
import os
import re
import subprocess
import sys
from datetime import datetime

import pytest

HOSTILE = "a\nERROR forged \x1b[31m \u2028 \udcff"
PROGRAM = f"""if True:
    import logging, sys
    from aioinfer.cli.logs import configure_logging
    configure_logging(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    log = logging.getLogger("aioinfer.test")
    log.debug("detail")
    logging.getLogger("library").info("chatter")
    log.info("%s", {HOSTILE!a}, extra={{"fields": {{"status": 200}}}})
    log.warning("careful")
    log.error("failed", exc_info=ValueError("why"))
"""
ESCAPED = r"a\nERROR forged \x1b[31m \u2028 \udcff"


@pytest.fixture
def logged(tmp_path):
    def logged(level="info", style="text", rank=0, journal=None):
        with (tmp_path / "log").open("w+") as file:
            status = os.fstat(file.fileno())
            stream = journal or "0:0"
            subprocess.run(
                [sys.executable, "-c", PROGRAM, level, style, str(rank)],
                env=os.environ | {"JOURNAL_STREAM": stream.format(status)},
                stderr=file,
                check=True,
            )
        return (tmp_path / "log").read_text().splitlines()

    return logged


def test_text_has_one_line_for_each_event(logged):
    lines = [re.fullmatch(r"\d\d-\d\d \d\d:\d\d:\d\d (.*)", line)[1] for line in logged()]
    assert lines == [ESCAPED, "WARNING careful", "ERROR failed", "ERROR ValueError: why"]


def test_the_journal_gets_priorities_and_no_time(logged):
    assert logged("debug", rank=2, journal="{0.st_dev}:{0.st_ino}") == [
        "<7>[rank 2] detail",
        f"<6>[rank 2] {ESCAPED}",
        "<4>[rank 2] careful",
        "<3>[rank 2] failed",
        "<3>[rank 2] ValueError: why",
    ]


def test_the_level_leaves_out_the_rest(logged):
    assert [line.split()[2] for line in logged("error")] == ["ERROR", "ERROR"]


def test_json(logged):
    info, warning, error = map(json.loads, logged(style="json", rank=1))
    assert datetime.fromisoformat(info.pop("time")).tzinfo
    message = HOSTILE.replace("\udcff", r"\udcff")
    assert info == {"level": "info", "rank": 1, "message": message, "status": 200}
    assert (warning["level"], error["traceback"]) == ("warning", "ValueError: why")
