"""What `nvidia-smi` says of the GPUs. Asking it opens no CUDA context, and it can be killed."""

import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from aioinfer.errors import UnavailableError

_MIB = 1 << 20


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    pci_address: str
    """The address in the form that sysfs uses."""
    driver: str
    total_bytes: int | None
    """None if the driver reports no size, as for a GPU that shares the host's memory."""
    used_bytes: int | None


@dataclass(frozen=True)
class Holder:
    gpu_uuid: str
    pid: int
    program: str
    """The program's name without its arguments, which may be secret."""
    used_bytes: int | None


@dataclass(frozen=True)
class Smi:
    """Every method raises `UnavailableError` unless it gets an answer within `timeout` seconds."""

    timeout: float

    def gpus(self) -> list[Gpu]:
        fields = "index,uuid,pci.bus_id,driver_version,memory.total,memory.used,name"
        return [
            Gpu(int(index), uuid, name, bus.lower()[-12:], driver, _bytes(total), _bytes(used))
            for index, uuid, bus, driver, total, used, name in self._query("gpu", fields)
        ]

    def holders(self) -> list[Holder]:
        rows = self._query("compute-apps", "pid,gpu_uuid,used_memory,process_name")
        return [
            Holder(uuid, int(pid), name if name[:1] == "[" else name.split(" ")[0], _bytes(used))
            for pid, uuid, used, name in rows
        ]

    def links(self) -> dict[tuple[int, int], str]:
        """For each pair of indices: NV# for NVLink, or else the PCIe route, such as PIX or SYS."""
        return _matrix(self._run("topo", "-m"))

    def peer_access(self) -> dict[tuple[int, int], str]:
        """For each pair of indices: OK, or the code of the reason why not."""
        return _matrix(self._run("topo", "-p2p", "r"))

    def _query(self, subject: str, fields: str) -> list[list[str]]:
        """Query `fields`, of which the first must be a number and only the last may hold commas."""
        text = self._run(f"--query-{subject}={fields}", "--format=csv,noheader,nounits")
        rows = (line.split(", ", fields.count(",")) for line in text.splitlines())
        return [row for row in rows if row[0].isdecimal() and len(row) > fields.count(",")]

    def _run(self, *arguments: str) -> str:
        try:
            process = subprocess.Popen(
                ["nvidia-smi", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
        except OSError as error:
            raise UnavailableError(
                f"nvidia-smi cannot be run: {error.strerror}. Install NVIDIA's driver and its "
                "utilities, or put them on PATH."
            ) from None
        try:
            text: str = process.communicate(timeout=self.timeout)[0]
        except subprocess.TimeoutExpired:
            process.kill()
            with suppress(subprocess.TimeoutExpired):  # stuck in the driver, it is never reaped
                process.communicate(timeout=1)
            raise UnavailableError(
                f"nvidia-smi did not answer within {self.timeout:g} s. Look for Xid errors in "
                "`dmesg`, and start nvidia-persistenced if it is only slow."
            ) from None
        if process.returncode:
            reason = text.strip().partition("\n")[0].partition(". ")[0].rstrip(".")
            raise UnavailableError(
                f"nvidia-smi ended with status {process.returncode}: {reason}. Reboot if the "
                "driver was just upgraded, or else look for NVRM in `dmesg`."
            )
        return text


def visible(gpus: Sequence[Gpu], setting: str | None) -> list[Gpu]:
    """The GPUs that CUDA_VISIBLE_DEVICES names, in its order, up to its first bad entry."""
    if setting is None:
        return list(gpus)

    def find(entry: str) -> Gpu | None:
        by_uuid = entry.startswith("GPU-")
        found = [
            g for g in gpus if (g.uuid.startswith(entry) if by_uuid else str(g.index) == entry)
        ]
        return found[0] if len(found) == 1 else None

    named = takewhile(bool, (find(entry.strip()) for entry in setting.split(",")))
    return list(dict.fromkeys(filter(None, named)))


def _bytes(mebibytes: str) -> int | None:
    return int(mebibytes) * _MIB if mebibytes.isdecimal() else None


def _matrix(text: str) -> dict[tuple[int, int], str]:
    """Parse a table of `nvidia-smi topo`. Network cards may follow the GPUs' rows and columns."""
    rows = re.findall(r"^ *GPU(\d+)[ \t]+(?!GPU)(\S.*)$", text, re.MULTILINE)
    indices = [int(index) for index, _ in rows]
    return {
        (int(index), other): cell
        for index, cells in rows
        for other, cell in zip(indices, cells.split(), strict=False)
    }
