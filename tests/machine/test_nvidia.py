"""A folder stands in for the machine, and a compiled stub for the driver's library."""

import subprocess

import pytest

from aioinfer.errors import ConfigError, UnavailableError
from aioinfer.machine.nvidia import has_gpu, why_unusable

CARD = "sys/bus/pci/devices/0000:17:00.0"
ON_BUS = {f"{CARD}/vendor": "0x10de\n", f"{CARD}/class": "0x030200\n"}
WORKING = ON_BUS | {"dev/nvidia0": "", "dev/nvidiactl": ""}


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "container", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def driver(folder, cuda, status):
    library = str(folder / "libcuda.so.1")
    source = (
        f"int cuDriverGetVersion(int *version) {{ *version = {cuda}; return 0; }}"
        f"int cuInit(unsigned flags) {{ return {status}; }}"
    )
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return library


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param({}, False, id="nothing"),
        pytest.param(WORKING, True, id="working"),
        pytest.param(ON_BUS, True, id="no driver"),
        pytest.param(ON_BUS | {f"{CARD}/vendor": "0x1002\n"}, False, id="another vendor"),
        pytest.param(ON_BUS | {f"{CARD}/class": "0x068000\n"}, False, id="a bridge"),
        pytest.param(ON_BUS | {".dockerenv": "", "dev/nvidiactl": ""}, False, id="not given one"),
        pytest.param({".dockerenv": "", "dev/nvidia5": ""}, True, id="given one"),
        pytest.param({"dev/dxg": "", "usr/lib/wsl/lib/libcuda.so.1": ""}, True, id="WSL"),
        pytest.param({"dev/dxg": ""}, False, id="WSL, another vendor"),
    ],
)
def test_has_gpu(tmp_path, files, expected):
    assert has_gpu(machine(tmp_path, files)) == expected


def test_a_card_kept_for_a_virtual_machine_is_not_ours(tmp_path):
    (machine(tmp_path, ON_BUS) / CARD / "driver").symlink_to("../../drivers/vfio-pci")
    assert not has_gpu(tmp_path)


def test_a_pod_without_a_gpu_on_a_node_with_some(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "set")
    assert not has_gpu(machine(tmp_path, ON_BUS))
    assert "--gpus all" in str(why_unusable("13.0", tmp_path))


@pytest.mark.parametrize(("visible", "expected"), [("", False), ("-1", False), ("typo", True)])
def test_hidden_gpus(tmp_path, monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert has_gpu(machine(tmp_path, WORKING)) == expected


@pytest.mark.parametrize(
    ("files", "visible", "torch", "answer", "kind", "words"),
    [
        ({}, None, None, None, ConfigError, "No NVIDIA GPU"),
        (WORKING, "", "13.0", None, ConfigError, "hides every GPU"),
        (WORKING, None, None, None, ConfigError, "CPU-only build"),
        (ON_BUS, None, "13.0", None, ConfigError, "Install NVIDIA's driver"),
        (ON_BUS, None, "13.0", (0, 34), ConfigError, "Install NVIDIA's driver"),
        (WORKING, "0", "13.0", (12020, 0), ConfigError, r"CUDA 12\.2.*580.*make install"),
        (WORKING, None, "12.6", (11040, 0), ConfigError, r"CUDA 11\.4.*525 or later\)\. To"),
        (WORKING, "7", "12.6", (12020, 100), ConfigError, "'7' names no usable GPU"),
        (WORKING, "0,0", "13.0", (13000, 101), ConfigError, "'0,0' names no usable GPU"),
        (ON_BUS, "0", "13.0", (13000, 100), UnavailableError, "CUDA error 100"),
        (WORKING, "0", "12.6", (12020, 802), UnavailableError, "fabricmanager"),
        (WORKING, None, "13.0", (13000, 803), UnavailableError, "Reboot"),
        (WORKING, None, "13.0", (13000, 999), UnavailableError, "nvidia-smi"),
    ],
)
def test_why_unusable(tmp_path, monkeypatch, files, visible, torch, answer, kind, words):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    library = driver(tmp_path, *answer) if answer else str(tmp_path / "absent.so")
    with pytest.raises(kind, match=f"{words}.*--device cpu"):
        raise why_unusable(torch, machine(tmp_path, files), library)
