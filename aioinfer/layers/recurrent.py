"""What recurrent layers share between their projections: a convolution, a scan and a norm."""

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
from aioinfer.specs.parallel import Heads, Split

_MAX_KEY_DIM = 256


class RecurrentSpec(Struct, frozen=True, kw_only=True):
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    norm_eps: float
    sigmoid_gate: bool = False
    """Whether the output's gate goes through a sigmoid, and not through SiLU."""
    min_log_decay: float | None = None
    """KDA's lower bound on the logarithm of a decay. If set, each key channel has its own decay."""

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
    """Takes a fused [q, k, v] projection through the convolution, the scan and the gated norm."""

    def __init__(
        self,
        b: Builder,
        spec: RecurrentSpec,
        heads: Heads,
        *,
        stride: int,
        gate_stride: int,
        conv_parts: Sequence[tuple[str, Split]],
        conv_bias: bool,
        norm_weight: Tensor,
        delta_rule: bool,
    ) -> None:
        """`stride` and `gate_stride` are the widths of the projections that hold the inputs and
        the gate. `conv_parts` names the stored convolutions of the queries, keys and values, each
        with the rank's channels of it."""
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

        read = partial(b.read, dtype=torch.float32)

        def conv_weight(*parts: Tensor) -> Tensor:
            """[CONV_WIDTH, channels]. A narrower convolution has zeros for the oldest tokens."""
            return F.pad(torch.cat(parts)[:, 0], (CONV_WIDTH - spec.conv_width, 0)).T.contiguous()

        weights = (read(f"{name}.weight", own, 1, spec.conv_width) for name, own in conv_parts)
        biases = (read(f"{name}.bias", own) for name, own in conv_parts)
        self._conv = (
            b.derived(conv_weight, *weights),
            b.derived(lambda *parts: torch.cat(parts), *biases) if conv_bias else None,
        )
        decays_per_head = 1 if spec.min_log_decay is None else spec.key_dim
        self._dt_bias = b.hold(read("dt_bias", heads.queries.times(decays_per_head)))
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
            min_log_decay=spec.min_log_decay,
        )
        self._norm_shape = GatedRMSNormShape(
            groups=groups,
            size=size,
            gate_stride=gate_stride,
            gate_first=self._gate_first,
            sigmoid=spec.sigmoid_gate,
        )
        b.uses(self._conv_shape, self._scan_shape, self._norm_shape)

    def __call__(
        self, qkv: Tensor, gate: Tensor, dt: Tensor, beta: Tensor | None, ctx: ForwardContext
    ) -> Tensor:
        spec = self._spec
        kernels = ctx.kernels
        own = ctx.caches[self._cache]
        conv_state, scan_state = own.tensors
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
            spec.min_log_decay,
        )
        scan = ctx.plan(kernels[self._scan_shape].plan_scan, own.group)
        x = scan(inputs, scan_state).flatten(1)
        gated_rms_norm = kernels[self._norm_shape].gated_rms_norm
        return gated_rms_norm(
            x, gate, self._norm_weight, spec.norm_eps, self._gate_first, spec.sigmoid_gate
        )
