"""Hyper-connections, against transformers' module for DeepSeek V4."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from aioinfer.kernels.hyper_connection import HyperConnectionSpec
from aioinfer.kernels.shapes.hyper_connection import HyperConnectionShape
from aioinfer.kernels.triton import hyper_connection
from tests.kernels import naive
from tests.kernels.backends import on
from tests.kernels.checking import faults
from tests.kernels.compiling import assert_fits, launches_of


def shape_of(size, streams=4, iterations=20):
    spec = HyperConnectionSpec(
        streams=streams, sinkhorn_iterations=iterations, eps=1e-3, norm_eps=0.1
    )
    return HyperConnectionShape(size=size, spec=spec)


def their_module(shape, weights, scales):
    modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    spec = shape.spec
    config = SimpleNamespace(
        hc_mult=spec.streams,
        hc_sinkhorn_iters=spec.sinkhorn_iterations,
        hc_eps=spec.eps,
        rms_norm_eps=spec.norm_eps,
        hidden_size=shape.size,
    )
    module = modeling.DeepseekV4HyperConnection(config).requires_grad_(False)
    module.load_state_dict({"fn": weights.projection, "base": weights.bias, "scale": scales})
    return module


def assert_close(ours, right, dtype):
    assert naive.worst_row_error(ours.flatten(1), right.flatten(1)) <= naive.TOLERANCE[dtype]


@pytest.mark.parametrize("shape", [shape_of(144), shape_of(40, 3, 2)], ids=["four", "three"])
def test_two_blocks(kernels, cases, dtype, shape, monkeypatch):
    """A program loops over tiles of the hidden size. The last token is padding."""
    monkeypatch.setattr(hyper_connection, "_MAX_SPLITS", 2)
    count = shape.spec.streams
    weights = shape.weights(cases)
    scales = torch.tensor([0.7, -1.3, 2.0])
    weights.scale.copy_(scales.repeat_interleave(torch.tensor([count, count, count**2])))
    module = their_module(shape, weights, scales)
    x = cases.normal(18, count, shape.size)
    streams = x[:-1].float().cpu()
    residual = None
    for _ in range(2):
        x[-1] = torch.nan
        normed, residual = kernels.hyper_connect(x, residual, weights, shape.spec)
        assert_close(residual.values[:-1], streams, dtype)
        streams = residual.values[:-1].float().cpu()
        post, comb, collapsed = (each[0] for each in module(streams[None]))
        right = F.rms_norm(collapsed, [shape.size], weights.norm.float().cpu(), 0.1)
        assert_close(normed[:-1], right, dtype)
        # The gates have float32's accuracy, whatever the streams' type.
        assert_close(residual.gates[:-1], torch.cat([post[:, None], comb], 1), torch.float32)

        x = cases.normal(18, shape.size)
        streams = post[..., None] * x[:-1, None].float().cpu() + comb.mT @ streams
        assert_close(residual.plus(x)[:-1], streams, dtype)


@on("sm_90")
def test_the_start_up_check_passes(device, dtype):
    assert faults([shape_of(144)], device, dtype) == {}


@pytest.mark.offline
@pytest.mark.slow
@pytest.mark.parametrize(("capability", "size"), [(80, 4096), (90, 7168), (100, 4096), (120, 4096)])
def test_real_shapes_compile_without_spills(capability, size):
    launches = launches_of(shape_of(size), capability)
    assert len(launches) == 3
    for launch in launches:
        ptx = assert_fits(launch).ptx
        assert "ld.global.v4" in ptx, launch.name
        assert ("mma" in ptx) == (launch.name == "_update_and_project")
