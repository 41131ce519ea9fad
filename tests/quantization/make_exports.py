"""Writes exports/: tiny models as ModelOpt and compressed-tensors save them, and MXFP4 experts.

A file has the tensors of the quantized modules and the KV scales. Its metadata has the
quantization_config, hf_quant_config.json if there is one, and for each matrix the digest of what
its library dequantizes it to in float32. These libraries are newer than those of make_samples.py.

    pip install --no-deps --target LIBS nvidia-modelopt==0.49.0 compressed-tensors==0.21.0
    pip install --target LIBS pydantic loguru psutil omegaconf 'pulp<4' rich scipy nvidia-ml-py
    PYTHONPATH=LIBS python -m tests.quantization.make_exports

OpenAI's packer for gpt-oss is not on PyPI, so ModelOpt packs those and transformers unpacks them.
"""

import copy
import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.quantization.exported import EXPORTS, MODELS
from tests.quantization.models import digest
from tests.tiny import VOCAB_SIZE, make_checkpoint


def calibrate(model):
    model(torch.randint(VOCAB_SIZE, (4, 64), generator=torch.Generator().manual_seed(0)))


def modelopt(model, folder, recipes):
    """`recipes` maps patterns of modules to the names of ModelOpt's configs."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    rules = [{"quantizer_name": "*", "enable": False}, *mtq.FP8_KV_CFG["quant_cfg"]]
    for modules, recipe in recipes.items():
        for rule in getattr(mtq, recipe)["quant_cfg"]:
            if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                rules.append(rule | {"quantizer_name": modules + rule["quantizer_name"]})
    mtq.quantize(model, copy.deepcopy({"quant_cfg": rules, "algorithm": "max"}), calibrate)
    export_hf_checkpoint(model, torch.bfloat16, folder)

    tensors, dense = load_file(folder / "model.safetensors"), {}
    for name in modules_with("weight_scale", tensors):
        weight, scales = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"]
        if weight.dtype != torch.uint8:
            dense[name] = from_quantized_weight(weight, scales, "fp8", torch.float32)
            continue
        packed = NVFP4QTensor((len(weight), 2 * weight.shape[1]), torch.float32, weight)
        double = tensors[f"{name}.weight_scale_2"]
        dense[name] = packed.dequantize(scale=scales, double_scale=double, block_sizes={-1: 16})
    return tensors, dense


def compressed_tensors(model, folder, schemes):
    """`schemes` maps the names of presets to their targets."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        dequantize,
    )
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    kv = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    config = QuantizationConfig(config_groups=schemes, ignore=["lm_head"], kv_cache_scheme=kv)
    apply_quantization_config(model, config)
    arguments = {}
    for index, (name, module) in enumerate(model.named_modules()):
        for key, scale in module.named_parameters(recurse=False):
            if key in ("k_scale", "v_scale", "input_global_scale"):  # llm-compressor calibrates
                scale.fill_(0.02 + index / 2000 + len(key) / 1000 + (key == "v_scale") / 100)
        if not hasattr(module, "weight_scale"):
            continue
        args = arguments[name] = module.quantization_scheme.weights
        if (whole := getattr(module, "weight_global_scale", None)) is not None:
            whole.copy_(generate_gparam(*module.weight.aminmax()))
        groups = module.weight.unflatten(1, (module.weight_scale.shape[1], -1))
        module.weight_scale.copy_(calculate_qparams(*groups.aminmax(dim=2), args, whole)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    tensors, dense = load_file(folder / "model.safetensors"), {}
    for name, args in arguments.items():
        weight, scales = tensors.get(f"{name}.weight"), tensors[f"{name}.weight_scale"]
        if weight is None:
            packed = tensors[f"{name}.weight_packed"]
            weight = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
        scales = decompress_mx_scale(scales) if scales.dtype == torch.uint8 else scales
        whole = tensors.get(f"{name}.weight_global_scale")
        dense[name] = dequantize(weight, scales.float(), args=args, global_scale=whole)
    return tensors, dense


def gpt_oss(model, folder):
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, dense = {}, {}
    for name, weight in model.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            packed, scales = MXFP4QTensor.quantize(weight.mT.contiguous(), 32)
            blocks = tensors[f"{name}_blocks"] = packed._quantized_data.unflatten(2, (-1, 16))
            scales = tensors[f"{name}_scales"] = scales.view(blocks.shape[:3])
            dense[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    model.config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    model.config.save_pretrained(folder)
    return tensors, dense


def modules_with(suffix, tensors):
    return [key.removesuffix(f".{suffix}") for key in tensors if key.endswith(f".{suffix}")]


def write(name, export, *settings):
    with tempfile.TemporaryDirectory() as temporary:
        family, sizes = MODELS[name]
        model = make_checkpoint(Path(temporary, "dense"), family, **sizes).bfloat16()
        weights = load_file(Path(temporary, "dense/model.safetensors"))
        folder = Path(temporary, "exported")
        tensors, dense = export(model, folder, *settings)
        about = {"config": json.loads((folder / "config.json").read_text())["quantization_config"]}
        if (sidecar := folder / "hf_quant_config.json").exists():
            about["hf_quant_config"] = json.loads(sidecar.read_text())
    for module, matrix in dense.items():
        weight = weights.get(module, weights.get(f"{module}.weight"))
        assert matrix.dtype == torch.float32 and (matrix - weight).abs().mean() < 0.03, module
    about["digests"] = {module: digest(matrix) for module, matrix in dense.items()}
    kept = {
        key: tensor
        for key, tensor in tensors.items()
        if key not in weights or key.removesuffix(".weight") in dense
    }
    save_file(kept, EXPORTS / f"{name}.safetensors", {"about": json.dumps(about)})


def main():
    attention, mlp = "*self_attn.?_proj", "*mlp.*_proj"
    write("modelopt-fp8", modelopt, dict.fromkeys([attention, mlp], "FP8_DEFAULT_CFG"))
    write("modelopt-nvfp4", modelopt, dict.fromkeys([attention, "*experts"], "NVFP4_DEFAULT_CFG"))
    weights_only = dict.fromkeys(["*experts", "*shared_expert.", "*lm_head"], "W4A16_NVFP4_CFG")
    write("modelopt-mixed", modelopt, {attention: "FP8_DEFAULT_CFG"} | weights_only)
    write("compressed-nvfp4", compressed_tensors, {"NVFP4": ["Linear"]})
    mixed = {
        "FP8_DYNAMIC": [r"re:.*self_attn\.._proj"],
        "NVFP4A16": ["re:.*(gate|up)_proj"],
        "MXFP4A16": ["re:.*down_proj"],
    }
    write("compressed-mixed", compressed_tensors, mixed)
    write("mxfp4", gpt_oss)


if __name__ == "__main__":
    with torch.no_grad():
        main()
