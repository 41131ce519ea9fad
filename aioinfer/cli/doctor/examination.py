"""Runs every check in turn, and prints what it finds."""

import math
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

import msgspec
import psutil
from msgspec.structs import replace

from aioinfer.actors.process import STOP_SIGNALS
from aioinfer.actors.transport import Fallback, next_fallback
from aioinfer.base.bar import avoid_resource_tracker
from aioinfer.base.progress import Progress
from aioinfer.cli import process
from aioinfer.cli.doctor import host
from aioinfer.cli.doctor.dry_run import DryRun
from aioinfer.cli.doctor.findings import Finding, Report, Status
from aioinfer.cli.doctor.gpus import GpuChecks
from aioinfer.cli.doctor.patience import run_check
from aioinfer.cli.doctor.plan import PlanChecks
from aioinfer.cli.flags import Invocation
from aioinfer.errors import TransportError
from aioinfer.machine import nvidia
from aioinfer.machine.smi import Smi

_REPORT_VARIABLE = "AIOINFER_DOCTOR_REPORT"  # passes the findings so far across an exec
_SMI_SECONDS = 30
_STDOUT, _STDERR = 1, 2


def run_doctor(invocation: Invocation) -> int:
    """Return the exit status: 1 if anything would stop the server."""
    for number in STOP_SIGNALS:
        signal.signal(number, _interrupt)
    process.release_stop_signals()
    avoid_resource_tracker()
    return int(not _Examination(invocation).run(invocation.warnings).ok)


def _interrupt(number: int, _: object) -> NoReturn:
    children = psutil.Process().children()
    for child in children:
        with suppress(psutil.Error):
            child.kill()
    psutil.wait_procs(children, timeout=2)
    process.exit_now(128 + number)


class _Examination:
    def __init__(self, invocation: Invocation) -> None:
        self._config = config = invocation.config
        self._models = invocation.models
        self._as_json = invocation.json
        if self._models:  # the machine's checks are for the model with the most ranks
            self._config = replace(max(self._models, key=lambda x: x.devices_per_host), devices=())
        self._server_config = config
        self._progress = Progress()
        kept = os.environ.pop(_REPORT_VARIABLE, None)
        self._environment = dict(os.environ)  # before the ranks add to it
        self._report = (
            msgspec.json.decode(kept, type=Report) if kept else Report.begin(config, os.environ)
        )
        # gloo and NCCL write to stdout, from every rank.
        self._stdout = os.fdopen(os.dup(_STDOUT), "wb")
        os.dup2(_STDERR, _STDOUT)

    def run(self, flag_warnings: Sequence[str]) -> Report:
        if not self._report.findings:
            if flag_warnings:
                self._add("flags", Finding("warning", " ".join(flag_warnings)))
            self._examine_machine()
        self._rehearse()
        if self._as_json:
            self._print(msgspec.json.format(msgspec.json.encode(self._report)).decode() + "\n")
        else:
            self._print(f"\n{self._report.verdict()}\n")
        return self._report

    def _examine_machine(self) -> None:
        config = self._config
        on_gpu = config.device == "cuda" or (config.device == "auto" and nvidia.has_gpu())
        self._check("port", partial(host.port, config))
        if config.keys_file is not None:
            self._check("keys file", partial(host.keys_file, config.keys_file))
        if folder := config.kv_offloading_dir:
            self._check("KV folder", partial(host.kv_folder, folder, config.kv_offloading_dir_size))
        if on_gpu:
            gpus = GpuChecks(config, Smi(min(_SMI_SECONDS, config.startup_timeout / 3)))
            self._check("driver", gpus.driver, "warning")
            self._check("GPU memory", gpus.memory, "warning")
            self._check("peer access", gpus.peer_access, "warning")
            self._check("IOMMU", gpus.iommu, "warning")
            self._check("ACS", gpus.acs, "warning")
        else:
            why = "--device cpu was given" if config.device == "cpu" else "No NVIDIA GPU is visible"
            self._add("driver", Finding("skipped", f"{why}, so the server would run on the CPU."))
        self._check("shared memory", partial(host.shared_memory, config, on_gpu))
        self._check("memlock", partial(host.memlock, config, on_gpu), "warning")
        self._check("C compiler", partial(host.compiler, config, on_gpu))

    def _rehearse(self) -> None:
        dry_run = DryRun(self._config)
        # The leader holds this deadline, and can name the rank that misses it.
        self._add("devices", run_check(dry_run.open_devices, self._progress, math.inf, "failed"))
        fallback = next_fallback(self._environment, str(dry_run.error))
        if fallback and isinstance(dry_run.error, TransportError):
            self._start_over(dry_run.collective(), fallback)
        self._add("collective", dry_run.collective())
        if self._config.enable_torch_symm_mem:
            self._add("symm-mem", dry_run.symm_mem())
        # The model comes last: transformers imports torch, which two threads must not do at once.
        if not self._models:
            self._check("model", partial(dry_run.model, self._progress))
            return
        checks = PlanChecks(self._server_config, self._progress)
        for number, config in enumerate(self._models, 1):
            on_error: Status = "warning" if config.on_demand else "failed"
            self._check(f"model {number}", partial(checks.model, config), on_error)
        self._check("plan", checks.plan)
        for number, finding in enumerate(checks.places(), 1):
            self._add(f"place {number}", finding)

    def _start_over(self, failure: Finding, fallback: Fallback) -> NoReturn:
        """Exec again with a fallback, as the server would, since NCCL reads its settings once."""
        cure = (
            f"{failure.cure} Meanwhile the server starts over with {fallback}, "
            f"{fallback.cost}. That is tried next."
        )
        attempt = sum(check.startswith("transport") for check in self._report.findings) + 1
        self._add(f"transport {attempt}", Finding("warning", failure.detail, cure))
        os.dup2(self._stdout.fileno(), _STDOUT)
        kept = msgspec.json.encode(self._report).decode()
        news = {fallback.variable: fallback.value, _REPORT_VARIABLE: kept}
        process.reexec(self._environment | news, keep=[])

    def _check(self, name: str, check: Callable[[], Finding], on_error: Status = "failed") -> None:
        self._add(name, run_check(check, self._progress, self._config.startup_timeout, on_error))

    def _add(self, check: str, finding: Finding) -> None:
        if not self._as_json and self._report.findings.get(check) != finding:
            self._print(finding.lines(check))
        self._report.findings[check] = finding
        if finding.status == "failed":
            self._report.ok = False

    def _print(self, text: str) -> None:
        try:
            self._stdout.write(text.encode())
            self._stdout.flush()
        except BrokenPipeError:
            process.exit_now(128 + signal.SIGPIPE)
