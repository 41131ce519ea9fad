"""Cores, quotas and NUMA nodes, on a made-up machine of 8 cores with two threads each."""

import os
import subprocess
import sys

import pytest

from aioinfer.machine import cpus
from tests.servers import ROOT

CARD = "0000:81:00.0"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.fixture
def allow(tmp_path, monkeypatch):
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    write(tmp_path, {topology.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)})
    return lambda allowed: monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))


@pytest.mark.parametrize(("allowed", "cores"), [(range(16), 8), ([0, 8], 1), ([0, 1, 9], 2)])
def test_threads_of_one_core_count_once(tmp_path, allow, allowed, cores):
    allow(allowed)
    assert cpus.usable_cores(tmp_path) == cores
    assert cpus.usable_cores(tmp_path / "no sysfs") == len(allowed)


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "350000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "600000 100000", "a/cpu.max": "100000 50000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "c/cpu.max": "100000 100000"}, 8),
        ("0::/a:b", {"a:b/cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("5:memory:/a\n4:cpu,cpuacct:/a\n0::/", v1("cpu,cpuacct/a", 400_000), 4),
        ("4:cpu,cpuacct:/docker/id", v1("cpu,cpuacct", 200_000), 2),  # its own group is the root
        ("4:cpu,cpuacct:/a", v1("cpu,cpuacct/a", -1), 8),
    ],
)
def test_the_tightest_quota_above_the_process_holds(tmp_path, allow, membership, files, cores):
    allow(range(16))
    write(tmp_path, {"proc/self/cgroup": membership})
    write(tmp_path / "sys/fs/cgroup", files)
    assert cpus.usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("local", "allowed", "near"),
    [
        ("4-7,12-15", range(16), {4, 5, 6, 7, 12, 13, 14, 15}),
        ("1,4-7", range(6), {1, 4, 5}),
        ("4-7", [0, 1], {0, 1}),
        ("", [0, 1], {0, 1}),
    ],
)
def test_a_cards_node_within_what_is_allowed(tmp_path, allow, local, allowed, near):
    allow(allowed)
    write(tmp_path, {f"sys/bus/pci/devices/{CARD}/local_cpulist": local})
    assert cpus.near(CARD, tmp_path) == near
    assert cpus.near("0000:00:00.0", tmp_path) == set(allowed)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is only one CPU")
def test_confining_reaches_threads_that_already_run():
    code = """if True:
        import os, threading
        from aioinfer.machine import cpus
        thread = threading.Thread(target=threading.Event().wait, daemon=True)
        thread.start()
        one = {max(os.sched_getaffinity(0))}
        cpus.confine(one)
        assert os.sched_getaffinity(0) == os.sched_getaffinity(thread.native_id) == one
    """
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
