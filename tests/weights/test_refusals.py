"""A source that does not fit is refused with the cause, and costs little memory if it does."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from aioinfer.checkpoint.update import Update
from aioinfer.errors import ConfigError
from aioinfer.loader.update import find_tensors
from aioinfer.machine.device import Device
from tests.models.test_parity import Rig
from tests.quantization.exported import make_exported
from tests.quantization.models import make_quantized
from tests.tiny import make_checkpoint
from tests.weights.checkpoints import (
    FLAGS,
    contents,
    index_of,
    load_files,
    load_stream,
    load_tensors,
    read,
    retrained,
    write,
)

pytestmark = pytest.mark.offline

DOWN = "model.layers.1.mlp.down_proj"
FAULTS = {
    r"lack layers\.1\.mlp\.down_proj\.weight": {f"{DOWN}.weight": None},
    r"shape \[64, 95\], and the model's has \[64, 96\]": {f"{DOWN}.weight": torch.ones(64, 95)},
    r"down_proj\.weight is I32, not F16": {f"{DOWN}.weight": torch.ones(64, 96).int()},
    r"'layers\.2\.input_layernorm\.weight', which no layer": {
        "model.layers.2.input_layernorm.weight": torch.ones(64)
    },
    r"down_proj\.bias', which no layer": {f"{DOWN}.bias": torch.ones(64)},
    r"head differs from embed_tokens\.weight": {"lm_head.weight": torch.ones(259, 64)},
    r"k_scale, and the model was started from a checkpoint without it": {
        "model.layers.1.self_attn.k_scale": torch.tensor(0.1)
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied") / "model"
    make_checkpoint(folder, tie_word_embeddings=True)
    return folder


@pytest.fixture(scope="module")
def other(folder):
    return retrained(folder)


@pytest.fixture
def model(folder):
    return Rig(folder, kv_cache_dtype="fp8", **FLAGS).runner.model


def damaged(folder, changes):
    return {key: each for key, each in (read(folder) | changes).items() if each is not None}


def assert_refused(model, cause, load, source):
    before = contents(model)
    with pytest.raises(ConfigError, match=cause):
        load(model, source, Device())
    assert contents(model) == before


@pytest.mark.parametrize("cause", FAULTS)
def test_nothing_is_overwritten(model, other, cause):
    assert_refused(model, cause, load_tensors, damaged(other, FAULTS[cause]))


@pytest.mark.parametrize("cause", FAULTS)
def test_a_stream_overwrites_nothing_either(model, other, cause):
    assert_refused(model, cause, load_stream, damaged(other, FAULTS[cause]).items())


def test_a_stream_may_not_repeat_a_tensor(model, other):
    twice = [(f"{DOWN}.weight", torch.ones(64, 96))] * 2
    with pytest.raises(ConfigError, match="comes twice"):
        load_stream(model, twice, Device())


def test_another_models_files_and_truncated_ones(model, tmp_path):
    make_checkpoint(tmp_path, tie_word_embeddings=True, intermediate_size=80)
    assert_refused(model, "has the shape", load_files, index_of(tmp_path))
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ConfigError, match="truncated"):
        find_tensors(model.spec, Update(str(tmp_path)))


def test_a_tied_head_may_come_under_either_name_or_both(model, folder, other):
    tensors = read(other) | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    load_tensors(model, tensors, Device())
    expected, embedding = contents(model), tensors["model.embed_tokens.weight"]
    for changes in {}, {"model.embed_tokens.weight": None}:
        load_tensors(model, read(folder), Device())
        load_stream(
            model, damaged(other, changes | {"lm_head.weight": embedding}).items(), Device()
        )
        assert contents(model) == expected


def test_values_that_do_not_fit_are_found_before_any_write(tmp_path):
    make_quantized(gptq := tmp_path / "gptq", "gptq-act-order")
    model, other = Rig(gptq, **FLAGS).runner.model, retrained(gptq)
    source = damaged(other, {f"{DOWN}.g_idx": torch.full((96,), 99)})
    assert_refused(model, "g_idx of layers.1.mlp.down_proj does not fit", load_tensors, source)
    source = damaged(other, {f"{DOWN}.scales": read(other)[f"{DOWN}.scales"].double().bfloat16()})
    assert_refused(model, "loads as bfloat16 scales", load_tensors, source)

    make_exported(nvfp4 := tmp_path / "nvfp4", "modelopt-nvfp4")
    model, other = Rig(nvfp4, **FLAGS).runner.model, retrained(nvfp4)
    write(other, damaged(other, {"model.layers.1.self_attn.o_proj.input_scale": torch.zeros(())}))
    assert_refused(model, r"room for float32 input_scale \[1\]", load_files, index_of(other))


class PeakMemory(TorchDispatchMode):
    """The most bytes that are held at once by the storages that operations make."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self._sizes = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not (operation.is_view or operation._schema.is_mutable):
            for each in tree_leaves(result):
                if isinstance(each, torch.Tensor) and not each.is_meta:
                    self._sizes[each.untyped_storage()] = each.nbytes
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


def test_a_load_needs_no_second_copy_of_the_model(tmp_path):
    make_checkpoint(tmp_path, "mixtral", num_hidden_layers=3, num_local_experts=8)
    model, tensors = Rig(tmp_path, **FLAGS).runner.model, read(tmp_path)
    largest = max(tensor.nbytes for tensor in tensors.values())
    assert sum(tensor.nbytes for tensor in tensors.values()) > 25 * largest
    sources = {
        load_files: index_of(tmp_path),
        load_tensors: tensors,
    }
    for load, source in sources.items():
        with PeakMemory() as memory:
            load(model, source, Device())
        assert 0 < memory.peak < 4 * largest
