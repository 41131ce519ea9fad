"""Starts one rank's model, and puts it to sleep and wakes it as the commands do."""

import torch

from aioinfer.base.progress import Progress
from aioinfer.checkpoint.identity import WeightFiles, identify_weights
from aioinfer.config.server import Config
from aioinfer.distributed.collectives import Collectives
from aioinfer.loader.find import find_checkpoint, find_weights
from aioinfer.runner.rank_model import RankModel
from aioinfer.runner.startup import Startup
from aioinfer.specs.parallel import ParallelState
from tests.kernels import driving

SMALL = {"max_num_seqs": 3, "max_num_batched_tokens": 40, "kv_cache_memory_bytes": 1 << 22}

generate = torch.inference_mode()(driving.generate)


def start(folder, device, **flags):
    config = Config(model=str(folder), **{"max_model_len": 64} | SMALL | flags)
    checkpoint = find_checkpoint(config, Progress())
    alone = Collectives(ParallelState(), device, Progress())
    index = find_weights(config, checkpoint, Progress())
    startup = Startup(config, checkpoint.spec, ParallelState(), device, alone)
    with torch.inference_mode():
        return RankModel(startup, WeightFiles(index, identify_weights(index)), None)


@torch.inference_mode()
def sleep(model, level):
    model.drop_runner()
    model.free_weights(keeps_values=level == 1)


@torch.inference_mode()
def wake(model, level):
    if level == 2:
        model.restore_weights()
        model.load(None)
    model.wake()
