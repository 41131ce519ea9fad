"""The server's own start, with the real ranks, up to where it would read weights."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import uvloop
from msgspec.structs import replace

from aioinfer.actors.commands import AllReduceSpeed, MeasureAllReduce
from aioinfer.actors.leader import Leader
from aioinfer.actors.lifecycle import Lifecycle
from aioinfer.actors.protocol import Connected, Opened
from aioinfer.base.progress import Progress
from aioinfer.checkpoint.files import expand
from aioinfer.cli.doctor.findings import Finding
from aioinfer.config.server import Config
from aioinfer.errors import AioinferError
from aioinfer.loader.find import check_fit, find_checkpoint, find_weights
from aioinfer.loader.vision import with_vision_fallback
from aioinfer.machine.capability import for_capability, old_gpu_notice
from aioinfer.text.loading import load_tokenizer


@dataclass
class DryRun:
    """How far the ranks got. Call `open_devices` first, which does all work on the ranks."""

    config: Config
    devices: Sequence[Opened] = field(default_factory=list)
    capability: int | None = None
    connected: Connected = field(default_factory=Connected)
    measured: AllReduceSpeed | None = None
    error: AioinferError | None = None

    def open_devices(self) -> Finding:
        # The loop is never closed, because a device thread stuck in NCCL may still call on it.
        uvloop.new_event_loop().run_until_complete(self._run())
        if not self.devices:
            assert self.error is not None
            return Finding.of_error(self.error)
        names = ", ".join(dict.fromkeys(device.device_name for device in self.devices))
        detail = f"Each rank opened its device: {len(self.devices)} x {names}."
        if notice := old_gpu_notice(self.capability):
            return Finding("warning", f"{detail} {notice}", "Use an A100, an A10 or a later GPU.")
        return Finding("ok", detail)

    def collective(self) -> Finding:
        if self.config.ranks_per_host == 1:
            whose = "Each replica has" if self.config.data_parallel_size > 1 else "There is"
            return Finding("skipped", f"{whose} only one rank.")
        if not self.devices:
            return Finding("skipped", "The ranks did not start.")
        if self.measured is None:
            # These errors end by sending their reader here.
            detail = re.sub(r" (Run )?`aioinfer doctor`[^.]*\.$", "", str(self.error))
            cure = "See the findings above, or run again with NCCL_DEBUG=INFO."
            return Finding("failed", detail, cure)
        latency = self.measured.latency * 1e6
        rate = self.measured.bytes_per_second / 1e9
        return Finding(
            "ok",
            f"{len(self.devices)} ranks exchanged the right values over {self.devices[0].backend}. "
            f"A small all-reduce takes {latency:,.0f} us, and a large one moves {rate:.3g} GB/s.",
            figures={"all_reduce_us": latency, "gb_per_s": rate},
        )

    def symm_mem(self) -> Finding:
        if not (report := self.connected.symm_mem_report):
            return Finding("skipped", "It takes several ranks that have connected.")
        if self.connected.uses_symm_mem:
            return Finding("ok", report)
        return Finding("warning", report, "Leave out --enable-torch-symm-mem.")

    def model(self, progress: Progress) -> Finding:
        config = self.config
        checkpoint = find_checkpoint(config, progress)
        load_tokenizer(config, checkpoint.tokenizer_folder, checkpoint.spec.vocab_size)
        if expand(config.model).is_dir():  # for a folder, this only reads headers
            find = partial(find_weights, config, progress=progress)
            checkpoint, _ = with_vision_fallback(checkpoint, find)
        if not self.devices:
            return Finding("skipped", "It is readable, but only the ranks can say whether it fits.")
        config = for_capability(config, self.capability, checkpoint.spec.overflows_float16)
        memory = [device.memory for device in self.devices] * config.nnodes
        size = config.world_size
        memory = [min(memory[rank::size]) for rank in range(size)]  # the least of all replicas
        fits = partial(check_fit, config, memory=memory, on_gpu=self.devices[0].is_gpu)
        _, numbers = with_vision_fallback(checkpoint, fits)
        return Finding("ok", f"It fits: {numbers}.")

    async def _run(self) -> None:
        config = _this_host_alone(self.config)
        leader = Leader(config)
        lifecycle = Lifecycle(config, leader, Progress())
        try:
            await lifecycle.open()
            self.devices = lifecycle.devices
            self.capability = lifecycle.capability
            if self.config.ranks_per_host > 1:
                await lifecycle.connect()
                self.connected = lifecycle.connected
                self.measured = (await leader.call(MeasureAllReduce()))[0]
        except AioinferError as error:
            self.error = error
        finally:
            await leader.close()


def _this_host_alone(config: Config) -> Config:
    """Return settings with one replica over every device that the server would use here."""
    if config.nnodes == config.data_parallel_size == 1:
        return config
    sizes = {"tensor_parallel_size": config.devices_per_host, "pipeline_parallel_size": 1}
    sizes |= {"data_parallel_size": 1, "decode_context_parallel_size": 1}
    return replace(config, nnodes=1, node_rank=0, **sizes)
