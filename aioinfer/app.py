"""Assembles a checkpoint, its ranks and the engine. Faults are typed errors, never exits."""

import logging
import threading
import time
from dataclasses import dataclass, field

from tqdm import tqdm

from aioinfer.actors.leader import Leader
from aioinfer.checkpoint.fit import Fit
from aioinfer.checkpoint.load import Checkpoint, find_checkpoint, find_weights
from aioinfer.config import Config
from aioinfer.engine.engine import Engine
from aioinfer.errors import UnavailableError
from aioinfer.progress import Progress
from aioinfer.text.loading import load_tokenizer
from aioinfer.text.prompts import Prompter
from aioinfer.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    """A model that is ready for requests."""

    config: Config
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    prompter: Prompter
    engine: Engine
    ready_since: int = field(default_factory=lambda: int(time.time()))


class App:
    """Make it on the main thread's loop, `start` it, and `close` it whatever happens."""

    def __init__(self, config: Config) -> None:
        tqdm.set_lock(threading.RLock())  # its own lock can start multiprocessing's tracker
        self.config = config
        self.model: Model | None = None
        self._progress = Progress(on_phase_end=_log_phase)
        self.leader = Leader(config, self._progress)

    async def start(self) -> Model:
        config, leader, progress = self.config, self.leader, self._progress
        devices = await leader.open()
        device = devices[0]

        # Not sooner: transformers imports torch, which two threads cannot safely do at once.
        progress.enter("reading the checkpoint")
        checkpoint = await leader.in_thread(lambda: find_checkpoint(config, progress))
        spec = checkpoint.spec
        Fit(config, spec, [each.memory for each in devices], device.is_gpu).check()
        progress.enter("loading the tokenizer")
        tokenizer = await leader.in_thread(
            lambda: load_tokenizer(config, checkpoint.tokenizer_folder, spec.vocab_size)
        )
        await leader.connect(device.backend)
        progress.enter("finding the weights")
        tensors = await leader.in_thread(lambda: find_weights(config, checkpoint, progress))
        limits = await leader.load(spec, tensors)

        engine = Engine(config, checkpoint, tokenizer, leader, limits, device.is_gpu)
        leader.listener = engine
        leader.fault.add_done_callback(lambda fault: engine.fail(fault.result()))
        log.info(
            "%d x %s, with a KV cache of %s tokens",
            config.world_size,
            device.device_name,
            f"{limits.blocks * limits.block_size:,}",
        )
        if config.max_model_len is None:
            cut = limits.max_length < spec.max_length
            why = (
                f"the longest that fits, of the model's {spec.max_length}" if cut else "the model's"
            )
            log.info("Maximum length: %d tokens, %s", limits.max_length, why)
        prompter = Prompter(tokenizer, limits.max_length)
        self.model = Model(config, checkpoint, tokenizer, prompter, engine)
        return self.model

    async def close(self) -> None:
        if self.model is not None:
            self.model.engine.fail(UnavailableError("The server is shutting down."))
            self.model.prompter.close()
        await self.leader.close()


def _log_phase(phase: str, seconds: float) -> None:
    log.log(
        logging.INFO if seconds >= 0.05 else logging.DEBUG,
        "%s: %.1f s",
        phase.capitalize(),
        seconds,
    )
