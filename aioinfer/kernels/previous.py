"""The entry points that `models/` calls until its layers route and activate for themselves."""

from functools import partial
from typing import Any

from aioinfer.kernels import Kernels
from aioinfer.kernels.quantized import ExpertWeights
from aioinfer.mlp_specs import Activation, Routing


class WithPreviousNames:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self.silu_multiply = partial(kernels.activate, activation=Activation("silu"))
        self.gelu_multiply = partial(kernels.activate, activation=Activation("gelu_tanh"))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def fused_moe(self, x: Any, logits: Any, slots: Any, gate_up: Any, down: Any, spec: Any) -> Any:
        routing = Routing(top_k=spec.top_k, renormalize=spec.renormalize)
        ids, weights = self._kernels.route(logits, routing)
        experts = ExpertWeights(gate_up, down)
        return self._kernels.fused_moe(x, ids, weights, slots, experts, Activation())
