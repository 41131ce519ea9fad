"""The emulator itself, on PTX written by hand, against torch and the PTX manual."""

import pytest
import torch

from aioinfer.kernels import selection, triton
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.quantized import Layout
from aioinfer.kernels.triton import attention, tiling
from tests.kernels.emulator import Fault, Kernel, Unsupported, emulating

pytestmark = pytest.mark.offline

WARP = 32


def run(body, values, warps=1, programs=1, seed=0):
    """`body` finds its thread in %r0, its program in %r1, and the tensor's address in %rd0."""
    ptx = f"""
    .visible .entry test(.param .u64 .ptr values) .reqntid {WARP * warps}
    {{
        mov.u32 %r0, %tid.x; mov.u32 %r1, %ctaid.x; ld.param.b64 %rd0, [values];
        {body}
        ret;
    }}"""
    return Kernel(ptx, shared_bytes=1024).launch((programs,), {"values": values}, seed)


def each(instruction, *operands):
    """The bits that an instruction makes of each row of operands, given as bits."""
    table = torch.stack(torch.broadcast_tensors(*map(torch.as_tensor, operands)), -1).long()
    table = table.view(-1, len(operands))
    rows = torch.zeros(-(-len(table) // WARP) * WARP, 4, dtype=torch.int64)
    rows[: len(table), : len(operands)] = table
    inputs = ", ".join(f"%rd{2 + k}" for k in range(len(operands)))
    body = f"""
        mad.lo.s32 %r2, %r1, 32, %r0; mad.wide.s32 %rd1, %r2, 32, %rd0;
        ld.global.v2.b64 {{%rd2, %rd3}}, [%rd1]; ld.global.v2.b64 {{%rd4, %rd5}}, [%rd1+16];
        {instruction} %rd6, {inputs};
        st.global.b64 [%rd1], %rd6;
    """
    run(body, rows, programs=len(rows) // WARP)
    return rows[: len(table), 0]


def assert_same(found, wanted):
    torch.testing.assert_close(found.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)


def floats_near_every_tie():
    """Every sign, exponent and first 11 bits of a fraction, with its two neighbours."""
    bits = torch.arange(-(2**19), 2**19, 1, dtype=torch.int32) << 12
    return torch.cat([bits, bits[::4] - 1, bits[::4] + 1, bits[1::2] - 1]).view(torch.float32)


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_16_bit_conversions_are_torchs(name, dtype):
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    assert_same(each(f"cvt.f32.{name}", bits).int().view(torch.float32), bits.view(dtype))
    wide = floats_near_every_tie()
    narrowed = each(f"cvt.rn.{name}.f32", wide.view(torch.int32))
    assert_same(narrowed.short().view(dtype), wide.to(dtype))


@pytest.mark.parametrize(
    ("name", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)]
)
def test_8_bit_conversions_are_torchs_but_saturate(name, dtype):
    bits = torch.arange(256, dtype=torch.uint8)
    assert_same(each(f"cvt.rn.f16x2.{name}x2", bits).short().view(torch.float16), bits.view(dtype))
    wide, largest = floats_near_every_tie(), torch.finfo(dtype).max
    narrowed = each(f"cvt.rn.satfinite.{name}x2.f32", 0, wide.view(torch.int32))
    assert_same(narrowed.byte().view(dtype), wide.clamp(-largest, largest).to(dtype))


NAN, ONE, MINUS_3E9, MIN_SUBNORMAL = 0x7FC00000, 0x3F800000, 0xCF32D05E, 1


@pytest.mark.parametrize(
    ("instruction", "operands", "result"),
    [
        ("shr.s32", (-8, 40), 0xFFFFFFFF),
        ("shr.u32", (-8, 40), 0),
        ("shl.b32", (1, 32), 0),
        ("div.s32", (-7, 2), 0xFFFFFFFD),
        ("rem.s32", (-7, 2), 0xFFFFFFFF),
        ("mul.hi.u32", (-1, -1), 0xFFFFFFFE),
        ("mul.hi.s32", (-1, -1), 0),
        ("bfe.s32", (0xF0, 4, 4), 0xFFFFFFFF),
        ("bfe.u32", (0xF000_0000, 28, 8), 0xF),
        ("bfi.b32", (0xAB, 0x1111, 4, 8), 0x1AB1),
        ("prmt.b32", (0x33221180, 0x77665544, 0x8740), 0xFF774480),
        ("shf.l.wrap.b32", (0x8000_0000, 1, 33), 3),
        ("add.s16x2", (0x0001_FFFE, 0x0001_0001), 0x0002_FFFF),
        ("max.f32", (NAN, ONE), ONE),
        ("setp.ne.f32", (NAN, ONE), 0),
        ("setp.neu.f32", (NAN, ONE), 1),
        ("cvt.rzi.s32.f32", (MINUS_3E9,), 0x8000_0000),
        ("cvt.rzi.s32.f32", (NAN,), 0),
        ("cvt.rz.f16.f32", (0x3F80_1FFF,), 0x3C00),
        ("mul.f32", (MIN_SUBNORMAL, ONE), MIN_SUBNORMAL),
        ("mul.ftz.f32", (MIN_SUBNORMAL, ONE), 0),
    ],
)
def test_corners_of_the_manual(instruction, operands, result):
    assert int(each(instruction, *operands)) % 2**32 == result


def test_lanes_that_loop_for_different_times_meet_again():
    body = """
        mov.u32 %r2, 0; mov.u32 %r3, 0;
    $loop:
        add.s32 %r2, %r2, %r3; add.s32 %r3, %r3, 1; setp.le.s32 %p0, %r3, %r0; @%p0 bra $loop;
        redux.sync.add.s32 %r4, %r2, -1;
        mad.wide.s32 %rd1, %r0, 8, %rd0; st.global.v2.b32 [%rd1], {%r2, %r4};
    """
    run(body, found := torch.zeros(WARP, 2, dtype=torch.int32))
    sums = torch.arange(WARP).cumsum(0).tolist()
    assert found.tolist() == [[own, sum(sums)] for own in sums]


OWN_WORD = "mad.lo.s32 %r2, %r0, 4, global_smem;"
OTHER_WARPS_WORD = "xor.b32 %r3, %r2, 128;"
SWAP = f"{OWN_WORD} {OTHER_WARPS_WORD} st.shared.b32 [%r2], %r0; BARRIER ld.shared.b32 %r4, [%r3];"
FIRST_PROGRAM_WRITES = """
    ld.global.b32 %r2, [%rd0]; bar.sync 0; setp.eq.s32 %p0, %r1, 0; @%p0 st.global.b32 [%rd0], 7;
"""
COPY = f"{OWN_WORD} cp.async.ca.shared.global [%r2], [%rd0], 4, 4; cp.async.commit_group;"


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (SWAP.replace("BARRIER", ""), "race between warps"),
        (SWAP.replace("BARRIER", "bar.sync 0;") + "st.shared.b32 [%r2], 99;", "race between warps"),
        (FIRST_PROGRAM_WRITES, "race between programs"),
        ("st.global.b32 [%rd0], %r1;", "race between programs after a write"),
        (f"{COPY} cp.async.wait_group 1; ld.shared.b32 %r3, [%r2];", "has not landed"),
        ("ld.global.b32 %r2, [%rd0+16];", "out of bounds.* at byte 16 of `values`"),
        ("ld.global.b32 %r2, [%rd0+-4];", "out of bounds"),
        ("ld.global.b32 %r2, [%rd0+2];", "misaligned"),
        ("ld.shared.b32 %r2, [global_smem+1024];", "shared address out of bounds"),
        ("setp.lt.s32 %p0, %r0, 5; @%p0 redux.sync.add.s32 %r2, %r0, -1;", "divergent"),
    ],
)
def test_a_fault_is_found_in_every_order(body, fault):
    for seed in range(8):
        with pytest.raises(Fault, match=fault):
            run(body, torch.zeros(4, dtype=torch.int32), warps=2, programs=2, seed=seed)


