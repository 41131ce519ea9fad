"""Writes samples/: one small layer in each format, packed by the library that defines the format.

Each file's metadata has its quantization_config, and for each matrix the digest of what that
library dequantizes it to in float32, where all of this arithmetic is exact or rounds once.

    pip install --no-deps --target LIBS autoawq==0.2.7.post3 auto-gptq==0.7.1 gptqmodel==7.7.0 \
        compressed-tensors==0.12.2 frozendict logbar pypcre device-smi threadpoolctl
    pip install --target LIBS pydantic loguru
    PYTHONPATH=LIBS python -m tests.quantization.make_samples

compressed-tensors is that old because later ones no longer write `actorder: group`.
"""

import json
import sys
from functools import partial
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

from tests.quantization.models import SAMPLES, digest

GROUP = 32
# Outputs, inputs, and a seed for the activation order, which matrices with one input share.
LAYER = {
    "q_proj": (64, 64, 0),
    "k_proj": (32, 64, 0),
    "v_proj": (32, 64, 0),
    "o_proj": (64, 64, 1),
    "gate_proj": (96, 64, 2),
    "up_proj": (96, 64, 2),
    "down_proj": (64, 96, 3),
}
STACKED = {"qkv_proj": (128, 64, 0), "gate_up_proj": (192, 64, 2)}
EXPERT = {"w1": (96, 64, 4), "w3": (96, 64, 4), "w2": (64, 96, 5)}


def without_init(*packages):
    """Their __init__ imports every model and CUDA kernel, of which packing needs none."""
    for name in packages:
        sys.modules[name] = module_from_spec(find_spec(name))


def linear(weight):
    layer = torch.nn.Linear(*reversed(weight.shape), bias=False)
    layer.weight.data = weight
    return layer


def awq(weight, _):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    weight, scales, zeros = rounded(weight, in_order(weight), sym=False)
    packed = WQLinear_GEMM.from_linear(linear(weight), 4, GROUP, False, scales.T, zeros.T)
    dense = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP)
    return packed.state_dict(), dense.T


def in_order(weight, group=GROUP):
    return torch.arange(weight.shape[1], dtype=torch.int32) // group


def rounded(weight, groups, sym):
    """The weight on GPTQ's 4-bit grid, and that grid's scales and zeros [outputs, groups]."""
    from auto_gptq.quantization.quantizer import Quantizer

    grid, weight, scales, zeros = Quantizer(), weight.clone(), [], []
    grid.configure(4, perchannel=True, sym=sym)
    for group in groups.unique():
        grid.find_params(weight[:, groups == group], weight=True)
        weight[:, groups == group] = grid.quantize(weight[:, groups == group])
        scales.append(grid.scale)
        zeros.append(grid.zero)
    return weight.half(), torch.cat(scales, 1).half(), torch.cat(zeros, 1)


def auto_gptq(weight, shuffle, group_size, desc_act, sym, **_):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    outputs, inputs = weight.shape
    groups = in_order(weight, group_size if group_size > 0 else inputs)
    groups = groups[shuffle] if desc_act else groups
    weight, scales, zeros = rounded(weight, groups, sym)
    packed = QuantLinear(4, group_size, inputs, outputs, bias=False)
    packed.pack(linear(weight), scales, zeros, groups)
    return dict(packed.state_dict()), packed.float()(torch.eye(inputs)).T


def gptqmodel(weight, _, checkpoint_format, **__):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear

    outputs, inputs = weight.shape
    weight[::5] = weight[::5].abs()  # zero points of 0, from which v1 subtracts 1
    weight, scales, zeros = rounded(weight, in_order(weight), sym=False)
    packed = TorchLinear(4, GROUP, False, False, inputs, outputs, register_buffers=True)
    packed.pack_original(linear(weight), scales, zeros, in_order(weight))
    tensors = {key: getattr(packed, key) for key in ("qweight", "qzeros", "scales", "g_idx")}
    packed.post_init()
    packed.scales = packed.scales.float()
    dense = packed.dequantize_weight().T
    if checkpoint_format == "gptq":
        from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

        convert_gptq_v2_to_v1_format_module(packed, SimpleNamespace(bits=4, pack_dtype=torch.int32))
    return tensors | {"qzeros": packed.qzeros}, dense


def finegrained(weight, _, settings):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=settings)
    made = Fp8Quantize(quantizer).convert({"m.weight": weight})
    tensors = {key.removeprefix("m."): value for key, value in made.items()}
    if settings.weight_block_size is None:
        tensors["weight_scale_inv"] = tensors["weight_scale_inv"].squeeze()
    return tensors, Fp8Dequantize(quantizer).convert(tensors)["weight"]


