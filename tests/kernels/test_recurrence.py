"""The kernels of the layers with a state, against transformers' own torch functions."""

import inspect
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from transformers.models.nemotron_h import modeling_nemotron_h
from transformers.models.qwen3_5 import modeling_qwen3_5

from aioinfer.kernels import triton
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.shapes.recurrence import (
    CausalConvShape,
    GatedRMSNormShape,
    ScanShape,
    recurrent_batch,
    states,
)
from aioinfer.kernels.triton.sequence_jobs import list_jobs
from tests.kernels import naive
from tests.kernels.backends import DEVICE, on
from tests.kernels.checking import faults
from tests.kernels.compiling import compile_launch
from tests.kernels.dry_run import GPUS, recording
from tests.kernels.test_not_finite import assert_reaches_only

# Both sides of each boundary: short and long, and a whole number of chunks.
RAGGED = [
    (1, "own"),
    (16, "own"),
    (17, "own"),
    (1, "fresh"),
    (3, "other"),
    (3, "own"),
    (64, "fresh"),
    (65, "other"),
]
PADDING = 3


def strided(state):
    """The same values, with other bytes between the slots."""
    return torch.stack([state, torch.full_like(state, torch.nan)], 1)[:, 0]


def assert_close(ours, right, dtype):
    assert naive.worst_row_error(ours.flatten(1), right.flatten(1)) <= naive.TOLERANCE[dtype]


def check(batch, before, after, output, continuation):
    """`continuation(tokens, state)` is their outputs and the state after them, on the host."""
    expected = before.cpu().clone()
    spans = pairwise(batch.query_start_loc.tolist())
    for (start, end), initial in zip(spans, batch.initial_slots.tolist(), strict=True):
        state = before[initial].cpu() if initial >= 0 else torch.zeros_like(expected[0])
        for token, slot in enumerate(batch.slot_mapping[start:end].tolist(), start):
            if slot >= 0 or token == end - 1:
                outputs, new_state = continuation(slice(start, token + 1), state)
                assert_close(output[start : token + 1], outputs, output.dtype)
            if slot >= 0:
                expected[slot] = new_state
    assert_close(after, expected, output.dtype)


@pytest.mark.parametrize(
    ("channels", "biased", "width", "silu"),
    [(40, False, 4, True), (1100, True, 4, True), (40, False, 2, False), (40, True, 7, False)],
)
def test_the_convolution(kernels, cases, channels, biased, width, silu):
    batch, filled = recurrent_batch(cases, RAGGED[: 5 if biased else None], PADDING)
    batch.slot_mapping[2:5] = -1
    x = cases.normal(len(batch.tokens), channels + 8)[:, 8:]
    x[-PADDING:] = torch.nan
    weight = cases.normal(width, channels, dtype=torch.float32)
    bias = cases.normal(channels, dtype=torch.float32) if biased else None
    before = states(cases, filled, width - 1, channels)
    output = kernels.plan_causal_conv1d(batch)(x, weight, bias, after := strided(before), silu)

    def continuation(tokens, state):
        inputs = torch.cat([state, x[tokens].cpu()])
        taps, offset = weight.cpu().T[:, None], bias.cpu() if biased else None
        total = F.conv1d(inputs.T.float(), taps, offset, groups=channels).T
        return F.silu(total) if silu else total, inputs[1 - width :]

    check(batch, before, after, output, continuation)


