"""`aioinfer tune`: checks and times a model's kernel candidates on this card, and keeps the best.

Tuning needs the model's config and no weights, and one GPU whatever -tp and -pp are.
"""

import logging
import os
import signal
import threading
from concurrent.futures import Future
from contextlib import nullcontext
from typing import TYPE_CHECKING

from msgspec.structs import replace

from aioinfer.base.progress import Progress
from aioinfer.cli import process
from aioinfer.config.attention import attention_backend
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError, FaultError
from aioinfer.machine.capability import for_capability
from aioinfer.specs.parallel import ParallelState

if TYPE_CHECKING:
    from aioinfer.kernels.candidates.base import Candidates
    from aioinfer.machine.device import Device

log = logging.getLogger(__name__)


def run_tune(config: Config, time_limit: float) -> int:
    """Return the exit code. The work has a thread of its own, so a hung kernel ends on time."""
    outcome: Future[int] = Future()

    def work() -> None:
        try:
            outcome.set_result(_tune(config))
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work, name="device", daemon=True)
    thread.start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # each result is on the disk already
    process.release_stop_signals()
    thread.join(time_limit)
    if outcome.done():
        return outcome.result()
    log.warning(
        "The time limit of %g s is over. The shapes that were finished are kept. Run this again "
        "for the rest, or raise --time-limit.",
        time_limit,
    )
    return os.EX_TEMPFAIL


def _tune(config: Config) -> int:
    import torch

    from aioinfer.kernels.compile_cache import writable_cache
    from aioinfer.machine.device import open_device

    alone = replace(
        config, tensor_parallel_size=1, pipeline_parallel_size=1, data_parallel_size=1, nnodes=1
    )
    device = open_device(alone, ParallelState())
    if config.kernels == "torch":
        raise ConfigError("There is nothing to tune with --kernels torch.")
    if not device.is_gpu and config.kernels != "triton":
        raise ConfigError("`aioinfer tune` times a GPU's kernels, and no GPU is in use here.")
    with torch.inference_mode(), writable_cache() if device.is_gpu else nullcontext():
        return _search(device, _tunable(config, device))


def _tunable(config: Config, device: "Device") -> "list[Candidates]":
    """List the candidates for each kernel shape, of any rank, that has something to tune."""
    import torch

    from aioinfer.checkpoint.files import expand
    from aioinfer.kernels import selection
    from aioinfer.kernels.candidates import candidates_for
    from aioinfer.kernels.candidates.base import Target
    from aioinfer.kernels.triton.tiling import gpu_of
    from aioinfer.loader.find import find_checkpoint, find_weights
    from aioinfer.loader.memory import Precision
    from aioinfer.models.registry import manifest_of

    checkpoint = find_checkpoint(config, Progress())
    spec = checkpoint.spec
    # A folder's headers say exactly which layers are quantized. A Hub's weights are not fetched.
    index = find_weights(config, checkpoint, Progress()) if expand(config.model).is_dir() else None
    config = for_capability(config, device.capability, spec.overflows_float16)
    precision = Precision.choose(config, spec, device.is_gpu)
    shapes = set()
    for rank in range(config.world_size):
        sizes = config.tensor_parallel_size, config.pipeline_parallel_size
        parallel = ParallelState(rank, *sizes, dcp_size=config.decode_context_parallel_size)
        shapes |= manifest_of(
            spec, parallel, precision.activations, precision.cache, stored=index
        ).kernels

    dtype = getattr(torch, precision.activations)
    target = Target(
        selection.load_triton(device, dtype),
        gpu_of(device.id),
        dtype,
        getattr(torch, precision.cache),
        attention_backend(config.attention_backend),
    )
    every = (candidates_for(shape, target) for shape in sorted(shapes, key=repr))
    return [candidates for candidates in every if candidates.knobs()]


def _search(device: "Device", tunable: "list[Candidates]") -> int:
    from aioinfer.kernels.selection import require_sound
    from aioinfer.kernels.tuning.results import FOLDER_VARIABLE, Results
    from aioinfer.kernels.tuning.search import search

    results = Results(device.name)
    try:
        results.prepare()
    except OSError as error:
        raise ConfigError(
            f"The results cannot be written to {results.folder}: {error.strerror}. "
            f"Set {FOLDER_VARIABLE} to another folder, here and for the server."
        ) from error

    def urgency(candidates: "Candidates") -> tuple[bool, int]:
        """Time may run out, so new shapes come first, and the quick ones first among those."""
        options = sum(len(knob.options) for knob in candidates.knobs())
        return results.read(candidates) is not None, options

    log.info("Tuning %d kernel shapes on %s, into %s", len(tunable), device.name, results.folder)
    code = os.EX_OK
    for number, candidates in enumerate(sorted(tunable, key=urgency), 1):
        label = f"{number} of {len(tunable)}, {candidates.shape}"
        try:
            settings, speedup = search(candidates, device)
        except FaultError as error:
            require_sound(device, f"{label}: {error}")
            log.error("%s: %s", label, error)
            code = os.EX_SOFTWARE
            continue
        results.write(candidates, settings, speedup)
        if settings:
            log.info("%s: %.2fx with %s", label, speedup, candidates.with_settings(settings).name)
        else:
            log.info("%s: the default is the fastest", label)
    return code
