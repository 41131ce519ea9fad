"""Each rank of a split model reloads its own slices, and all ranks refuse the same sources."""

import pytest
import torch

from aioinfer.base.progress import Progress
from aioinfer.distributed.collectives import Collectives
from aioinfer.errors import ConfigError
from aioinfer.kernels.quantized import tensors_of
from aioinfer.machine.device import Device
from aioinfer.quantization.format import Cut, Piece
from aioinfer.quantization.gptq import Gptq
from aioinfer.specs.parallel import ParallelState
from tests.families import FAMILIES
from tests.models.hybrid.making import make_hybrid
from tests.quantization.exported import make_exported
from tests.quantization.models import make_quantized
from tests.tiny import make_checkpoint
from tests.weights.checkpoints import FLAGS, Idle, assert_reloads, load_tensors, read

pytestmark = pytest.mark.offline


class Mirrored(Collectives):
    """A rank whose peers all hold what it holds, so that it can run alone."""

    def all_reduce(self, x):
        return x

    def all_gather(self, x):
        return torch.cat([x, x], -1)


MAKERS = {
    name: lambda folder, name=name: make_checkpoint(folder, FAMILIES[name][0], **FAMILIES[name][1])
    for name in ("llama3", "gpt-oss", "minimax", "deepseek-v3.2")
}
MAKERS |= {
    "nemotron": lambda folder: make_hybrid(folder, "nemotron-3"),
    "act-order": lambda folder: make_quantized(folder, "gptq-act-order", "qwen2_moe"),
    "nvfp4": lambda folder: make_exported(folder, "modelopt-nvfp4"),
}


@pytest.mark.parametrize("name", MAKERS)
def test_the_second_of_two_ranks(name, tmp_path):
    MAKERS[name](folder := tmp_path / "model")
    parallel = ParallelState(1, tp_size=2)
    rank = parallel, Mirrored(ParallelState(), Device(), Progress())
    assert_reloads(folder, rank=rank, kv_cache_memory_bytes=1 << 22)


def test_a_stage_refuses_a_source_that_lacks_another_stages_tensor(tmp_path):
    make_checkpoint(tmp_path, tie_word_embeddings=True)
    model = Idle(tmp_path, ParallelState(1, pp_size=2), **FLAGS).runner.model
    tensors = read(tmp_path)
    assert "layers.0.mlp.up_proj.weight" not in model.parameters.sources
    load_tensors(model, tensors, Device())
    del tensors["model.layers.0.mlp.up_proj.weight"]
    with pytest.raises(ConfigError, match=r"lack layers\.0\.mlp\.up_proj\.weight"):
        load_tensors(model, tensors, Device())


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_a_ranks_part_of_an_act_order_matrix_has_one_layout_for_any_usual_order(ranks):
    format, inputs = Gptq(v2=True, group=128, act_order=True), 14336
    generator, layouts = torch.Generator().manual_seed(0), set()
    for _ in range(20):
        tensors = {
            "qweight": torch.zeros(inputs // 8, 8, dtype=torch.int32),
            "qzeros": torch.zeros(inputs // 128, 1, dtype=torch.int32),
            "scales": torch.ones(inputs // 128, 8),
            "g_idx": torch.randperm(inputs, generator=generator) // 128,
        }
        cut = Cut(range(inputs // ranks), inputs)
        weight = format.load([Piece("down_proj", tensors, range(8))], cut, torch.clone)
        layouts.add(tuple(each.shape for each in tensors_of(weight).values()))
    assert len(layouts) == 1
