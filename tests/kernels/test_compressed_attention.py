"""DeepSeek V4's attention in Triton. The family's own tests hold torch's against transformers."""

import pytest
import torch

from aioinfer.kernels.selection import KernelCheck
from aioinfer.kernels.shapes.compressed_attention import CompressedAttentionShape, RopeHeadsShape
from tests.kernels.backends import on
from tests.kernels.compiling import assert_fits, launches_of

FLASH = {"heads": 16, "head_dim": 512, "rope_dim": 64, "window": 128}  # with -tp 4
REAL = {
    "window": CompressedAttentionShape(**FLASH),
    "sparse": CompressedAttentionShape(**FLASH, tokens_per_entry=4, top_k=512),
    "heavy": CompressedAttentionShape(**FLASH, tokens_per_entry=128),
    "indexer": RopeHeadsShape(heads=64, head_dim=128, rope_dim=64),
}
UNEVEN = CompressedAttentionShape(
    heads=18, head_dim=24, rope_dim=4, window=5, tokens_per_entry=4, top_k=37
)


@on("triton")
def test_sizes_that_fill_no_tile(kernels, device, dtype):
    assert KernelCheck(device, dtype).fault(kernels, UNEVEN) is None


@on("sm_90")
@pytest.mark.parametrize(
    ("name", "cache_dtype"), [*((name, None) for name in REAL), ("sparse", torch.float8_e4m3fn)]
)
def test_the_compiled_kernels_pass_their_check(kernels, device, dtype, name, cache_dtype):
    assert KernelCheck(device, dtype, cache_dtype).fault(kernels, REAL[name]) is None


@pytest.mark.slow
@pytest.mark.offline
@pytest.mark.parametrize(
    ("capability", "name"),
    [*((90, name) for name in REAL), *((each, "sparse") for each in (80, 100, 120))],
)
def test_no_spills_and_keys_are_loaded_ahead(capability, name):
    launches = launches_of(REAL[name], capability)
    assert launches
    for launch in launches:
        binary = assert_fits(launch)
        assert launch.name != "_attend" or "cp.async.cg" in binary.ptx
