"""Ranks over real NCCL, with nothing downloaded.

On a single GPU two ranks share it, and NCCL, told that they are on two hosts, joins them by
loopback sockets. With AIOINFER_TEST_OVER_GLOO=1 the same tests run on the CPU, without NCCL.
"""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch

from tests.families import FAMILIES
from tests.lifecycle.faults import inject
from tests.servers import ROOT, Server
from tests.tiny import make_checkpoint

pytestmark = pytest.mark.gpu

OVER_GLOO = os.environ.get("AIOINFER_TEST_OVER_GLOO") == "1"
PROMPTS = [[n, *range(n * 9)] for n in range(8)]
FLAGS = [
    f"--device={'cpu' if OVER_GLOO else 'cuda'}",
    "--dtype=float32",
    "--max-num-seqs=8",
    "--max-num-batched-tokens=32",
    "--kv-cache-memory-bytes=16M",
    "--gpu-memory-utilization=0.4",
    "--startup-timeout=40",
]

ON_ONE_DEVICE = """
    os.environ["NCCL_HOSTID"] = f"aioinfer-test-{RANK}"
    from aioinfer.machine import device
    from aioinfer.specs.parallel import ParallelState
    open_device = device.open_device
    device.open_device = lambda config, _, guest: open_device(config, ParallelState(), guest)
"""


@dataclass
class Machine:
    gpus: int
    env: dict


@pytest.fixture(autouse=True)
def device():
    """Replaces the folder's own: only the ranks open a device."""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    gpus = 0 if OVER_GLOO else torch.cuda.device_count()
    if not (gpus or OVER_GLOO):
        pytest.skip("NCCL not run: torch finds no CUDA device")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
    env = {"CUDA_VISIBLE_DEVICES": visible}
    if gpus < 2:
        env |= inject(tmp_path_factory.mktemp("one-device"), ON_ONE_DEVICE)
        env |= {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_IB_DISABLE": "1"}
    return Machine(gpus, env)


@pytest.fixture(scope="module")
def findings(machine, tiny):
    """The doctor runs the server's own probe, here over every GPU."""
    command = [sys.executable, "-m", "aioinfer", "doctor", tiny.folder, "--json", "--port=0"]
    command += [f"-tp={max(2, machine.gpus)}", *FLAGS]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | machine.env, stdout=subprocess.PIPE)
    findings = json.loads(done.stdout)["findings"]
    assert findings["devices"]["status"] == "ok", findings["devices"]
    detail = findings["collective"]["detail"]
    if machine.gpus == 1 and "Duplicate GPU" in detail:
        pytest.skip(f"NCCL not run: it refuses two ranks on one GPU. {detail}")
    return findings


@pytest.fixture(scope="module")
def tokens_of(machine, findings, tiny):
    assert findings["collective"]["status"] == "ok", findings["collective"]["detail"]

    def run(*flags, folder=tiny.folder):
        with Server(folder, *FLAGS, *flags, env=machine.env) as server:
            server.ready()
            greedy = server.tokens(PROMPTS, max_tokens=16)
            drawn = server.tokens(PROMPTS, max_tokens=16, temperature=1.2, top_p=0.9, seed=3)
            server.process.terminate()
            assert server.wait() == 0
            assert "SLOWER" not in server.log  # so a GPU ran Triton's kernels, in graphs
        return greedy, drawn

    return run


@pytest.fixture(scope="module")
def one_ranks_tokens(tokens_of):
    return tokens_of()


def test_the_probe_passes_and_collectives_are_timed(machine, findings, record_property):
    collective = findings["collective"]
    assert collective["status"] == "ok", collective["detail"]
    assert f"over {'gloo' if OVER_GLOO else 'nccl'}." in collective["detail"]
    assert "transport 1" not in findings, findings["transport 1"]["detail"]
    figures = {"ranks": max(2, machine.gpus), "gpus": machine.gpus, **collective["figures"]}
    for name, value in figures.items():
        record_property(name, value)


@pytest.mark.parametrize("flags", ["-tp 2", "-pp 2", "-tp 2 --enable-torch-symm-mem"])
def test_two_ranks_give_one_ranks_tokens(tokens_of, one_ranks_tokens, flags):
    """On one GPU, torch refuses symmetric memory, and the ranks must go on without it."""
    assert tokens_of(*flags.split()) == one_ranks_tokens


def test_ranks_that_share_out_a_latent_cache_give_one_ranks_tokens(tokens_of, tmp_path):
    family, settings = FAMILIES["deepseek-v3.2"]
    make_checkpoint(tmp_path, family, **settings | {"first_k_dense_replace": 2})
    assert tokens_of("-tp=2", "-dcp=2", folder=tmp_path) == tokens_of(folder=tmp_path)


@pytest.mark.parametrize("harm", ["kill", "suspend"])
def test_a_restart_changes_no_token(machine, tiny, one_ranks_tokens, record_property, harm):
    """Rank 0 is left inside a collective, which it has to abort."""
    flags = "-tp=2", "--max-restarts=1", "--step-timeout=5"
    with Server(tiny.folder, *FLAGS, *flags, env=machine.env) as server:
        getattr(server.ready().worker(1), harm)()
        assert server.tokens(PROMPTS, max_tokens=16) == one_ranks_tokens[0]
        record_property(f"{harm}_pause_s", float(re.search(r"Recovered in (\S+) s", server.log)[1]))
        assert "SLOWER" not in server.log
