"""How an unquantized matrix is kept. Each is a function from x to x @ weight.T + bias."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

Matrix = Callable[[Tensor], Tensor]
Packing = Callable[[Tensor, Tensor | None], Matrix]
"""Makes a matrix of a weight [outputs, inputs] and a bias."""


def dense(weight: Tensor, bias: Tensor | None) -> Matrix:
    return partial(F.linear, weight=weight, bias=bias)


def fbgemm_float16(weight: Tensor, bias: Tensor | None) -> Matrix:
    """Half the bytes to read, and float32 arithmetic. For x86 from AVX2 on."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default._op  # past Python's slow dispatch
    return lambda x: multiply(x, packed)


def onednn(weight: Tensor, bias: Tensor | None, dtype: torch.dtype = torch.bfloat16) -> Matrix:
    """For Arm processors that multiply bfloat16 in hardware. It rounds x to 8 bits."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype))
    bias = None if bias is None else bias.to(dtype)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x.to(dtype), packed, bias, "none", [], "").to(x.dtype)


def fastest_on_this_cpu() -> Packing:
    """torch's best 16-bit format for float32 activations, or float32 itself where there is none."""
    if "fbgemm" in torch.backends.quantized.supported_engines and torch.cpu._is_avx2_supported():
        return fbgemm_float16
    return onednn if torch.ops.mkldnn._is_mkldnn_bf16_supported() else dense


@contextmanager
def on_every_core(packing: Packing) -> Iterator[Packing]:
    """FBGEMM packs with one thread, ten times slower than weights are read."""
    cores = torch.get_num_threads()
    room = threading.Semaphore(cores + 1)  # bounds the unpacked weights that wait
    packs: list[Future[Matrix]] = []

    def pack(weight: Tensor, bias: Tensor | None) -> Matrix:
        room.acquire()
        packs.append(packed := threads.submit(packing, weight, bias))
        packed.add_done_callback(lambda _: room.release())
        return lambda x: packed.result()(x)

    with ThreadPoolExecutor(cores, "pack") as threads:
        yield pack
    for each in packs:
        each.result()
