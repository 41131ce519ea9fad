"""What stands between two PCI devices that write to each other: the IOMMU, and ACS."""

import struct
from pathlib import Path

_DEVICES = "sys/bus/pci/devices"
_FIRST_EXTENDED_CAPABILITY = 0x100
_UNPRIVILEGED_BYTES = 64  # all of the configuration space that the kernel shows to other users
_ACS = 0x000D
_ACS_CONTROL = 6
_ACS_REDIRECTS = 0b1100  # requests and completions between peers go up to the root complex


def iommu_translates(address: str, root: Path = Path("/")) -> bool:
    """Whether the IOMMU translates this device's addresses, and is not off or in passthrough."""
    try:
        return (root / _DEVICES / address / "iommu_group/type").read_text().startswith("DMA")
    except OSError:
        return False


def bridges_above(address: str, root: Path = Path("/")) -> list[str]:
    devices = root / _DEVICES
    path = (devices / address).resolve()
    return [up.name for up in reversed(path.parents) if up.name and (devices / up.name).exists()]


def acs_redirects(bridge: str, root: Path = Path("/")) -> bool | None:
    """Whether ACS on a bridge redirects peer traffic, or None if this user cannot read that."""
    try:
        space = (root / _DEVICES / bridge / "config").read_bytes()
    except OSError:
        return None
    if len(space) <= _UNPRIVILEGED_BYTES:
        return None
    offset = _FIRST_EXTENDED_CAPABILITY
    seen = set()
    while _FIRST_EXTENDED_CAPABILITY <= offset <= len(space) - 8 and offset not in seen:
        seen.add(offset)
        kind, link = struct.unpack_from("<HH", space, offset)
        if kind == _ACS:
            return bool(space[offset + _ACS_CONTROL] & _ACS_REDIRECTS)
        offset = link >> 4 & ~3
    return False
