"""What a quantization_config is taken to mean, and what is refused before a weight is read."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from aioinfer.errors import ConfigError
from aioinfer.loader.model_config import with_quantization
from aioinfer.quantization.fp8 import OnlineFp8
from tests.checkpoint.folders import edit_json, load
from tests.kernels.shapes import TINY
from tests.quantization.models import make_quantized, sample_of

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32}
FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
FLOAT8 = {"num_bits": 8, "type": "float", "strategy": "channel"}


def compressed(*weights, format="pack-quantized", targets=("Linear",), inputs=None, **others):
    groups = {
        f"group_{number}": {"targets": [*targets], "weights": each, "input_activations": inputs}
        for number, each in enumerate(weights)
    }
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": groups,
    } | others


def rotated(*locations):
    return {"config_groups": {"R1": {"apply": [{"location": each} for each in locations]}}}


def read(config, flag=None, spec=TINY):
    return with_quantization(spec, {"quantization_config": config}, flag, "config.json")


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (AWQ, ["awq", "awq_marlin", "moe_wna16"]),
        (GPTQ, ["gptq", "gptq_marlin", "moe_wna16"]),
        (FP8, ["fp8"]),
        (compressed(FLOAT8, format="float-quantized", inputs=FLOAT8), ["compressed-tensors"]),
    ],
)
def test_a_flag_that_names_the_checkpoints_method_changes_nothing(config, flags):
    assert not isinstance(read(config).quantization.format, OnlineFp8)
    assert all(read(config, flag) == read(config) for flag in flags)


@pytest.mark.parametrize(
    ("config", "flag", "message"),
    [
        (AWQ, "gptq_marlin", "quantized with awq, not with --quantization gptq_marlin"),
        (GPTQ, "fp8", "quantized with gptq, not with --quantization fp8"),
        (None, "awq", "no quantization_config, and --quantization awq needs"),
        ({"quant_method": "bitsandbytes"}, None, "known methods are fp8, awq, gptq, compressed"),
        ({"bits": 4, "group_size": 64}, None, r"quantized with \(unnamed\)"),
        ("awq", None, "Expected `object`"),
        (AWQ | {"version": "gemv"}, None, "version is 'gemv'"),
        (AWQ | {"zero_point": False}, None, "zero_point is False"),
        (AWQ | {"group_size": 0}, None, "group_size is 0"),
        (AWQ | {"group_size": "128"}, None, r"Expected `int`, got `str` - at `\$.group_size`"),
        (GPTQ | {"bits": 8}, None, "bits is 8, and only 4"),
        (GPTQ | {"checkpoint_format": "marlin"}, None, "checkpoint_format is 'marlin'"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 8}}}, None, "bits for .*mlp.* is 8"),
        (GPTQ | {"dynamic": {"-:(": {}}}, None, "not a regular expression"),
        (FP8 | {"fmt": "e5m2"}, None, "fmt is 'e5m2'"),
        (FP8 | {"weight_block_size": [128, 0]}, None, "weight_block_size"),
        (compressed(INT4 | {"num_bits": 8}), None, "quantized to int8 weights,"),
        (compressed(INT4 | {"type": "float"}), None, "format is 'pack-quantized'"),
        (compressed(INT4, format="int-quantized", inputs=FLOAT8), None, "'int-quantized'"),
        (compressed(INT4, format="marlin-24"), None, "format is 'marlin-24'"),
        (compressed(INT4, INT4 | {"group_size": 64}), None, "in 2 ways"),
        (compressed(INT4, sparsity_config={"format": "sparse-24-bitmask"}), None, "sparse-24"),
        (compressed(INT4, transform_config=rotated("weight_input", "input")), None, "at run time"),
        (AUTO_ROUND | {"bits": 2}, None, "bits is 2"),
        (AUTO_ROUND | {"extra_config": {"o_proj": {"bits": 8}}}, None, "bits for 'o_proj' is 8"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, None, "packing_format is"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, None, "rotated"),
        (FP8 | {"expert_dtype": "int4"}, None, "expert_dtype is 'int4'"),
    ],
)
def test_refused_by_the_config(config, flag, message):
    with pytest.raises(ConfigError, match=message):
        read(config, flag)


@pytest.mark.parametrize(
    "config",
    [
        AWQ | {"modules_to_not_convert": ["gate", "visual", "mlp.down_proj"]},
        FP8 | {"ignored_layers": [f"model.layers.{n}.mlp.down_proj" for n in (0, 1, 10)]},
        GPTQ | {"dynamic": {r"-:^model\..*down": {}, "+:.*": {"bits": 4}}},
        GPTQ | {"modules_in_block_to_quantize": [["self_attn"], ["mlp.gate_proj", "mlp.up_proj"]]},
        compressed(INT4, ignore=["lm_head", "re:.*mlp.gate$", "re:.*down_proj"]),
        compressed(INT4, INT4, targets=["re:.*self_attn", "re:.*(gate|up)_proj"]),
        compressed(INT4, ignore=["model.layers.0.mlp", "re:mlp", r"re:model\..*down_proj"]),
        compressed(INT4, ignore=[r"re:model\.language_model\.layers\.\d+\.mlp\.down"]),
        compressed(INT4, ignore=[f"language_model.model.layers.{n}.mlp.down_proj" for n in (0, 1)]),
        compressed(INT4, ignore=["re:.*down"], transform_config=rotated("weight_output")),
        AUTO_ROUND
        | {
            "extra_config": {
                "model.layers.0.mlp.down_proj": {"bits": 16},
                r"\.1\..*down": {"bits": 16},
            }
        },
        AUTO_ROUND | {"block_name_to_quantize": "self_attn, gate_proj,up_proj"},
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["*.layers.*.down_proj"]},
    ],
)
def test_lists_of_unquantized_modules(config):
    assert read(config).quantization.skipped == {f"layers.{n}.mlp.down_proj" for n in (0, 1)}


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("awq", {"group_size": 16}, r"q_proj.scales .* shape \[2, 64\], .* calls for \[4, 64\]"),
        (
            "awq",
            {"quant_method": "gptq", "format": "gptq"},
            r"qweight .* shape \[64, 8\], .* calls for \[8, 64\]",
        ),
        ("awq", {"quant_method": "fp8"}, "q_proj in .* is quantized. .* another format"),
        ("awq", None, "q_proj in .* is quantized. .* no quantization"),
        ("fp8-block", None, "is F8_E4M3, not F16"),
        ("fp8-block", {"weight_block_size": None}, r"weight_scale_inv .* shape \[2, 2\]"),
    ],
)
def test_tensors_that_the_config_does_not_describe(format, changes, message, tmp_path):
    make_quantized(tmp_path, format)
    config = changes and sample_of(format).config | changes
    edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(ConfigError, match=message):
        load(tmp_path)


def test_one_unquantized_expert_is_refused(tmp_path):
    make_quantized(tmp_path, "awq", "mixtral", unquantized=["experts.2."])
    with pytest.raises(ConfigError, match=r"experts.0.* and .*experts.2.* not quantized alike"):
        load(tmp_path)


def test_a_matrix_may_be_spread_over_shards(tmp_path):
    make_quantized(tmp_path, "gptq-act-order")
    tensors = load_file(single := tmp_path / "model.safetensors")
    files = {key: f"{key.rpartition('.')[2]}.safetensors" for key in tensors}
    for file in set(files.values()):
        save_file({key: tensors[key] for key in files if files[key] == file}, tmp_path / file)
    single.unlink()
    (listing := tmp_path / "model.safetensors.index.json").write_text("{}")
    edit_json(listing, weight_map=files)
    assert load(tmp_path)[1]["layers.1.mlp.up_proj.g_idx"].file.endswith("/g_idx.safetensors")

    del files["model.layers.1.mlp.up_proj.qzeros"]
    edit_json(listing, weight_map=files)
    with pytest.raises(ConfigError, match=r"lacks layers.1.mlp.up_proj.qzeros, which"):
        load(tmp_path)


def test_the_biases_of_zeros_that_auto_gptq_adds(tmp_path):
    make_quantized(tmp_path, "gptq-act-order")
    tensors = load_file(path := tmp_path / "model.safetensors")
    bias = "model.layers.0.mlp.down_proj.bias"
    save_file(tensors | {bias: torch.zeros(64, dtype=torch.float16)}, path.with_name("new"))
    path.with_name("new").replace(path)
    load(tmp_path)
    save_file(
        tensors | {bias: torch.eye(64, dtype=torch.float16)[-1].clone()}, path.with_name("new")
    )
    path.with_name("new").replace(path)
    with pytest.raises(ConfigError, match="a model without that bias"):
        load(tmp_path)


def test_the_order_of_a_configs_groups_does_not_matter():
    groups = {
        "a": {"targets": ["re:.*mlp"], "weights": INT4},
        "b": {"targets": ["re:.*"], "weights": FLOAT8, "format": "float-quantized"},
    }
    backwards = dict(reversed(groups.items()))
    assert read(compressed(config_groups=groups)) == read(compressed(config_groups=backwards))
    groups["b"]["targets"] = ["re:.*o_proj"]
    assert read(compressed(config_groups=groups)) == read(compressed(config_groups=backwards))
