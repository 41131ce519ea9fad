"""MXFP4, NVFP4 and ModelOpt's FP8, from bytes that each format's own library wrote."""

from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from aioinfer.kernels import reference as reference_kernels
from aioinfer.kernels.quantized import Float4
from aioinfer.kernels.reference import multiply
from tests import reference
from tests.models.test_parity import Rig, assert_equal, random_prompts
from tests.quantization.exported import MODELS, make_exported, read_export
from tests.servers import Server


@pytest.mark.parametrize("name", MODELS)
def test_it_equals_transformers_on_the_dequantized_weights(name, tmp_path):
    model = make_exported(tmp_path, name)
    assert_equal(Rig(tmp_path, max_num_batched_tokens=24).run(random_prompts(3, 40), 4), model)


@pytest.mark.parametrize("name", [name for name in MODELS if name.startswith("modelopt")])
def test_modelopts_own_file_is_enough(name, tmp_path):
    model = make_exported(tmp_path, name, sidecar=True)
    assert_equal(Rig(tmp_path).run(random_prompts(9), 2), model)


def input_scales(folder):
    """For each quantized linear layer that a step runs, its scale for 4-bit inputs."""
    scales = []

    def note(x, weight, bias=None, dequantized=multiply):
        if isinstance(weight, Float4):
            scales.append(None if weight.input_scale is None else float(weight.input_scale))
        return dequantized(x, weight, bias)

    with patch.object(reference_kernels, "multiply", note):
        rig = Rig(folder, kernels="torch")
        scales.clear()
        rig.run(random_prompts(3), 1)
    return scales


@pytest.mark.parametrize("name", ["modelopt-mixed", "compressed-mixed"])
def test_nvfp4_that_was_calibrated_for_16_bit_inputs_has_no_scale_for_4(name, tmp_path):
    make_exported(tmp_path, name)
    assert set(input_scales(tmp_path)) == {None}


def test_calibrated_nvfp4_keeps_its_inputs_scales(tmp_path):
    make_exported(tmp_path / "modelopt", "modelopt-nvfp4")
    stored, _ = read_export("modelopt-nvfp4")
    names = [f"model.layers.{n}.self_attn.{x}_proj.input_scale" for n in (0, 1) for x in "qo"]
    assert input_scales(tmp_path / "modelopt")[:4] == [float(stored[name]) for name in names]

    # In this one, q, k and v have different global scales, and so do gate and up.
    make_exported(tmp_path / "compressed", "compressed-nvfp4")
    stored, _ = read_export("compressed-nvfp4")
    o, down = (
        pytest.approx(1 / float(stored[f"model.layers.0.{name}_proj.input_global_scale"]))
        for name in ("self_attn.o", "mlp.down")
    )
    assert input_scales(tmp_path / "compressed")[:4] == [None, o, None, down]


@pytest.mark.parametrize("damage", [None, 0.0, torch.nan], ids=str)
def test_a_missing_or_useless_scale_for_inputs_leaves_them_in_16_bits(tmp_path, damage):
    make_exported(tmp_path, "modelopt-nvfp4")
    file, name = tmp_path / "model.safetensors", "model.layers.0.self_attn.k_proj.input_scale"
    tensors = {key: each.clone() for key, each in load_file(file).items() if key != name}
    save_file(tensors if damage is None else tensors | {name: torch.tensor(damage)}, file)
    assert [scale is None for scale in input_scales(tmp_path)[:4]] == [True, False, False, False]


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["-tp 2", "--kernels triton"])
@pytest.mark.parametrize("name", ["modelopt-nvfp4", "compressed-mixed", "mxfp4"])
def test_it_is_served(name, flags, tmp_path):
    model, [prompt] = make_exported(tmp_path, name), random_prompts(20)
    gpu = 90 if "triton" in flags else None
    with Server(tmp_path, "--dtype", "float32", *flags.split(), emulate=gpu) as server:
        assert server.ready().tokens(prompt, max_tokens=3) == [reference.greedy(model, prompt, 3)]
