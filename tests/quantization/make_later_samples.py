"""Writes the samples whose libraries cannot be installed beside make_samples.py's.

pip install --no-deps --target LIBS auto-round==0.16.1 compressed-tensors==0.21.0
pip install --target LIBS pydantic loguru
PYTHONPATH=LIBS python -m tests.quantization.make_later_samples
"""

import sys
from functools import partial

import torch

from tests.quantization.make_samples import GROUP, linear, without_init, write


def rounded(weight, sym):
    """The weight on a 4-bit grid, and that grid's scales and zeros [outputs, groups]."""
    groups = weight.unflatten(1, (-1, GROUP))
    low, high = groups.aminmax(dim=-1)
    scales = (groups.abs().amax(-1) / 7 if sym else (high - low) / 15).half().float()
    zeros = torch.full_like(scales, 8) if sym else (-low / scales).round()
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
    return ((codes - zeros[..., None]) * scales[..., None]).flatten(1), scales, zeros


def auto_round(weight, _, packing_format, sym, **__):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    outputs, inputs = weight.shape
    weight, scales, zeros = rounded(weight, sym)
    if "awq" in packing_format:
        packed = WQLinear_GEMM.from_linear(linear(weight), 4, GROUP, False, scales.T, zeros.T)
        dense = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP)
        return dict(packed.state_dict()), dense.T
    module = qlinear_torch_zp if "gptq" in packing_format else qlinear_torch
    packed = module.QuantLinear(4, GROUP, inputs, outputs, bias=False)
    packed.device = "cpu"
    packed.pack(linear(weight), scales, zeros)
    return dict(packed.state_dict()), packed.float()(torch.eye(inputs)).T


def as_auto_round(packing_format, sym):
    config = {"quant_method": "auto-round", "bits": 4, "group_size": GROUP, "data_type": "int"}
    config |= {"sym": sym, "packing_format": packing_format}
    return config, partial(auto_round, **config)


def as_mxfp8():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = preset_name_to_scheme("MXFP8", ["Linear"])
    compressor = BaseCompressor.get_value_from_registry("mxfp8-quantized")

    def pack(weight, _):
        scales, _ = calculate_qparams(
            *weight.unflatten(1, (-1, 32)).aminmax(dim=-1), scheme.weights
        )
        tensors = compressor.compress({"weight": weight, "weight_scale": scales}, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"].float()

    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format="mxfp8-quantized", ignore=["lm_head"]
    )
    return config.model_dump(mode="json"), pack


def main():
    without_init("auto_round", "auto_round.utils", "auto_round.export")
    without_init("auto_round.export.export_to_awq")
    sys.modules["auto_round.utils"].get_packing_device = lambda _=None: torch.device("cpu")
    write("auto-round-gptq", as_auto_round("auto_round:auto_gptq", sym=True))
    write("auto-round-own", as_auto_round("auto_round", sym=False))
    write("auto-round-awq", as_auto_round("auto_round:auto_awq", sym=False))
    write("compressed-mxfp8", as_mxfp8())


if __name__ == "__main__":
    with torch.no_grad():
        main()
