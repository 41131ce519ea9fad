"""A script that answers as nvidia-smi does, and a folder laid out as sysfs is."""

import json
import os
import struct
import sys

_SCRIPT = """#!{python} -SE
import json, sys
answers = json.loads({answers!r})
question = sys.argv[1].partition("=")
if question[0] == "topo":
    print(answers[" ".join(sys.argv[1:])])
else:
    assert sys.argv[2:] == ["--format=csv,noheader,nounits"]
    for row in answers[question[0]]:
        print(", ".join(str(row[field]) for field in question[2].split(",")))
"""


def gpu(index, used=0, name="NVIDIA L40S", total=46068):
    return {
        "index": index,
        "uuid": f"GPU-{index}abc-def",
        "name": name,
        "pci.bus_id": f"00000000:{index}A:00.0",
        "driver_version": "580.65.06",
        "memory.total": total,
        "memory.used": used,
    }


def install(folder, script):
    """Return the PATH on which `script` is nvidia-smi."""
    (folder / "nvidia-smi").write_text(script)
    (folder / "nvidia-smi").chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def smi_script(gpus, holders=(), link=lambda a, b: "PIX", access=lambda a, b: "OK"):
    indices = range(len(gpus))
    names = "\t".join(f"GPU{index}" for index in indices)

    def cells(a, cell, own):
        return "\t".join(own if a == b else cell(a, b) for b in indices)

    legend = ["", "Legend:", "", "  X    = Self"]
    links = [f"\t\x1b[4m{names}\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m"]
    links += [f"GPU{a}\t{cells(a, link, ' X ')}\tSYS\t0-63\t0\t\tN/A" for a in indices]
    links += ["NIC0\t" + "SYS\t" * len(gpus) + " X "]
    peers = [
        f" \t\x1b[4m{names}\t\x1b[0m",
        *(f" GPU{a}\t{cells(a, access, 'X')}\t" for a in indices),
    ]
    answers = {
        "--query-gpu": gpus,
        "--query-compute-apps": list(holders),
        "topo -m": "\n".join(links + legend),
        "topo -p2p r": "\n".join(peers + legend),
    }
    return _SCRIPT.format(python=sys.executable, answers=json.dumps(answers))


def bridge_config(acs_control):
    """Error reporting at 0x100 links to ACS at 0x148, whose every feature is supported."""
    space = bytearray(4096)
    struct.pack_into("<I", space, 0x100, 0x148 << 20 | 1 << 16 | 0x0001)
    struct.pack_into("<IHH", space, 0x148, 1 << 16 | 0x000D, 0x5F, acs_control)
    return bytes(space)


def sysfs(root, count, iommu, config):
    """GPU n is behind bridge 0000:00:0n.0."""
    devices = root / "sys/bus/pci/devices"
    devices.mkdir(parents=True)
    for index in range(count):
        bridge = root / f"sys/devices/pci0000:00/0000:00:0{index}.0"
        card = bridge / f"0000:{index}a:00.0"
        card.mkdir(parents=True)
        (bridge / "config").write_bytes(config)
        if iommu:
            (card / "iommu_group").mkdir()
            (card / "iommu_group/type").write_text(f"{iommu}\n")
        for device in bridge, card:
            (devices / device.name).symlink_to(device)
    return root
