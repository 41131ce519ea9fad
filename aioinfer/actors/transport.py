"""NCCL's and gloo's settings, NCCL's own account of a failure, and what to try next."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Fallback:
    variable: str
    value: str
    related: tuple[str, ...]
    """Other variables for the same choice. If the user has set one, this fallback is skipped."""
    cost: str
    symptom: str = ""
    """A pattern that the failure's message must hold."""

    def __str__(self) -> str:
        return f"{self.variable}={self.value}"


_OWN_FDS = "/proc/self/fd/"
_SYMM_MEM = r"probing symmetric memory"
_NVLS = r"\bNVLS|multicast"  # older NCCLs say it only by their source file, transport/nvls.cc

_FALLBACKS = (
    Fallback("AIOINFER_SYMM_MEM", "0", (), "without symmetric memory", _SYMM_MEM),
    Fallback(
        "NCCL_NVLS_ENABLE",
        "0",
        (),
        "without NVLink SHARP. Tensors still pass over NVLink, and large all-reduces are a "
        "little slower",
        _NVLS,
    ),
    Fallback(
        "NCCL_P2P_DISABLE",
        "1",
        ("NCCL_P2P_LEVEL",),
        "without peer-to-peer. Tensors will pass through host memory, which is a little slower "
        "than PCIe peer-to-peer and much slower than NVLink",
    ),
    Fallback(
        "NCCL_SHM_DISABLE",
        "1",
        (),
        "without shared memory. Tensors that cannot go peer-to-peer will pass through loopback "
        "sockets, which makes -tp several times slower and costs -pp little",
    ),
)

_CAUSES = (
    (_SYMM_MEM, "NCCL itself works, so leave out --enable-torch-symm-mem."),
    (
        _NVLS,
        "NVLink SHARP (NVLS) cannot be set up, which is usually the fault of NVIDIA's Fabric "
        "Manager. Check `systemctl status nvidia-fabricmanager`.",
    ),
    (
        r"/dev/shm|shared memory|No space left",
        "/dev/shm is probably too small. Give it 1 GiB (in Docker, --shm-size=1g or --ipc=host).",
    ),
    (r"out of memory", "A GPU is probably full. `aioinfer doctor` shows who holds its memory."),
    (r"Duplicate GPU", "Two ranks share a GPU. Check CUDA_VISIBLE_DEVICES."),
    (r"ibv_reg_mr|memlock", "Too little memory may be locked. Set LimitMEMLOCK=infinity."),
    (
        r"driver version is insufficient",
        "The NVIDIA driver is older than this build of NCCL needs. Run `aioinfer doctor`.",
    ),
    (
        r"no socket interface|Bootstrap",
        "NCCL found no network interface. Bring loopback up, or check NCCL_SOCKET_IFNAME.",
    ),
)

# torch's watchdog threads would abort the process, which may be an application's, with no
# diagnosis. The leader's watchdog notices all that those threads would.
_NO_ABORTS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}

_NCCL_SETTINGS = {
    # NCCL's health service would answer anyone on the host at the fixed port 28028.
    "NCCL_RAS_ENABLE": "0",
    # An algorithm would otherwise connect at its first use, too late for the probe's fallbacks.
    "NCCL_RUNTIME_CONNECT": "0",
    # A capture would otherwise register buffers with the peers, and hang if one of them failed.
    "NCCL_GRAPH_REGISTER": "0",
}


class NcclLog:
    """An anonymous file for one rank's NCCL warnings, which can be read while the rank hangs."""

    def __init__(self) -> None:
        self.fd = os.memfd_create("nccl-log")

    def warnings(self) -> dict[str, str]:
        """Map each warning's text to the place in NCCL's source that wrote it."""
        size = os.fstat(self.fd).st_size
        text = os.pread(self.fd, 1 << 16, max(0, size - (1 << 16))).decode(errors="replace")
        found = re.findall(r"(?:(\S+:\d+) (?:\(\S+\) )?)?NCCL WARN (.*\S)", text)
        return {words: place for place, words in found}


def quote_warnings(logs: Mapping[int, NcclLog]) -> str:
    """Return a few warnings as sentences for an error. Warnings with a known cause come first."""
    sentences: dict[str, str] = {}
    for rank, log in logs.items():
        for words, place in log.warnings().items():
            source = f" ({place})" if place else ""
            sentences.setdefault(words, f' NCCL on rank {rank} said: "{words}"{source}.')
    return "".join(sorted(sentences.values(), key=lambda each: not _known_cause(each))[:4])


def rank_environment(
    environment: Mapping[str, str], log: NcclLog, interface: str = "lo"
) -> dict[str, str]:
    """Return the variables to add to a rank's environment. The user's own are never replaced."""
    settings = _user_settings(environment)
    exact = interface if interface == "lo" else f"={interface}"  # to NCCL, eth1 is also eth10
    wanted = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": exact}
    wanted |= _NO_ABORTS | _NCCL_SETTINGS
    if "NCCL_DEBUG" not in settings:
        wanted |= {"NCCL_DEBUG": "WARN", "NCCL_DEBUG_FILE": f"{_OWN_FDS}{log.fd}"}
    return {name: value for name, value in wanted.items() if name not in settings}


def drop_log_settings(environment: dict[str, str]) -> None:
    """Remove what names another model's `NcclLog` in this process. A child lacks that file."""
    if environment.get("NCCL_DEBUG_FILE", "").startswith(_OWN_FDS):
        del environment["NCCL_DEBUG_FILE"]
        environment.pop("NCCL_DEBUG", None)


def next_fallback(environment: Mapping[str, str], symptoms: str) -> Fallback | None:
    """An earlier start's fallback is in the environment too, so each is tried once."""
    settings = _user_settings(environment)
    for fallback in _FALLBACKS:
        is_open = settings.isdisjoint((fallback.variable, *fallback.related))
        if is_open and re.search(fallback.symptom, symptoms, re.IGNORECASE):
            return fallback
    return None


def likely_cause(symptoms: str, hosts: int) -> str:
    if cause := _known_cause(symptoms):
        return cause
    if hosts > 1:
        return (
            "If `aioinfer doctor` passes on each host, look between them: open the firewall, "
            "check NCCL_SOCKET_IFNAME, or try NCCL_IB_DISABLE=1."
        )
    if re.search("does not complete|wrong values", symptoms):
        return "PCIe peer-to-peer is probably broken by the IOMMU or by ACS. Run `aioinfer doctor`."
    return "Run `aioinfer doctor`, or start again with NCCL_DEBUG=INFO."


def _known_cause(symptoms: str) -> str | None:
    causes = (cause for pattern, cause in _CAUSES if re.search(pattern, symptoms, re.IGNORECASE))
    return next(causes, None)


def _user_settings(environment: Mapping[str, str]) -> set[str]:
    """Return the names that are set in the environment or in NCCL's configuration files."""
    names = set(environment)
    own = environment.get("NCCL_CONF_FILE") or f"{environment.get('HOME', '')}/.nccl.conf"
    for file in (own, "/etc/nccl.conf"):
        with suppress(OSError):
            text = Path(file).read_text(errors="replace")
            names.update(re.findall(r"^(NCCL_\w+)=", text, re.MULTILINE))
    return names