def compressed(weight, shuffle, scheme, layout):
    from compressed_tensors.compressors import BaseCompressor, unpack_from_int32
    from compressed_tensors.quantization import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams

    args, (outputs, inputs) = scheme.weights, weight.shape
    tensors = {"weight": weight.bfloat16()}
    if args.actorder == "group":
        tensors["weight_g_idx"] = in_order(weight)[shuffle]
        weight = weight[:, tensors["weight_g_idx"].argsort()]
    rows, columns = args.block_structure or (1, args.group_size or inputs)
    blocks = [
        [block.aminmax() for block in band.split(columns, 1)]
        for band in weight.bfloat16().split(outputs if args.strategy == "tensor" else rows)
    ]
    scales, zeros = calculate_qparams(*torch.tensor(blocks).unbind(-1), args)
    if args.strategy == "tensor":
        scales, zeros = scales[0], zeros[0]
    tensors |= {"weight_scale": scales.bfloat16(), "weight_zero_point": zeros}
    compressor = BaseCompressor.load_from_registry(layout)
    made = compressor.compress({f"m.{k}": v for k, v in tensors.items()}, {"m": scheme})
    tensors = {key.removeprefix("m."): value for key, value in made.items()}
    exact = tensors | {"weight_scale": tensors["weight_scale"].float()}
    if args.symmetric:
        return tensors, compressor.decompress_weight(exact, args)
    # This version packs zero points but cannot unpack them.
    codes = unpack_from_int32(tensors["weight_packed"], 4, weight.shape)
    return tensors, dequantize(codes, exact["weight_scale"], zeros, g_idx=exact["weight_g_idx"])


def as_gptq(pack, **changes):
    config = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False}
    config |= {"sym": False} | changes
    return config, partial(pack, **config)


def as_finegrained(block):
    from transformers import FineGrainedFP8Config

    settings = FineGrainedFP8Config(weight_block_size=block)
    return settings.to_dict(), partial(finegrained, settings=settings)


def as_compressed(layout, **weights):
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme

    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=layout,
        ignore=["lm_head"],
        quantization_status="compressed",
    )
    return config.model_dump(mode="json"), partial(compressed, scheme=scheme, layout=layout)


def write(name, format, matrices=LAYER):
    config, pack = format
    tensors, digests = {}, {}
    random = torch.Generator().manual_seed(0)
    for matrix, (outputs, inputs, seed) in matrices.items():
        weight = 0.2 * torch.randn(outputs, inputs, generator=random)
        shuffle = torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))
        parts, dense = pack(weight, shuffle)
        assert dense.dtype == torch.float32 and (dense - weight).abs().mean() < 0.03
        tensors |= {f"{matrix}.{key}": part.contiguous() for key, part in parts.items()}
        digests[matrix] = digest(dense)
    metadata = {"about": json.dumps({"config": config, "digests": digests})}
    save_file(tensors, SAMPLES / f"{name}.safetensors", metadata)


def main():
    from transformers import AwqConfig

    without_init("awq", "awq.modules.linear", "gptqmodel", "gptqmodel.models")
    without_init("auto_gptq", "auto_gptq.quantization")
    sys.modules["gptqmodel"].DEBUG_ON = False
    everything = LAYER | STACKED | EXPERT
    int4 = partial(as_compressed, "pack-quantized", num_bits=4)
    fp8 = partial(as_compressed, "float-quantized", type="float")
    write("awq", (AwqConfig(group_size=GROUP).to_dict(), awq), everything)
    write("gptq-channel", as_gptq(auto_gptq, group_size=-1, sym=True))
    write("gptq-act-order", as_gptq(auto_gptq, desc_act=True), everything)
    write("gptq-v1", as_gptq(gptqmodel, checkpoint_format="gptq"))
    write("gptq-v2", as_gptq(gptqmodel, checkpoint_format="gptq_v2"))
    write("w4a16", int4(group_size=GROUP))
    write("w4a16-act-order", int4(group_size=GROUP, symmetric=False, actorder="group"), everything)
    write("fp8-tensor", as_finegrained(None))
    write("fp8-block", as_finegrained((32, 32)), everything)
    write("compressed-fp8-tensor", fp8(strategy="tensor"))
    write("compressed-fp8-channel", fp8(strategy="channel"))
    write("compressed-fp8-block", fp8(strategy="block", block_structure=[16, 32]))


if __name__ == "__main__":
    with torch.no_grad():
        main()
