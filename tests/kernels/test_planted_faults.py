"""Faults that Triton's interpreter lets pass, planted in real kernels for the emulator to catch.

Each test first runs the sound kernel, so that only the planted fault can be what fails.
"""

import importlib.util
import re
from pathlib import Path

import pytest
import torch

from aioinfer.kernels import reference, triton
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.quantized import Layout
from aioinfer.kernels.shapes.recurrence import recurrent_batch, states
from aioinfer.kernels.triton import conv
from tests.kernels import naive
from tests.kernels.emulator import Fault, emulating
from tests.kernels.test_attention import check

pytestmark = pytest.mark.offline


def bfloat16_cases(**settings):
    return Cases(torch.device("cpu"), torch.bfloat16, **settings)


def with_source_edit(module, old, new, folder):
    """A copy of a module of kernels, with one piece of its source replaced."""
    source = Path(module.__file__).read_text()
    assert source.count(old) == 1
    (path := folder / "edited.py").write_text(source.replace(old, new))
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(edited := importlib.util.module_from_spec(spec))
    return edited


def ptx_edit(kernel, pattern, replacement):
    return lambda name, ptx: re.sub(pattern, replacement, ptx) if name == kernel else ptx


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        (
            "(first == start) & (count < length)",
            "(first + count == start + length) & (count < length)",
            "race between programs.* of `state`",
        ),
        (
            "tl.load(weight + HISTORY * CHANNELS + channel, live)",
            "tl.load(weight + HISTORY * CHANNELS + channel)",
            "global address out of bounds",
        ),
    ],
    ids=["the last job writes the state", "an unused load past the weight's end"],
)
def test_a_fault_in_the_convolution(old, new, fault, tmp_path):
    cases = bfloat16_cases()
    batch, filled = recurrent_batch(cases, [(17, "own")])
    x, weight = cases.normal(17, 48)[:, 8:], cases.normal(4, 40, dtype=torch.float32)
    edited = with_source_edit(conv, old, new, tmp_path)
    with emulating(90):
        conv.plan_causal_conv1d(batch)(x, weight, None, states(cases, filled, 3, 40))
        with pytest.raises(Fault, match=fault):
            edited.plan_causal_conv1d(batch)(x, weight, None, states(cases, filled, 3, 40))


@pytest.mark.parametrize(
    ("layout", "right", "wrong"),
    [(Layout("int4", 128), 0x4300, 0x6400), (Layout("nvfp4", 16), 0x7E80, 0x7E00)],
    ids=["int4 with float16's base", "nvfp4 with half of its bias"],
)
def test_a_wrong_constant_in_a_bfloat16_branch(layout, right, wrong):
    cases = bfloat16_cases()
    x, weight = cases.normal(3, 256), cases.quantized(layout, 80, 256)
    wanted = reference.multiply(x, weight, None)
    with emulating(90):
        assert naive.worst_row_error(triton.multiply(x, weight, None), wanted) < 0.01

    def mistake(number):
        """A 16-bit constant is compiled alone, or as either half of a word."""
        high, low = (wrong if x == right else x for x in divmod(int(number[0], 0), 1 << 16))
        return str(high << 16 | low)

    edit = ptx_edit("multiply_tiles", r"(?<=, )(0x[\dA-F]+|[1-9]\d*)(?=;)", mistake)
    with emulating(90, edit=edit):
        assert naive.worst_row_error(triton.multiply(x, weight, None), wanted) > 0.4


def attend(capability, edit=None, **settings):
    """The shape of test_attention.py's longest loops, so that nothing more is compiled."""
    with emulating(capability, edit=edit):
        cases = bfloat16_cases(**settings)
        check(triton, cases, [(1, 300), (40, 500)], heads=4, kv_heads=1, head_dim=128)


def test_a_wrong_format_in_the_8_bit_caches_branch_for_sm_89():
    attend(89, cache_dtype=torch.float8_e4m3fn)
    with pytest.raises(AssertionError, match="not close"):
        edit = ptx_edit("_paged_attention", "e4m3x2", "e5m2x2")
        attend(89, edit, cache_dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("capability", "pattern", "replacement", "fault"),
    [
        (80, r"(cp\.async\.wait_group\s+)\d", r"\g<1>9", "cp.async that has not landed"),
        (90, r"wgmma\.wait_group.*", "", "race"),
        (100, r"mbarrier\.try_wait.*", "mov.pred complete, 1;", "mbarrier"),
    ],
    ids=["cp.async", "wgmma", "tcgen05.mma"],
)
def test_asynchronous_work_that_is_not_awaited(capability, pattern, replacement, fault):
    attend(capability)
    with pytest.raises(Fault, match=fault):
        attend(capability, ptx_edit("_paged_attention", pattern, replacement))


def test_attention_fails_without_any_one_of_most_of_its_barriers():
    """The compiler also places barriers that another makes needless."""

    def is_needed(index):
        def remove(name, ptx):
            if "wgmma" not in ptx:
                return ptx
            barriers[:] = re.finditer(r"bar\.sync\s+0;", ptx)
            return ptx[: barriers[index].start()] + ptx[barriers[index].end() :]

        try:
            attend(90, remove)
        except Fault:
            return True
        return False

    attend(90)
    barriers = []
    needed = [is_needed(0)]
    needed += map(is_needed, range(1, len(barriers)))
    assert sum(needed) > len(barriers) / 2
