"""Checks the GPUs through nvidia-smi and sysfs. These checks only warn; the dry run decides."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import combinations
from pathlib import Path

import psutil

from aioinfer.base.units import gib
from aioinfer.cli.doctor.findings import Finding
from aioinfer.config.server import Config
from aioinfer.machine import pci
from aioinfer.machine.smi import Gpu, Holder, Smi, visible

_NO_PEER_ACCESS = {
    "CNS": "the chipset does not support it",
    "GNS": "the GPU does not support it",
    "TNS": "the topology does not support it",
    "DR": "a setting of the driver disables it",
}
_NO_CARDS = "nvidia-smi named no GPU for the ranks."
_NO_PCIE = "No two ranks' GPUs depend on PCIe peer-to-peer."
_OR_NO_P2P = "NCCL_P2P_DISABLE=1 avoids the problem, at some cost in speed."


class GpuChecks:
    """Call the checks in order, since each uses what the earlier ones have found."""

    def __init__(self, config: Config, smi: Smi, root: Path = Path("/")) -> None:
        self._config = config
        self._smi = smi
        self._root = root
        self._used: list[Gpu] = []
        self._over_pcie: list[Gpu] = []

    def driver(self) -> Finding:
        gpus = self._smi.gpus()
        setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        if not gpus:
            return Finding("warning", "nvidia-smi lists no GPU.", "Look for NVRM in `dmesg`.")
        self._used = visible(gpus, setting)[: self._config.devices_per_host]
        cards = Counter(gpu.name for gpu in gpus)
        listing = ", ".join(f"{count} x {name}" for name, count in cards.items())
        detail = f"Driver {gpus[0].driver}, with {listing}."
        if (setting or "").startswith("MIG-"):
            return Finding("ok", f"{detail} CUDA_VISIBLE_DEVICES names a MIG instance.")
        if len(self._used) < self._config.devices_per_host:
            return Finding(
                "warning",
                f"{detail} The ranks need {self._config.devices_per_host}, "
                f"and see {len(self._used)}.",
                "Check CUDA_VISIBLE_DEVICES against `nvidia-smi -L`, or lower -tp or -pp.",
            )
        by_index = not (setting or "").startswith("GPU-")
        if len(cards) > 1 and by_index and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            return Finding(
                "warning",
                f"{detail} CUDA numbers unlike cards fastest first, and nvidia-smi does not.",
                "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or name GPUs by UUID.",
            )
        return Finding("ok", f"{detail} The ranks take {_names(self._used)}.")

    def memory(self) -> Finding:
        if not self._used:
            return Finding("skipped", _NO_CARDS)
        holders = self._smi.holders()
        sentences = []
        crowded = False
        for gpu in self._used:
            text = f"GPU {gpu.index} does not report its memory"
            others = [_describe(each) for each in holders if each.gpu_uuid == gpu.uuid]
            if gpu.total_bytes is not None and gpu.used_bytes is not None:
                free = gpu.total_bytes - gpu.used_bytes
                text = f"GPU {gpu.index} has {gib(free)} of {gib(gpu.total_bytes)} free"
                if free < gpu.total_bytes * min(self._config.gpu_memory_utilization, 0.98):
                    crowded = True
                    others = others or ["a process that cannot be seen from here"]
            sentences.append(
                f"{text}, and is used by {', '.join(others)}." if others else f"{text}."
            )
        if not crowded:
            return Finding("ok", " ".join(sentences))
        return Finding(
            "warning",
            " ".join(sentences),
            "The server will get less than its --gpu-memory-utilization. Stop the other "
            "processes, or choose other GPUs with CUDA_VISIBLE_DEVICES.",
        )

    def peer_access(self) -> Finding:
        if len(self._used) < 2:
            return Finding("skipped", "There are no two GPUs to connect.")
        pairs = {(a.index, b.index): (a, b) for a, b in combinations(self._used, 2)}
        links = self._smi.links()
        access = self._smi.peer_access()
        pcie = [pair for pair in pairs if not links.get(pair, "").startswith("NV")]
        if os.environ.get("NCCL_P2P_DISABLE") == "1":
            return Finding("skipped", "NCCL_P2P_DISABLE=1 turns peer-to-peer off.")
        peers = (gpu for pair in pcie if access.get(pair) == "OK" for gpu in pairs[pair])
        self._over_pcie = list(dict.fromkeys(peers))
        if denied := [pair for pair in pairs if access.get(pair) != "OK"]:
            reason = _NO_PEER_ACCESS.get(access.get(denied[0], ""), "nvidia-smi gives no reason")
            return Finding(
                "warning",
                f"{len(denied)} of {len(pairs)} pairs of GPUs have no peer access, such as "
                f"{_names(pairs[denied[0]])}: {reason}. Their tensors pass through host memory.",
                "If that is too slow, use -pp, which sends far less than -tp, or choose GPUs that "
                "`nvidia-smi topo -p2p r` marks OK.",
            )
        return Finding(
            "ok",
            f"Every pair of GPUs has peer access: {len(pairs) - len(pcie)} over NVLink and "
            f"{len(pcie)} over PCIe.",
        )

    def iommu(self) -> Finding:
        if not self._over_pcie:
            return Finding("skipped", _NO_PCIE)
        behind = [g for g in self._over_pcie if pci.iommu_translates(g.pci_address, self._root)]
        if not behind:
            return Finding("ok", "The IOMMU is off for these GPUs, or passes their addresses on.")
        return Finding(
            "warning",
            f"The IOMMU translates addresses for {_names(behind)}, which can hang or corrupt "
            "peer-to-peer transfers.",
            f"On bare metal, add iommu=pt to the kernel's command line and reboot. {_OR_NO_P2P}",
        )

    def acs(self) -> Finding:
        if not self._over_pcie:
            return Finding("skipped", _NO_PCIE)
        redirects = {
            bridge: pci.acs_redirects(bridge, self._root)
            for gpu in self._over_pcie
            for bridge in pci.bridges_above(gpu.pci_address, self._root)
        }
        if bridges := [bridge for bridge, on in redirects.items() if on]:
            return Finding(
                "warning",
                f"ACS on {', '.join(bridges)} sends peer-to-peer transfers through the CPU, which "
                "can slow or hang them.",
                "On bare metal, turn ACS off in the firmware, or until the next boot run `setpci "
                f"-s {bridges[0]} ECAP_ACS+0x6.w=0` for each bridge. That ends the isolation of "
                f"devices that virtual machines need. {_OR_NO_P2P}",
            )
        if None in redirects.values():
            return Finding("skipped", "Only root can read ACS settings.", "Run this with sudo.")
        if not redirects:
            return Finding("skipped", "sysfs shows no PCI bridge above these GPUs.")
        return Finding("ok", "No bridge above these GPUs redirects peer-to-peer transfers.")


def _names(gpus: Iterable[Gpu]) -> str:
    indices = [str(gpu.index) for gpu in gpus]
    return f"GPU{'s' if len(indices) > 1 else ''} {', '.join(indices)}"


def _describe(holder: Holder) -> str:
    facts = [holder.program]
    with suppress(psutil.Error):
        facts.append(f"user {psutil.Process(holder.pid).username()}")
    if holder.used_bytes is not None:
        facts.append(gib(holder.used_bytes))
    return f"pid {holder.pid} ({', '.join(facts)})"