@pytest.mark.parametrize(
    "body",
    [
        SWAP.replace("BARRIER", "bar.sync 0;"),
        "st.global.b32 [%rd0], 7;",
        f"{COPY} cp.async.wait_group 0; ld.shared.b32 %r3, [%r2];",
    ],
    ids=["a barrier", "equal stores", "an awaited copy"],
)
def test_what_is_no_race(body):
    assert run(body, torch.zeros(4, dtype=torch.int32), warps=2, programs=2).instructions


def test_unwritten_shared_memory_and_registers_are_nan():
    body = "ld.shared.b32 %r2, [global_smem]; st.global.v2.b32 [%rd0], {%r2, %r3};"
    run(body, found := torch.zeros(2))
    assert found.isnan().all() and found.view(torch.bfloat16).isnan().all()


@pytest.mark.parametrize(
    "body",
    [
        "atom.global.add.u32 %r2, [%rd0], 1;",
        "add.rz.f32 %r2, %r0, %r0;",
        "shfl.sync.idx.b32 %r2|%p0, %r0, 0, 31, -1;",
        "bar.sync 1, 64;",
        "mov.u32 %r2, %smid;",
        "mov.u64 %rd1, %clock64;",
    ],
)
def test_what_is_not_emulated_is_refused(body):
    with pytest.raises(Unsupported):
        run(body, torch.zeros(4))


@pytest.mark.parametrize(
    ("capability", "results_each"), [(80, 16 * 8), (90, 64 * 16), (100, 64 * 16)]
)
def test_a_products_work_is_counted(capability, results_each):
    cases = Cases(torch.device("cpu"), torch.bfloat16)
    x, weight = cases.normal(16, 256), cases.quantized(Layout("int4", 128), 128, 256)
    with emulating(capability) as gpu:
        y = triton.multiply(x, weight, None)
    [launch] = gpu.launches
    assert launch.tensor_flops == 2 * 16 * 128 * 256
    assert launch.tensor_instructions == launch.tensor_flops // (2 * 16 * results_each)
    assert launch.bytes_written == y.nbytes
    assert launch.bytes_read >= x.nbytes + weight.nbytes


def test_the_product_is_left_as_it_was():
    before = attention.gpu_of, selection.load_triton
    with emulating(80), emulating(100, processors=7):
        assert attention.gpu_of(None) == tiling.Gpu(7, 227 << 10, 100)
    assert (attention.gpu_of, selection.load_triton) == before
