"""The Makefile and its script, in a copy whose Python, pip and nvidia-smi are stand-ins."""

import os
import shutil
import signal
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
TOOLS = ["sh", "make", "sed", "cat", "cksum", "dirname", "rm", "mkdir", "cp", "timeout", "sleep"]

PYTHON = r"""
site=.venv/lib/python3.11/site-packages
case "$*" in
--version) echo "Python $version" ;;
*"version_info <"*) [ "$version" != 3.10.12 ] ;;
*ensurepip*) [ -z "$NO_VENV" ] ;;
*print*) echo python3.11 ;;
"-m venv .venv") mkdir -p .venv/bin; cp "$0" .venv/bin/python; : >.venv/bin/pip ;;
"-m pip "*)
    echo "$*" >>pip.log
    [ -z "$PIP_FAILS" ] || exit 1
    case "$*" in
    *+cu126*) rm -rf $site; mkdir -p $site/torch-2.13.0+cu126.dist-info ;;
    *) [ -d $site ] || mkdir -p $site/torch-2.13.0.dist-info ;;
    esac ;;
*)
    trap 'echo stopped; exit' TERM
    printf '%s\n' "$@"
    for tenth in $STAY; do sleep 0.1; done ;;
esac
"""


class Machine:
    def __init__(self, folder):
        self.bin, self.project = folder / "bin", folder / "a project"
        self.bin.mkdir()
        shutil.copytree(ROOT / "scripts", self.project / "scripts")
        for name in ("Makefile", "pyproject.toml", "constraints.txt"):
            shutil.copy(ROOT / name, self.project)
        for tool in TOOLS:
            (self.bin / tool).symlink_to(shutil.which(tool))
        self.add_python("python3", "3.11.7")

    def add(self, name, script):
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def add_python(self, name, version):
        self.add(name, f"version={version}\n{PYTHON}")

    def add_gpus(self, driver, capability="9.0"):
        self.add(
            "nvidia-smi",
            f'case "$1" in *driver_version) x={driver} ;; *) x={capability} ;; esac\n'
            "echo $x; echo $x",
        )

    def start(self, *arguments, **environment):
        return subprocess.Popen(
            ["make", "-s", *arguments],
            cwd=self.project,
            env={"PATH": str(self.bin), **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def make(self, *arguments, fails=False, **environment):
        process = self.start(*arguments, **environment)
        output, errors = process.communicate(timeout=60)
        assert bool(process.returncode) == fails, errors
        return errors if fails else output.splitlines()

    @property
    def installs(self):
        log = self.project / "pip.log"
        return log.read_text().splitlines() if log.exists() else []


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_serve_installs_then_passes_its_arguments(machine):
    model = "my models/it's; here"
    output = machine.make("serve", f"MODEL={model}", "ARGS=--port 8001")
    assert output == ["-m", "aioinfer", "--model", model, "--port", "8001"]
    [install] = machine.installs
    assert install.endswith("--constraint constraints.txt --editable .")


def test_installs_only_when_out_of_date(machine):
    assert machine.make("serve") == ["-m", "aioinfer"]
    command = " ".join(machine.make("test", "ARGS=-x"))
    markers = "-m not slow and not offline"
    assert command == f"-m pytest -n auto --dist worksteal --ignore tests/bench {markers} -x"
    assert machine.installs[1].endswith(".[dev]")
    os.utime(machine.project / "pyproject.toml")
    machine.make("serve")
    machine.make("test")
    assert len(machine.installs) == 2

    with (machine.project / "constraints.txt").open("a") as constraints:
        constraints.write("six==1.17.0\n")
    machine.make("serve")
    assert len(machine.installs) == 3
    shutil.rmtree(machine.project / ".venv/lib")  # as if torch were uninstalled
    machine.make("serve")
    assert len(machine.installs) == 4


def test_a_failed_install_is_tried_again(machine):
    assert "pip could not install" in machine.make("serve", fails=True, PIP_FAILS="1")
    machine.make("serve")
    assert len(machine.installs) == 2


@pytest.mark.parametrize(
    ("driver", "cuda_12"),
    [("535.183.01", True), ("550.54.15", True), ("575.57", True), ("580.65.06", False)],
)
def test_the_driver_picks_the_build_of_torch(machine, driver, cuda_12):
    machine.add_gpus(driver)
    machine.make("serve")
    machine.make("serve")
    [install] = machine.installs
    assert ("torch==2.13.0+cu126 --extra-index-url" in install) == cuda_12


def test_the_build_is_corrected_once_a_broken_driver_works(machine):
    machine.add("nvidia-smi", "echo 'NVML library version: 535.183'; exit 18")
    machine.make("serve")
    machine.add_gpus("535.183.01")
    machine.make("serve")
    machine.add_gpus("580.65.06")  # which runs the older build too
    machine.make("serve")
    assert ["cu126" in install for install in machine.installs] == [False, True]


def test_blackwell_on_an_old_driver_is_refused(machine):
    machine.add_gpus("570.124.06", capability="10.0")
    assert "Install driver 580" in machine.make("serve", fails=True)
    assert not machine.installs


def test_an_old_python_is_refused_unless_a_newer_one_is_there(machine):
    machine.add_python("python3", "3.10.12")
    assert "3.11 or later, and python3 is Python 3.10.12" in machine.make("test", fails=True)
    machine.add_python("python3.12", "3.12.3")
    assert "3.10.12" in machine.make("test", "PYTHON=python3", fails=True)
    machine.make("test")
    assert "3.12.3" in (machine.project / ".venv/bin/python").read_text()


def test_a_missing_venv_module_is_named(machine):
    assert "apt install python3.11-venv" in machine.make("serve", fails=True, NO_VENV="1")
    assert not (machine.project / ".venv").exists()


def test_a_venv_whose_python_is_gone_is_named(machine):
    machine.make("serve")
    python = machine.project / ".venv/bin/python"
    python.unlink()
    python.symlink_to("removed")
    assert "Delete .venv" in machine.make("serve", fails=True)


def test_a_signal_to_make_reaches_the_server(machine):
    with machine.start("serve", STAY="x " * 100) as process:
        assert process.stdout.readline() == "-m\n"
        process.send_signal(signal.SIGTERM)
        assert process.stdout.read().split() == ["aioinfer", "stopped"]


def test_every_dependency_is_pinned_within_its_range():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pairs = [line.split("==") for line in lines if not line.startswith("#")]
    pins = {canonicalize_name(name): version for name, version in pairs}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for text in project["dependencies"] + project["optional-dependencies"]["dev"]:
        requirement = Requirement(text)
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier
