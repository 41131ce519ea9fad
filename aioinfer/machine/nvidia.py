"""Whether this process is meant to use an NVIDIA GPU, and why it cannot."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

from aioinfer.errors import AioinferError, ConfigError, UnavailableError

_PCI_VENDOR = "0x10de"
_PCI_DISPLAY_CLASS = "0x03"
_CONTAINER_MARKS = (".dockerenv", "run/.containerenv", "run/systemd/container")
_FIRST_DRIVER = {12: 525, 13: 580}
"""A build of torch runs on any driver of its CUDA major version, or a later one."""

# What cuInit returns, from cuda.h.
_STUB_LIBRARY = 34
_NO_DEVICE = 100
_INVALID_DEVICE = 101
_SYSTEM_NOT_READY = 802
_DRIVER_MISMATCH = 803

_OR_CPU = "To run on the CPU instead, pass --device cpu."


def has_gpu(root: Path = Path("/")) -> bool:
    """Whether a GPU is present. A broken driver must cause an error, not a silent CPU run."""
    return not _hidden() and _present(root)


def why_unusable(
    torch_cuda_version: str | None, root: Path = Path("/"), library: str = "libcuda.so.1"
) -> AioinferError:
    """The error to raise once torch has said that CUDA is not available."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if _hidden():
        return ConfigError(f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU. Unset it. {_OR_CPU}")
    if not _present(root):
        hint = " Give the container one (docker: --gpus all)." if _in_container(root) else ""
        return ConfigError(f"No NVIDIA GPU was found.{hint} {_OR_CPU}")
    if torch_cuda_version is None:
        return ConfigError(
            "This machine has an NVIDIA GPU, but torch is a CPU-only build. Install a CUDA build: "
            f"`pip uninstall torch`, then `make install`. {_OR_CPU}"
        )
    if (answer := _ask_driver(library)) is None:
        return ConfigError(
            f"This machine has an NVIDIA GPU, but its driver's {library} is missing. Install "
            f"NVIDIA's driver; a container also needs the NVIDIA Container Toolkit. {_OR_CPU}"
        )
    driver_cuda, status = answer
    needed = int(torch_cuda_version.split(".")[0])
    if 0 < driver_cuda // 1000 < needed:
        upgrade = (
            f"version {_FIRST_DRIVER[needed]} or later" if needed in _FIRST_DRIVER else "the latest"
        )
        other_build = ", or run `make install`, which picks torch's CUDA 12.6 build for this one"
        return ConfigError(
            f"torch is built for CUDA {torch_cuda_version}, but the NVIDIA driver goes only to "
            f"CUDA {driver_cuda // 1000}.{driver_cuda % 1000 // 10}. Install a newer driver "
            f"({upgrade}){other_build if driver_cuda // 1000 == 12 else ''}. {_OR_CPU}"
        )
    if visible is not None and status in (_NO_DEVICE, _INVALID_DEVICE) and _has_device_files(root):
        return ConfigError(
            f"CUDA_VISIBLE_DEVICES={visible!r} names no usable GPU. Give indices or UUIDs from "
            f"`nvidia-smi -L`, each once and separated by commas, or unset it. {_OR_CPU}"
        )
    return UnavailableError(f"The NVIDIA driver is not ready. {_advice(status)} {_OR_CPU}")


def _advice(status: int) -> str:
    if status == _SYSTEM_NOT_READY:
        return "GPUs joined by NVSwitch wait for `systemctl start nvidia-fabricmanager`."
    if status == _DRIVER_MISMATCH:
        return "Its library and kernel module differ, as they do after an upgrade. Reboot."
    reason = f"CUDA error {status}" if status else "torch found no GPU"
    return (
        f"Starting it failed ({reason}). Check that `nvidia-smi` works and that this user may open "
        "/dev/nvidia*, then start again."
    )


def _ask_driver(library: str) -> tuple[int, int] | None:
    """The newest CUDA that the driver runs (12040 is 12.4), and the status of starting it."""
    try:
        cuda = ctypes.CDLL(library)
    except OSError:
        return None
    version = ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    status = cuda.cuInit(0)
    return None if status == _STUB_LIBRARY else (version.value, status)


def _hidden() -> bool:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible is not None and visible.strip() in ("", "-1")


def _present(root: Path) -> bool:
    # A container sees its host's PCI bus, whether or not it was given a card.
    return _has_device_files(root) or (not _in_container(root) and _on_pci_bus(root))


def _has_device_files(root: Path) -> bool:
    under_wsl = (root / "dev/dxg").exists() and (root / "usr/lib/wsl/lib/libcuda.so.1").exists()
    return under_wsl or any(root.glob("dev/nvidia[0-9]*"))


def _in_container(root: Path) -> bool:
    return (
        "container" in os.environ
        or "KUBERNETES_SERVICE_HOST" in os.environ
        or any((root / mark).exists() for mark in _CONTAINER_MARKS)
    )


def _on_pci_bus(root: Path) -> bool:
    for card in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            if (
                (card / "vendor").read_text().strip() == _PCI_VENDOR
                and (card / "class").read_text().startswith(_PCI_DISPLAY_CLASS)
                and (card / "driver").resolve().name != "vfio-pci"  # kept for a virtual machine
            ):
                return True
    return False
