"""The newer families at real widths: the dry run, and all that it launches through the compiler."""

import pytest
from transformers import AutoConfig

from aioinfer.specs.parallel import ParallelState
from bench.gpu.families import known_configs, spec_of
from tests.kernels.compiling import assert_fits
from tests.kernels.dry_run import recording, start
from tests.kernels.test_dry_run import assert_warm_up_covers_serving

pytestmark = pytest.mark.offline

SHALLOW = {"num_hidden_layers": 4, "dtype": "bfloat16"}


def default(model_type, **settings):
    """With transformers' defaults, which are mostly a published model's."""
    return AutoConfig.for_model(model_type, **settings).to_dict() | {"dtype": "bfloat16"}


NEMOTRON_NANO = {
    "hybrid_override_pattern": "ME*-",
    "hidden_size": 2688,
    "intermediate_size": 1856,
    "mamba_num_heads": 64,
    "num_key_value_heads": 2,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
WIDTHS = {
    **{name: (config | SHALLOW, 1) for name, config in known_configs().items()},
    "DeepSeek-V3.2": (default("deepseek_v32", num_hidden_layers=4), 8),
    "Gemma-4": (default("gemma4_text", num_hidden_layers=6), 1),
    "Nemotron-H": (default("nemotron_h", **NEMOTRON_NANO), 1),
}

if "Qwen3.8-Flash-Next" in WIDTHS:  # The benchmark has fewer experts than the model.
    WIDTHS["Qwen3.8-Flash-Next"][0]["num_experts"] = 512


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
