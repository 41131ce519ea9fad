"""The cores that this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores in the affinity mask, or the cgroup's quota if that is less."""
    cores = {_core_of(cpu, root) for cpu in os.sched_getaffinity(0)}
    return max(1, math.floor(min([len(cores), *_quotas(root)])))


def near(pci_address: str, root: Path = Path("/")) -> set[int]:
    """The allowed CPUs on a PCI device's NUMA node, or all the allowed ones if it has none."""
    allowed = os.sched_getaffinity(0)
    local: set[int] = set()
    with suppress(OSError, ValueError):
        spans = (root / "sys/bus/pci/devices" / pci_address / "local_cpulist").read_text()
        for span in spans.split(","):
            first, _, last = span.partition("-")
            local.update(range(int(first), int(last or first) + 1))
    return allowed & local or allowed


def confine(cpus: set[int]) -> None:
    """Keep this process's threads, and so the memory that they touch first, on these CPUs."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # the thread has just ended
            os.sched_setaffinity(int(thread.name), cpus)


def _core_of(cpu: int, root: Path) -> str:
    try:
        return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def _quotas(root: Path) -> Iterator[float]:
    """Yield the CPU quota, in cores, of this process's cgroup and of each one above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / up for up in (group, *group.parents)):
            with suppress(OSError, ValueError):  # no such controller, or no limit
                if controllers:  # cgroup v1
                    quota = (folder / "cpu.cfs_quota_us").read_text()
                    period = (folder / "cpu.cfs_period_us").read_text()
                else:
                    quota, period = (folder / "cpu.max").read_text().split()
                if int(quota) > 0:
                    yield int(quota) / int(period)
