"""MXFP4, NVFP4 and ModelOpt's FP8, from bytes that each format's own library wrote."""

import pytest

from tests import reference
from tests.models.test_parity import Rig, assert_equal, random_prompts
from tests.quantization.exported import MODELS, make_exported
from tests.servers import Server


@pytest.mark.parametrize("name", MODELS)
def test_it_equals_transformers_on_the_dequantized_weights(name, tmp_path):
    model = make_exported(tmp_path, name)
    assert_equal(Rig(tmp_path, max_num_batched_tokens=24).run(random_prompts(3, 40), 4), model)


@pytest.mark.parametrize("name", [name for name in MODELS if name.startswith("modelopt")])
def test_modelopts_own_file_is_enough(name, tmp_path):
    model = make_exported(tmp_path, name, sidecar=True)
    assert_equal(Rig(tmp_path).run(random_prompts(9), 2), model)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["-tp 2", "--kernels triton"])
@pytest.mark.parametrize("name", ["modelopt-nvfp4", "compressed-mixed", "mxfp4"])
def test_it_is_served(name, flags, tmp_path):
    model, [prompt] = make_exported(tmp_path, name), random_prompts(20)
    with Server(tmp_path, "--dtype", "float32", *flags.split()) as server:
        assert server.ready().tokens(prompt, max_tokens=3) == [reference.greedy(model, prompt, 3)]
