"""The doctor's checks one by one, on machines that are made up."""

import os
import resource
import shutil
import socket
import threading
from types import SimpleNamespace

import psutil
import pytest

from aioinfer.base.progress import Progress
from aioinfer.cli.doctor import host, patience
from aioinfer.cli.doctor.gpus import GpuChecks
from aioinfer.config.server import Config
from aioinfer.errors import UnavailableError
from aioinfer.machine import pci
from aioinfer.machine.smi import Smi, visible
from tests.cli.fake_gpus import bridge_config, gpu, install, smi_script, sysfs

TWO = Config(tensor_parallel_size=2)
FOUR = [gpu(index) for index in range(4)]


@pytest.fixture
def examine(tmp_path, monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NCCL_P2P_DISABLE"):
        monkeypatch.delenv(name, raising=False)

    def run(gpus, config=TWO, **answers):
        monkeypatch.setenv("PATH", install(tmp_path, smi_script(gpus, **answers)))
        checks = GpuChecks(config, Smi(30), tmp_path)
        names = ("driver", "memory", "peer_access", "iommu", "acs")
        return SimpleNamespace(**{name: getattr(checks, name)() for name in names})

    return run


def test_a_sound_machine(examine, tmp_path):
    sysfs(tmp_path, 4, "identity", bridge_config(0))
    found = examine(FOUR)
    assert {finding.status for finding in vars(found).values()} == {"ok"}
    assert "580.65.06, with 4 x NVIDIA L40S. The ranks take GPUs 0, 1." in found.driver.detail


@pytest.mark.parametrize(
    ("setting", "indices"),
    [("3, 1", [3, 1]), ("GPU-2a,GPU-0abc-def", [2, 0]), ("1,9,2", [1]), ("GPU-", []), ("", [])],
)
def test_cuda_visible_devices(examine, setting, indices):
    examine(FOUR)
    assert [each.index for each in visible(Smi(30).gpus(), setting)] == indices


def test_too_few_gpus_and_unlike_ones(examine):
    assert "need 2, and see 1" in examine([gpu(0)]).driver.detail
    assert "PCI_BUS_ID" in examine([gpu(0), gpu(1, name="NVIDIA A2")]).driver.cure


def test_holders_are_named_without_their_arguments(examine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    gpus = [gpu(0, used=40960), gpu(1, used=20480), gpu(2, used=30720)]
    holders = [
        {"gpu_uuid": gpus[n]["uuid"], "pid": os.getpid(), "process_name": name, "used_memory": used}
        for n, name, used in [(0, "elsewhere", 40960), (1, "vllm\x1b[2J --key a, b", 20480)]
    ]
    memory = examine(gpus, holders=holders).memory
    assert memory.status == "warning" and "CUDA_VISIBLE_DEVICES" in memory.cure
    user = psutil.Process().username()
    assert memory.detail == (
        f"GPU 1 has 24.99 GiB of 44.99 GiB free, and is used by pid {os.getpid()} (vllm\\x1b[2J, "
        f"user {user}, 20.00 GiB). GPU 2 has 14.99 GiB of 44.99 GiB free, and is used by a "
        "process that cannot be seen from here."
    )


def test_a_gpu_that_does_not_report_its_memory(examine):
    memory = examine([gpu(0, used="[N/A]", total="[N/A]")], Config()).memory
    assert (memory.status, memory.detail) == ("ok", "GPU 0 does not report its memory.")


@pytest.mark.parametrize(
    ("iommu", "config", "statuses"),
    [
        ("DMA-FQ", bridge_config(0x1D), ("warning", "warning")),
        ("DMA", bridge_config(0x1D)[:64], ("warning", "skipped")),
        (None, bridge_config(0x01), ("ok", "ok")),
        (None, bytes(256), ("ok", "ok")),
    ],
    ids=["both on", "not root", "no redirects", "not PCI Express"],
)
def test_iommu_and_acs(examine, tmp_path, iommu, config, statuses):
    sysfs(tmp_path, 4, iommu, config)
    found = examine(FOUR)
    assert (found.iommu.status, found.acs.status) == statuses
    assert ("iommu=pt" in found.iommu.cure) == (found.iommu.status == "warning")
    if found.acs.status == "warning":
        assert "ACS on 0000:00:00.0, 0000:00:01.0 sends" in found.acs.detail


def test_a_dead_bridge_whose_capabilities_link_to_themselves(tmp_path):
    sysfs(tmp_path, 1, None, bytes(256) + b"\x01\x00\x01\x10" * 960)
    assert pci.acs_redirects("0000:00:00.0", tmp_path) is False


def test_only_pcie_peers_mind_the_iommu(examine, tmp_path):
    sysfs(tmp_path, 4, "DMA", bridge_config(0x1D))
    paired = {"link": lambda a, b: "NV4" if a // 2 == b // 2 else "SYS"}
    assert examine(FOUR, **paired).iommu.status == "skipped"
    found = examine(FOUR, Config(tensor_parallel_size=4), **paired)
    assert "2 over NVLink and 4 over PCIe" in found.peer_access.detail
    assert found.iommu.status == "warning"

    found = examine(FOUR, access=lambda a, b: "CNS")
    assert found.peer_access.status == "warning" and "chipset" in found.peer_access.detail
    assert found.iommu.status == "skipped"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo 'Driver/library version mismatch'; exit 18", "status 18: Driver/library.*Reboot"),
        ("exec sleep 100", "did not answer within 1 s"),
    ],
)
def test_nvidia_smi_fails_or_hangs(tmp_path, monkeypatch, script, message):
    monkeypatch.setenv("PATH", install(tmp_path, f"#!/bin/sh\n{script}\n"))
    before = psutil.Process().children()
    with pytest.raises(UnavailableError, match=message):
        Smi(1).gpus()
    assert psutil.Process().children() == before


def test_a_free_socket_is_not_left_behind_and_a_live_one_is(tmp_path_factory):
    path = tmp_path_factory.mktemp("uds") / "s"
    finding = host.port(Config(uds=str(path)))
    assert (finding.status, finding.detail) == ("ok", f"The socket {path} is free.")
    assert not list(path.parent.iterdir())
    with socket.create_server(str(path), family=socket.AF_UNIX):
        with pytest.raises(UnavailableError, match=f"in use by pid {os.getpid()} "):
            host.port(Config(uds=str(path)))
        assert path.is_socket()


@pytest.mark.parametrize(
    ("mebibytes", "on_gpu", "status"),
    [
        (64, False, "ok"),
        (64, True, "warning"),
        (16, False, "warning"),
        (1, False, "failed"),
        (1024, True, "ok"),
    ],
)
def test_dev_shm(monkeypatch, mebibytes, on_gpu, status):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=mebibytes << 20))
    finding = host.shared_memory(TWO, on_gpu)
    assert finding.status == status
    assert ("--shm-size=1g" in finding.cure) == (status != "ok")


def test_memlock_matters_only_with_rdma(tmp_path, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    assert host.memlock(TWO, True, tmp_path).status == "ok"
    (tmp_path / "sys/class/infiniband/mlx5_0").mkdir(parents=True)
    assert "LimitMEMLOCK=infinity" in host.memlock(TWO, True, tmp_path).cure


def test_a_check_that_hangs_or_breaks_is_a_finding(monkeypatch):
    monkeypatch.setattr(patience.faulthandler, "dump_traceback_later", lambda *_, **__: None)
    never = threading.Event()
    assert (
        "no progress for 0.2 s" in patience.run_check(never.wait, Progress(), 0.2, "failed").detail
    )
    assert "ZeroDivisionError" in patience.run_check(lambda: 1 / 0, Progress(), 9, "failed").detail
    never.set()
