"""The kinds of MLP activation and of MoE routing, shared by model configs and kernels."""

from typing import Literal

from msgspec import Struct

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]
"""The function from a router's logits to scores, by the name that `scoring_func` gives it."""


class Activation(Struct, frozen=True):
    """The activation between an MLP's up and down projections.

    silu          silu(gate) * up
    clamped_silu  the same, where gate <= limit and |up| <= limit (`swiglu_limit`)
    gelu_tanh     gelu(gate) * up, in GELU's tanh form
    swiglu_oai    gate * sigmoid(alpha * gate) * (up + 1), clamped in the same way
    relu2         relu(up) ** 2, with no gate
    """

    kind: Literal["silu", "clamped_silu", "gelu_tanh", "swiglu_oai", "relu2"] = "silu"
    alpha: float = 1.702
    limit: float = 7.0

    @property
    def gated(self) -> bool:
        return self.kind != "relu2"


class Routing(Struct, frozen=True, kw_only=True):
    """How a router's logits become each token's experts and their weights.

    gpt-oss takes a softmax over the top-k logits, which equals a full softmax with `renormalize`.
    """

    top_k: int
    scoring: Scoring = "softmax"
    renormalize: bool = True
    """Whether the chosen experts' scores are scaled to add up to 1."""
    groups: int = 1
    """Experts form this many equal groups. A token chooses only within its `top_groups` best.

    A group's score is the sum of its two best experts' if the router has a selection bias (DeepSeek
    V3), and otherwise that of its best expert (DeepSeek V2).
    """
    top_groups: int = 1
    scale: float = 1.0
    """`routed_scaling_factor`, which multiplies the experts' weights last."""
