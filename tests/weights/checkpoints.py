"""A second checkpoint for the same config, and checks that a model has become a fresh one of it."""

import gc
import shutil
from types import FunctionType, ModuleType

import torch
from safetensors.torch import load_file, save_file

from aioinfer.base.progress import Progress
from aioinfer.checkpoint.update import Update
from aioinfer.config.server import Config
from aioinfer.distributed.collectives import Collectives
from aioinfer.layers.lora import AdapterTable
from aioinfer.loader.find import find_checkpoint, find_weights
from aioinfer.loader.reload import check_weights, load_weights
from aioinfer.loader.staging import StagedTensors
from aioinfer.loader.update import find_tensors
from aioinfer.machine.device import Device
from aioinfer.runner.model_runner import ModelRunner
from aioinfer.runner.startup import Startup
from aioinfer.specs.parallel import ParallelState
from tests.models.test_parity import Rig, random_prompts

FLAGS = {"dtype": "auto", "kv_cache_memory_bytes": 1 << 20, "max_num_seqs": 4, "max_model_len": 64}
FLAGS["block_size"] = 32  # No prompt fills a block, so none finds the old weights' keys cached.


def read(folder):
    return {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}


def write(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def retrained(folder):
    """Copy a checkpoint to a folder beside it, with other values in every tensor."""
    other = shutil.copytree(folder, folder.with_name(f"{folder.name}-retrained"))
    generator = torch.Generator().manual_seed(1)
    write(other, {key: _changed(key, each, generator) for key, each in read(folder).items()})
    return other


def _changed(key, tensor, generator):
    if key.endswith("g_idx") and tensor.diff().ge(0).all():  # not act-order
        return tensor
    if key == "d2t":
        return torch.ones_like(tensor)
    if not tensor.is_floating_point() or tensor.itemsize == 1:
        return tensor.flatten().roll(3).view_as(tensor)
    if tensor.numel() == 1:  # scales that were equal stay so
        return tensor * 2
    return (tensor * (0.5 + torch.rand(tensor.shape, generator=generator))).to(tensor.dtype)


def index_of(folder, **flags):
    config = Config(model=str(folder), **flags)
    return find_weights(config, find_checkpoint(config, Progress()), Progress())


class Idle:
    """A rank that has started and takes no steps, with no peers."""

    def __init__(self, folder, parallel=None, **flags):
        config = Config(model=str(folder), **flags)
        spec = find_checkpoint(config, Progress()).spec
        alone = Collectives(ParallelState(), Device(), Progress())
        startup = Startup(config, spec, parallel or ParallelState(), Device(), alone)
        self.runner = startup.run(index_of(folder, **flags))


def load_files(model, index, device):
    check_weights(model, index, device)
    load_weights(model, index, device)


def load_tensors(model, tensors, device):
    load_files(model, find_tensors(model.spec, Update(tensors=tensors)), device)


def load_stream(model, tensors, device):
    staged = StagedTensors(tensors)
    load_files(model, find_tensors(model.spec, Update(staged_files=(*staged.files,))), device)


def from_files(model, folder, **flags):
    load_files(model, index_of(folder, **flags), Device())


def from_memory(model, folder):
    load_tensors(model, read(folder), Device())


def from_a_stream(model, folder):
    load_stream(model, through_one_buffer(sorted(read(folder).items(), reverse=True)), Device())


SOURCES = from_files, from_memory, from_a_stream


def through_one_buffer(tensors):
    """As a trainer sends them: each tensor overwrites the one before."""
    buffer = torch.empty(max(tensor.nbytes for _, tensor in tensors), dtype=torch.uint8)
    for key, tensor in tensors:
        yield key, buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def reachable_tensors(root):
    """Through attributes, containers and closures, but not through modules or classes."""
    seen, unvisited = set(), [root]
    while unvisited:
        each = unvisited.pop()
        if id(each) in seen or isinstance(each, type | ModuleType | AdapterTable | ModelRunner):
            continue
        seen.add(id(each))
        if isinstance(each, torch.Tensor):
            yield each
        elif isinstance(each, FunctionType):
            unvisited += [*(each.__closure__ or ()), *(each.__defaults__ or ())]
        else:
            unvisited += gc.get_referents(each)


def unlisted_tensors(model):
    """Of the tensors that layers can reach, those whose memory is not in the model's list."""
    listed = {tensor.untyped_storage().data_ptr() for _, tensor in model.named_tensors()}
    networks = [each for each in (model, model.drafter) if each]
    recipes = [each.parameters._by_name for each in networks]  # which keep constants on the host
    held = [dict(each) for each in recipes]
    try:
        for each in recipes:
            each.clear()
        found = [each for each in reachable_tensors(model) if not each.is_meta]
    finally:
        for each, parameters in zip(recipes, held, strict=True):
            each.update(parameters)
    assert found
    return [each for each in found if each.untyped_storage().data_ptr() not in listed]


def contents(model):
    return {
        name: tensor.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        for name, tensor in model.named_tensors()
    }


def addresses(model):
    return {name: tensor.data_ptr() for name, tensor in model.named_tensors()}


@torch.inference_mode()
def erase(model):
    """As if the memory had been given back and mapped again."""
    for _, tensor in model.named_tensors():
        tensor.untyped_storage().fill_(255)


def logits(rig):
    return torch.cat([*rig.run(random_prompts(19, 3), 3).values()])


def assert_reloads(folder, outputs=logits, sources=SOURCES, other=None, start=Rig, **flags):
    """Every source must give a fresh start's weights and outputs, in the same memory."""
    other = other or retrained(folder)
    flags = FLAGS | flags
    rig, fresh = start(folder, **flags), start(other, **flags | {"load_format": "auto"})
    model = rig.runner.model
    before, expected, places = outputs(rig), outputs(fresh), addresses(model)
    assert not expected.isnan().any() and not before.equal(expected)
    assert not unlisted_tensors(model)
    for load in sources:
        load(model, other)
        assert contents(model) == contents(fresh.runner.model), load.__name__
        assert outputs(rig).equal(expected), load.__name__
        assert addresses(model) == places
        erase(model)
