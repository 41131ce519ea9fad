"""The newer families at real widths: the dry run, and all that it launches through the compiler."""

import pytest

from aioinfer.parallel import ParallelState
from bench.gpu.families import CONFIGS, spec_of
from tests.kernels.compiling import assert_fits
from tests.kernels.dry_run import recording, start
from tests.kernels.test_dry_run import assert_warm_up_covers_serving

pytestmark = pytest.mark.offline

SHALLOW = {"num_hidden_layers": 4, "dtype": "bfloat16"}
# What is not stated is transformers' default, which is a published model's.
WIDTHS = {
    **{name: (config | SHALLOW, 1) for name, config in CONFIGS.items()},
    "DeepSeek-V3.2": ({"model_type": "deepseek_v32"} | SHALLOW, 8),
    "Gemma-4": ({"model_type": "gemma4_text"} | SHALLOW, 1),
    "Nemotron-H": ({"model_type": "nemotron_h", "hybrid_override_pattern": "ME*-"} | SHALLOW, 1),
}


@pytest.mark.parametrize("name", WIDTHS)
def test_serving_needs_no_new_variant_and_none_spills(name):
    config, ranks = WIDTHS[name]
    spec, parallel = spec_of(config), ParallelState(0, tp_size=ranks)
    flags = {"max_num_batched_tokens": 300, "max_num_seqs": 20, "max_model_len": 4096}
    assert assert_warm_up_covers_serving(spec, parallel, **flags)
    with recording() as recorder:
        start(spec, parallel, **flags)
    for launch in {launch.variant: launch for launch in recorder.launches}.values():
        assert_fits(launch)