def on_host(inputs, tokens):
    """As a batch of one in float32, with a copy of its key head for each head."""
    q, k, v, dt = (x[None, tokens].float().cpu() for x in inputs[:4])
    q, k = (x.repeat_interleave(v.shape[2] // k.shape[2], 2) for x in (q, k))
    return q, k, v, F.softplus(dt + inputs.dt_bias.cpu()), inputs.A.cpu()


def delta_rule(inputs, tokens, state):
    q, k, v, dt, A = on_host(inputs, tokens)
    outputs, state = inspect.unwrap(modeling_qwen3_5.torch_recurrent_gated_delta_rule)(
        q, k, v, g=A * dt, beta=inputs.beta[None, tokens].float().cpu().sigmoid(),
        initial_state=state.mT[None], output_final_state=True, use_qk_l2norm_in_kernel=True,
    )  # fmt: skip
    return outputs[0], state[0].mT


def mamba(inputs, tokens, state):
    C, B, x, dt, A = on_host(inputs, tokens)
    outputs, state = inspect.unwrap(modeling_nemotron_h.mamba2_chunk_scan)(
        x, dt, A, B, C, 8, D=inputs.D.cpu(), initial_states=state[None], return_final_states=True
    )
    return outputs[0], state[0]


def kda(inputs, tokens, state):
    modeling = pytest.importorskip("transformers.models.glm5_next.modeling_glm5_next")
    q, k, v, dt = (x[None, tokens].float().cpu() for x in inputs[:4])
    raw = (dt + inputs.dt_bias.cpu()).view(k.shape)
    outputs, state = inspect.unwrap(modeling.recurrent_kimi_delta_attention)(
        q, k, v, g=inputs.min_log_decay * torch.sigmoid(-inputs.A.cpu()[:, None] * raw),
        beta=inputs.beta[None, tokens].float().cpu().sigmoid(),
        initial_state=state.mT[None], output_final_state=True, use_qk_l2norm_in_kernel=True,
    )  # fmt: skip
    return outputs[0], state[0].mT


def kda_shape(heads, size):
    return ScanShape(
        heads=heads,
        key_heads=heads,
        key_dim=size,
        value_dim=size,
        delta_rule=True,
        min_log_decay=-5.0,
    )


def check_scan(kernels, cases, shape, batch, filled, inputs):
    before = states(cases, filled, shape.heads, shape.value_dim, shape.key_dim, dtype=torch.float32)
    output = kernels.plan_scan(batch)(inputs, after := strided(before))
    rule = kda if shape.min_log_decay else delta_rule if shape.delta_rule else mamba
    check(batch, before, after, output, lambda tokens, state: rule(inputs, tokens, state))


@pytest.mark.parametrize("delta", [True, False], ids=["delta", "mamba"])
@pytest.mark.parametrize(
    ("heads", "key_heads", "key_dim", "value_dim", "sequences"),
    [(1, 1, 24, 40, RAGGED), (4, 2, 8, 8, [(2, "own"), (18, "own")])],
    ids=["ragged", "shared-keys"],
)
def test_the_scan(kernels, cases, delta, heads, key_heads, key_dim, value_dim, sequences):
    shape = ScanShape(
        heads=heads, key_heads=key_heads, key_dim=key_dim, value_dim=value_dim, delta_rule=delta
    )
    batch, filled = recurrent_batch(cases, sequences, PADDING)
    batch.slot_mapping[[0, -PADDING - 1]] = -1  # a short and a long one that keep no state
    inputs = shape.inputs(cases, len(batch.tokens))
    for x in inputs[:4]:
        x[-PADDING:] = torch.nan
    check_scan(kernels, cases, shape, batch, filled, inputs)


@on("reference", "reference-bfloat16", "native", "triton", "sm_90")
@pytest.mark.parametrize("rate", [1e-6, 30])
def test_one_key_repeated_with_no_decay_or_with_a_steep_one(kernels, cases, rate):
    """The first is the worst case for the triangular solve, and the second could overflow."""
    shape = ScanShape(heads=1, key_heads=1, key_dim=16, value_dim=16, delta_rule=True)
    batch, filled = recurrent_batch(cases, [(70, "own")])
    inputs = shape.inputs(cases, 70)
    for x in inputs.keys, inputs.queries:
        x[1:] = x[0]
    inputs.beta.fill_(6)
    inputs.A.fill_(-rate)
    check_scan(kernels, cases, shape, batch, filled, inputs)


def test_the_scan_with_a_decay_for_each_channel(kernels, cases):
    shape = kda_shape(2, 24)
    sequences = [(1, "own"), (17, "own"), (17, "fresh"), (3, "other"), (65, "other")]
    batch, filled = recurrent_batch(cases, sequences, PADDING)
    inputs = shape.inputs(cases, len(batch.tokens))
    for x in inputs[:4]:
        x[-PADDING:] = torch.nan
    check_scan(kernels, cases, shape, batch, filled, inputs)


@on("reference", "sm_90", "sm_90-float16")
@pytest.mark.parametrize("bias", [-30, 30])
def test_one_key_repeated_while_no_channel_decays_or_all_do_steeply(kernels, cases, bias):
    """A chunk's decay of exp(-160) has no inverse in any of the types."""
    shape = kda_shape(2, 24)
    batch, filled = recurrent_batch(cases, [(70, "own")])
    inputs = shape.inputs(cases, 70)
    for x in inputs.keys, inputs.queries:
        x[1:] = x[0]
    inputs.beta.fill_(6)
    inputs.dt_bias.fill_(bias)
    check_scan(kernels, cases, shape, batch, filled, inputs)


@on("sm_90")
def test_a_nan_in_one_channel_reaches_no_earlier_token(kernels, cases):
    batch, filled = recurrent_batch(cases, [(70, "fresh"), (20, "own")])
    inputs = kda_shape(2, 24).inputs(cases, 90)
    before = states(cases, filled, 2, 24, 24, dtype=torch.float32)

    def run():
        return kernels.plan_scan(batch)(inputs, before.clone())

    for x in inputs.dt, inputs.keys.flatten(1):
        assert_reaches_only(range(25, 70), run, x, (25, 3))


@on("reference", "native", "sm_90")
def test_more_decodes_than_programs(kernels, cases, monkeypatch):
    monkeypatch.setattr("aioinfer.kernels.triton.scan._SHORT_PROGRAMS", 8)
    shape = ScanShape(heads=1, key_heads=1, key_dim=16, value_dim=16, delta_rule=True)
    batch, filled = recurrent_batch(cases, [(1, "own")] * 18)
    check_scan(kernels, cases, shape, batch, filled, shape.inputs(cases, 18))


@on("sm_90")
def test_jobs_fill_their_table_and_span_blocks_of_sequences():
    batch, _ = recurrent_batch(Cases(DEVICE, torch.float32), [(17, "fresh")] * 260)
    jobs = list_jobs(batch, size=16)
    assert jobs.table[0, 0] == jobs.capacity == 520
    pieces = [[17 * index + 16 * part, 16 - 15 * part] for index in range(260) for part in (0, 1)]
    assert jobs.table[1:, :2].tolist() == pieces


@pytest.mark.parametrize("gate_first", [False, True], ids=["delta", "mamba"])
def test_the_gated_norm(kernels, cases, dtype, gate_first):
    x, gate = cases.normal(9, 3 * 40), cases.normal(9, 200)[:, 16:136]
    weight = cases.normal(3, 40, dtype=torch.float32)
    ours = kernels.gated_rms_norm(x, gate, weight, 0.1, gate_first)
    x, gate, weight = (each.float().cpu() for each in (x, gate, weight))
    if gate_first:
        right = F.rms_norm((x * F.silu(gate)).view(9, 3, 40), [40], eps=0.1)
    else:
        right = modeling_qwen3_5.Qwen3_5RMSNormGated(40, 0.1)(x.view(9, 3, 40), gate.view(9, 3, 40))
    assert_close(ours, right.detach() * weight, dtype)


@on("reference", "sm_90")
def test_the_gated_norm_with_a_sigmoid(kernels, cases, dtype):
    x = cases.normal(9, 80)
    gate = cases.normal(9, 80)
    weight = cases.normal(1, 80, dtype=torch.float32)
    right = F.rms_norm(x.float(), [80], weight[0], 0.1) * gate.float().sigmoid()
    assert_close(kernels.gated_rms_norm(x, gate, weight, 0.1, False, True), right.cpu(), dtype)


GLM_5_3_FLASH = [  # at -tp 4
    CausalConvShape(channels=6144, stride=6144),
    kda_shape(16, 128),
    GatedRMSNormShape(groups=16, size=128, gate_stride=2048, gate_first=False, sigmoid=True),
]
QWEN3_5_27B = [
    CausalConvShape(channels=10_240, stride=16_384),
    ScanShape(heads=48, key_heads=16, key_dim=128, value_dim=128, delta_rule=True),
    GatedRMSNormShape(groups=48, size=128, gate_stride=16_384, gate_first=False),
]
NEMOTRON_3_NANO = [
    CausalConvShape(channels=6144, stride=10_304, bias=True),
    ScanShape(heads=64, key_heads=8, key_dim=128, value_dim=64, delta_rule=False),
    GatedRMSNormShape(groups=8, size=512, gate_stride=10_304, gate_first=True),
]


@on("triton", "sm_90")
@pytest.mark.parametrize("shapes", [QWEN3_5_27B, NEMOTRON_3_NANO], ids=["qwen", "nano"])
def test_the_start_up_check_passes(device, dtype, shapes):
    if not device.is_gpu:
        conv, scan, norm = shapes
        small = replace(scan, heads=2, key_heads=1, value_dim=16)
        shapes = [replace(conv, channels=48), small, replace(norm, groups=2)]
    assert faults(shapes, device, dtype) == {}


@on("sm_80", "sm_100", "sm_120")
def test_a_long_scan_of_a_real_head_on_other_cards(kernels, cases):
    shape = ScanShape(heads=1, key_heads=1, key_dim=128, value_dim=128, delta_rule=True)
    batch, filled = recurrent_batch(cases, [(1, "own"), (270, "own")])
    check_scan(kernels, cases, shape, batch, filled, shape.inputs(cases, 271))


@pytest.mark.offline
@pytest.mark.parametrize(
    ("capability", "shapes", "dtype"),
    [
        *(pytest.param(gpu, QWEN3_5_27B, torch.bfloat16, id=f"qwen-{gpu}") for gpu in GPUS),
        *(pytest.param(gpu, NEMOTRON_3_NANO, torch.bfloat16, id=f"nano-{gpu}") for gpu in (86, 90)),
        *(
            pytest.param(gpu, GLM_5_3_FLASH, torch.bfloat16, id=f"glm-{gpu}")
            for gpu in (80, 90, 100, 120)
        ),
        pytest.param(86, QWEN3_5_27B, torch.float32, id="qwen-86-float32"),
    ],
)
def test_real_shapes_compile_without_spills(monkeypatch, capability, shapes, dtype):
    monkeypatch.setattr("aioinfer.kernels.triton.scan.gpu_of", lambda device: GPUS[capability])
    with recording(capability) as recorder:
        for shape in shapes:
            list(shape.results(triton, Cases(torch.device("meta"), dtype)))
    launches = {launch.variant: launch for launch in recorder.launches}.values()
    assert len(launches) == 6
    for launch in launches:
        binary, name = compile_launch(launch), launch.name
        assert binary.spilled == 0, name
        assert binary.shared_memory <= GPUS[capability].shared_memory, name
        assert "tf32" not in binary.ptx, name
        if name != "_list_jobs":
            assert "ld.global.v4" in binary.ptx or "cp.async.cg" in binary.ptx, name
        if name.endswith("_chunks") and dtype != torch.float32:
            assert "mma" in binary.ptx, name
