"""`aioinfer doctor` as real processes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from bench.models import LLAMA_8B
from tests.cli.fake_gpus import gpu, install, smi_script
from tests.lifecycle.faults import inject
from tests.servers import ROOT, Server, is_gone, wait_for


def doctor(*flags, env=None):
    return subprocess.run(
        [sys.executable, "-m", "aioinfer", "doctor", "--port=0", *map(str, flags)],
        cwd=ROOT,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", **(env or {})},
        capture_output=True,
        text=True,
        timeout=300,
    )


def statuses(report):
    return {check: finding["status"] for check, finding in report["findings"].items()}


def test_two_ranks_as_json_without_secrets_or_weights(tiny, tmp_path):
    noisy = """
        RANK and os.write(1, b"a library's own words")
        from aioinfer.actors.rank import Rank
        before(Rank, "_load")(lambda *_: os.abort())
    """
    secrets = {"HF_TOKEN": "hunter2", "NCCL_PLUGIN_TOKEN": "hunter2", "NCCL_ALGO": "Ring"}
    flags = "-tp", 2, "--json", "--cpu-offload-gb", 8
    done = doctor(tiny.folder, *flags, env=inject(tmp_path, noisy) | secrets)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert "own words" in done.stderr and "hunter2" not in done.stdout + done.stderr
    assert report["ok"] and report["versions"]["torch"]
    assert report["environment"]["NCCL_ALGO"] == "Ring"
    assert "NCCL_SOCKET_IFNAME" not in report["environment"]  # ours, not the user's
    for check in ("port", "shared memory", "devices", "collective", "model"):
        assert statuses(report)[check] == "ok"
    assert statuses(report)["flags"] == "warning"
    assert "--cpu-offload-gb is not supported" in report["findings"]["flags"]["detail"]
    collective = report["findings"]["collective"]
    assert "2 ranks" in collective["detail"] and "gloo" in collective["detail"]
    assert min(collective["figures"].values()) > 0


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_no_api_key_shows_in_the_report_or_the_logs(tiny, tmp_path, log_format):
    """Keys come from every source, and the port is held by a server with one in its command."""
    (tmp_path / "flags.yaml").write_text("api-key: hunter2-file")
    env = {"VLLM_API_KEY": "hunter2-vllm", "AIOINFER_API_KEY": "hunter2-own"}
    flags = [tiny.folder, "--config", tmp_path / "flags.yaml", "--api-key", "hunter2-flag"]
    flags += ["--log-level", "debug", "--log-format", log_format, "--enable-log-requests"]
    with Server(*flags, env=env) as server:
        done = doctor(*flags, "--json", f"--port={server.port}", env=env)
        server.ready()
        for key, status in (("hunter2-flag", 200), ("hunter2-wrong", 401)):
            headers = {"Authorization": f"Bearer {key}"}
            path = f"/v1/completions?api_key={key}"
            assert server.call(path, {"prompt": "a"}, headers=headers)[0] == status
        with socket.create_connection(("127.0.0.1", server.port), 20) as malformed:
            malformed.sendall(b"GET / HTTP/1.1\r\nAuthorization : Bearer hunter2-flag\r\n\r\n")
            assert b" 400 " in malformed.recv(100)
        server.process.terminate()
        assert server.wait() == 0
        assert "POST /v1/completions 401" in server.log and "hunter2" not in server.log
    assert f"pid {server.pid} " in json.loads(done.stdout)["findings"]["port"]["detail"]
    assert "hunter2" not in done.stdout + done.stderr


def test_every_fault_is_told_with_its_cure(tmp_path):
    no_gpu = {"PATH": install(tmp_path, smi_script([gpu(0, used=40000)])), "CC": "no-such-cc"}
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = doctor(tmp_path, "--device=cuda", f"--port={port}", env=no_gpu)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    for expected in (
        rf"FAILED +port +Port {port} .* pid {os.getpid()} .*\n +Stop that",
        r"WARNING +driver +Driver 580\.65\.06.*\n +Check CUDA_VISIBLE_DEVICES",
        r"FAILED +C compiler .*no-such-cc.*\n +Set CC",
        r"FAILED +devices .*hides every GPU\.\n +Unset it",
        r"FAILED +model .*has no config\.json\.\n +Name a checkpoint",
        r"would not start\. See: port, C compiler, devices, model\.",
    ):
        assert re.search(expected, done.stdout), done.stdout


def test_a_rank_that_hangs_is_named_and_the_model_is_still_checked(tmp_path):
    LLAMA_8B.save(tmp_path)
    hangs = """
        from aioinfer.machine.device import Device
        from aioinfer.distributed import probe
        Device.memory_share = lambda *_: 1 << 30
        before(probe, "probe")(lambda *_: RANK and hang())
    """
    flags = ["-tp", 2, "--load-format=dummy", "--startup-timeout=8", "--json"]
    done = doctor(tmp_path, *flags, env=inject(tmp_path, hangs))
    findings = json.loads(done.stdout)["findings"]
    assert done.returncode == 1
    assert findings["collective"]["status"] == findings["model"]["status"] == "failed"
    assert "does not fit" in findings["model"]["detail"]
    pid = re.search(r"rank 1 \(pid (\d+)\) is stuck", findings["collective"]["detail"])[1]
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


def test_it_falls_back_as_the_server_would(tiny, tmp_path):
    corrupts = """
        pose_as_nccl()
        import torch.distributed as dist
        before(dist, "send")(lambda x, *_: "NCCL_P2P_DISABLE" in os.environ or x.zero_())
    """
    done = doctor(tiny.folder, "-pp", 2, "--json", env=inject(tmp_path, corrupts))
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    first = report["findings"]["transport 1"]
    assert first["status"] == "warning" and "NCCL_P2P_DISABLE=1" in first["cure"]
    assert "wrong values" in first["detail"] and "aioinfer doctor" not in first["detail"]
    assert statuses(report)["port"] == statuses(report)["collective"] == "ok"
    assert "NCCL_P2P_DISABLE" not in report["environment"]


@pytest.mark.parametrize(("number", "device"), [(signal.SIGINT, "cpu"), (signal.SIGTERM, "cuda")])
def test_a_signal_ends_it_and_its_children(tiny, tmp_path, number, device):
    """The child is a rank on a CPU, and otherwise an nvidia-smi that hangs."""
    env = {"PATH": install(tmp_path, "#!/bin/sh\nexec sleep 100\n")}
    with Server("doctor", tiny.folder, "-tp", 2, "--device", device, env=env) as process:
        children = wait_for(process.descendants)
        process.process.send_signal(number)
        assert process.wait() == 128 + number
        assert all(map(is_gone, children)) and "Traceback" not in process.log
