"""A replica that starts again must not disturb the table that the others are serving from."""

import os

import torch

from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.distributed.collectives import Collectives
from aioinfer.loader.find import find_checkpoint
from aioinfer.machine.device import Device
from aioinfer.runner.startup import Startup
from aioinfer.specs.parallel import ParallelState
from tests.models.qwen4.making import make_qwen4
from tests.weights.checkpoints import FLAGS, index_of, retrained


def start_and_get_tables(folder, host_memory_fd):
    config = Config(model=str(folder), **FLAGS | {"dtype": "float32", "kernels": "torch"})
    spec = find_checkpoint(config, Progress()).spec
    alone = Collectives(ParallelState(), Device(), Progress())
    startup = Startup(config, spec, ParallelState(), Device(), alone, Progress(), host_memory_fd)
    parameters = startup.run(index_of(folder)).model.parameters
    return [tensor for name, tensor in parameters.named_tensors() if ".shard_0." in name]


def test_a_replica_that_finds_other_weights_leaves_the_shared_tables_alone(tmp_path):
    """A replica's identity is checked only once it has loaded."""
    folder = make_qwen4(tmp_path / "model", "odd").folder
    expected = start_and_get_tables(folder, None)
    fd = os.memfd_create("tables")
    serving = start_and_get_tables(folder, fd)
    restarted = start_and_get_tables(retrained(folder), fd)
    os.close(fd)
    assert len(expected) == 2 and all(table.any() for table in expected)
    torch.testing.assert_close(serving, expected, rtol=0, atol=0)
    torch.testing.assert_close(restarted, expected, rtol=0, atol=0)
