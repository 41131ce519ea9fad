"""Several ranks inside another server's process, one model after another."""

import json
import os
import re
import subprocess
import sys

from tests import reference
from tests.forking import FRESH
from tests.servers import ROOT


def test_faults_are_typed_errors_and_nothing_is_left_behind(tiny):
    result = subprocess.run(
        [sys.executable, "-m", "tests.library.host_application", tiny.folder],
        cwd=ROOT,
        env=os.environ | FRESH | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (result.returncode, result.stderr) == (0, "")
    seen = json.loads(result.stdout)
    assert re.match(r"Rank 1 \(pid \d+\) was killed by SIGKILL", seen["died in the hook"])
    assert re.match(r"Rank 1 .* was killed by SIGKILL while serving", seen["died serving"])
    assert seen["served"] == [3, reference.greedy(tiny, [1, 2, 3], 8)]
    assert seen["after"] == seen["before"]
