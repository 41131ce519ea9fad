"""What Gated DeltaNet and Mamba-2 share between their projections: convolution, scan and norm."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from aioinfer.errors import UnsupportedError
from aioinfer.kernels.recurrence import CONV_WIDTH, ScanInputs
from aioinfer.kernels.shapes.recurrence import CausalConvShape, GatedRMSNormShape, ScanShape
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.specs.cache import StateSpec
from aioinfer.specs.parallel import Heads

_MAX_KEY_DIM = 256


class RecurrentSpec(Struct, frozen=True, kw_only=True):
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    norm_eps: float

    def check(self) -> None:
        if self.heads % self.key_heads:
            raise UnsupportedError(
                f"its recurrent layers' {self.heads} heads cannot share {self.key_heads} key heads "
                "evenly"
            )
        if self.conv_width > CONV_WIDTH:
            raise UnsupportedError(
                f"its convolutions are {self.conv_width} wide, and at most {CONV_WIDTH} is served"
            )
        if self.key_dim > _MAX_KEY_DIM:
            raise UnsupportedError(
                f"its recurrent layers' keys have {self.key_dim} values, and at most "
                f"{_MAX_KEY_DIM} are served"
            )


class Recurrence:
    """Takes a fused [q, k, v, gate] projection through the convolution, the scan and the norm."""

    def __init__(
        self,
        b: Builder,
        spec: RecurrentSpec,
        heads: Heads,
        *,
        stride: int,
        conv_channels: Sequence[range],
        conv_bias: bool,
        norm_weight: Tensor,
        delta_rule: bool,
    ) -> None:
        """`stride` is the width of the input projection. `conv_channels` says where the rank's
        queries, keys and values are in the stored convolution."""
        own = len(heads.queries.own)
        own_keys = len(heads.kv.own)
        self._spec = spec
        self._norm_weight = norm_weight
        self._gate_first = not delta_rule
        self._sizes = [own_keys * spec.key_dim] * 2 + [own * spec.value_dim]
        channels = sum(self._sizes)
        conv_state = (CONV_WIDTH - 1, channels), b.dtype_name
        scan_state = (own, spec.value_dim, spec.key_dim), "float32"
        self._cache = b.cache(StateSpec((conv_state, scan_state)))

        stored_channels = 2 * spec.key_heads * spec.key_dim + spec.heads * spec.value_dim
        read = partial(b.read, dtype=torch.float32)

        def own_channels(whole: Tensor) -> Tensor:
            return torch.cat([whole[span.start : span.stop] for span in conv_channels])

        def conv_weight(whole: Tensor) -> Tensor:
            """[CONV_WIDTH, channels]. A narrower convolution has zeros for the oldest tokens."""
            return F.pad(
                own_channels(whole)[:, 0], (CONV_WIDTH - spec.conv_width, 0)
            ).T.contiguous()

        self._conv = (
            b.derived(conv_weight, read("conv1d.weight", stored_channels, 1, spec.conv_width)),
            b.derived(own_channels, read("conv1d.bias", stored_channels)) if conv_bias else None,
        )
        self._dt_bias = b.hold(read("dt_bias", heads.queries))
        self._A = b.derived(lambda A_log: -A_log.exp(), read("A_log", heads.queries))
        self._D = None if delta_rule else b.hold(read("D", heads.queries))
        groups, size = norm_weight.shape
        self._conv_shape = CausalConvShape(channels=channels, stride=stride, bias=conv_bias)
        self._scan_shape = ScanShape(
            heads=own,
            key_heads=own_keys,
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            delta_rule=delta_rule,
        )
        self._norm_shape = GatedRMSNormShape(
            groups=groups, size=size, gate_stride=stride, gate_first=self._gate_first
        )
        b.uses(self._conv_shape, self._scan_shape, self._norm_shape)

    def __call__(
        self, qkvz: Tensor, dt: Tensor, beta: Tensor | None, ctx: ForwardContext
    ) -> Tensor:
        spec = self._spec
        kernels = ctx.kernels
        own = ctx.caches[self._cache]
        conv_state, scan_state = own.tensors
        qkv, gate = qkvz.split([sum(self._sizes), self._sizes[2]], 1)
        convolve = ctx.plan(kernels[self._conv_shape].plan_causal_conv1d, own.group)
        qkv = convolve(qkv, *self._conv, conv_state)
        queries, keys, values = qkv.split(self._sizes, 1)
        inputs = ScanInputs(
            queries.unflatten(1, (-1, spec.key_dim)),
            keys.unflatten(1, (-1, spec.key_dim)),
            values.unflatten(1, (-1, spec.value_dim)),
            dt,
            self._dt_bias,
            self._A,
            self._D,
            beta,
        )
        scan = ctx.plan(kernels[self._scan_shape].plan_scan, own.group)
        x = scan(inputs, scan_state).flatten(1)
        gated_rms_norm = kernels[self._norm_shape].gated_rms_norm
        return gated_rms_norm(x, gate, self._norm_weight, spec.norm_eps, self._gate_first)
