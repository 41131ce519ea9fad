"""--enable-torch-symm-mem, with real ranks over gloo and stand-ins for torch's kernels."""

import json
import os
import re
import subprocess
import sys

import pytest

from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.distributed.probe import SymmMemProbe
from aioinfer.machine.device import Device
from aioinfer.specs.parallel import ParallelState
from tests import reference
from tests.kernels.dry_run import AbsentPeers
from tests.lifecycle.faults import inject
from tests.servers import ROOT, Server

FLAGS = ("-tp", 2, "--enable-torch-symm-mem")
STAND_INS = """
pose_as_nccl()
from tests.distributed.kernels_over_gloo import Kernels
from aioinfer.distributed import probe
probe._REPLAYS = 1
kernels = Kernels()
"""

CASES = """
import json, torch
from aioinfer.config.server import Config
from aioinfer.machine.device import Device
from aioinfer.distributed.collectives import Collectives
from aioinfer.specs.parallel import ParallelState
from aioinfer.base.progress import Progress

rank, parallel = int(sys.argv[1]), ParallelState(int(sys.argv[1]), 2, 1)
collectives = Collectives(parallel, Device(), Progress())
collectives.connect(collectives.file_store(sys.argv[2]))

def one_bit(out):
    out[:1].view(torch.uint8)[0] ^= rank

def stale(out, seen={}):
    out.copy_(seen.setdefault((out.dtype, out.shape), out.clone()))

def raises(out):
    if rank == 1 and len(kernels.calls) == 8:
        raise RuntimeError("peer access is not supported\\nwith a C++ stack")

def slow(out):
    kernels.clock += 13_000 * (rank == 1)

def slow_if_large(out):
    kernels.clock += 20_000 * (out.nbytes > 1024)

def right(out):
    pass

for spoil in (one_bit, stale, raises, slow, slow_if_large, right):
    kernels.spoil, kernels.calls = spoil, []
    config = Config(tensor_parallel_size=2)
    adopted, report = probe.SymmMemProbe(config, collectives, parallel, Device()).run(Progress())
    kernels.calls = []
    ones = [torch.ones(size) for size in (4, 5, 256, 1024, 1028)] + [torch.ones(8).half()]
    assert all((collectives.all_reduce(x) == 2).all() for x in ones)
    print(json.dumps([spoil.__name__, [adopted, report, kernels.calls]]), flush=True)
os._exit(0)
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """By case, each rank's verdict, its report, and the sizes that it then sent that way."""
    folder = tmp_path_factory.mktemp("symm-mem")
    env = os.environ | inject(folder, STAND_INS) | {"GLOO_SOCKET_IFNAME": "lo"}
    code = f"from sitecustomize import *\n{CASES}"
    commands = [[sys.executable, "-c", code, rank, folder / "store"] for rank in "01"]
    ranks = [subprocess.Popen(each, env=env, cwd=ROOT, stdout=subprocess.PIPE) for each in commands]
    try:
        outputs = [rank.communicate(timeout=240)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (dict(map(json.loads, re.findall(rb'(?m)^\[".*', out))) for out in outputs)
    return {case: (first[case], second[case]) for case in first}


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("one_bit", "its sums differ between ranks"),
        ("stale", "its sums are wrong"),
        ("raises", "peer access is not supported."),
        ("slow", "no faster"),
    ],
)
def test_every_rank_stays_with_nccl_if_one_finds_a_fault(outcomes, case, reason):
    assert [(adopted, sizes) for adopted, _, sizes in outcomes[case]] == [(False, [])] * 2
    assert reason in outcomes[case][1][1]


@pytest.mark.parametrize(
    ("case", "sizes"), [("right", [16, 1024, 4096]), ("slow_if_large", [16, 1024])]
)
def test_it_takes_only_the_sizes_and_types_that_it_is_good_for(outcomes, case, sizes):
    assert [(adopted, sent) for adopted, _, sent in outcomes[case]] == [(True, sizes)] * 2


def test_a_server_that_adopts_it_equals_transformers(tiny, tmp_path):
    marks = f"""{STAND_INS}
from aioinfer.runner.model_runner import ModelRunner
@before(ModelRunner, "forward")
def _(*_):
    kernels.spoil = lambda out: open({str(tmp_path / "used")!r}, "w").close()
"""
    with Server(tiny.folder, *FLAGS, "--dtype", "float32", env=inject(tmp_path, marks)) as server:
        assert server.ready().tokens([1, 2], max_tokens=8) == [reference.greedy(tiny, [1, 2], 8)]
        assert "use symmetric memory: 1 KiB in 5.0 us against NCCL's 19.0" in server.log
        assert (tmp_path / "used").exists()


@pytest.mark.slow
def test_doctor_starts_over_without_it_after_a_hang_and_keeps_peer_to_peer(tiny, tmp_path):
    env = os.environ | inject(tmp_path, f"{STAND_INS}kernels.spoil = lambda out: hang()")
    flags = [tiny.folder, *FLAGS, "--json", "--port=0", "--startup-timeout=25"]
    command = [sys.executable, "-m", "aioinfer", "doctor", *map(str, flags)]
    done = subprocess.run(command, env=env, cwd=ROOT, stdout=subprocess.PIPE, timeout=240)
    findings = json.loads(done.stdout)["findings"]
    assert "while probing symmetric memory" in findings["transport 1"]["detail"]
    assert "AIOINFER_SYMM_MEM=0" in findings["transport 1"]["cure"]
    assert "transport 2" not in findings and findings["collective"]["status"] == "ok"
    assert findings["symm-mem"]["status"] == "warning"
    assert done.returncode == 0


@pytest.mark.parametrize(
    ("settings", "guest", "reason"),
    [({"max_restarts": 1}, False, "--max-restarts"), ({}, True, "only once")],
)
def test_a_process_that_may_meet_new_peers_stays_with_nccl(settings, guest, reason):
    device, parallel = Device(), ParallelState(0, 2, 1)
    device.backend = "nccl"
    config = Config(tensor_parallel_size=2, **settings)
    probe = SymmMemProbe(config, AbsentPeers(parallel), parallel, device)
    adopted, report = probe.run(Progress(), guest)
    assert not adopted and reason in report
