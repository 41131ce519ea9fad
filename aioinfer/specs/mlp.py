"""What sets one family's MLPs and routers apart from another's, for its config and the kernels."""

from typing import Literal

from msgspec import Struct


class Activation(Struct, frozen=True):
    """What lies between an MLP's two products.

    silu        silu(gate) * up
    gelu_tanh   gelu(gate) * up, in GELU's tanh form
    swiglu_oai  gate * sigmoid(alpha * gate) * (up + 1), where gate <= limit and |up| <= limit
    relu2       relu(up) ** 2, with no gate
    """

    kind: Literal["silu", "gelu_tanh", "swiglu_oai", "relu2"] = "silu"
    alpha: float = 1.702
    limit: float = 7.0

    @property
    def gated(self) -> bool:
        return self.kind != "relu2"


class Routing(Struct, frozen=True, kw_only=True):
    """How a router's logits become each token's experts and their weights.

    A softmax of the best logits alone, as in gpt-oss, is a softmax of all that is renormalized.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    """Whether the chosen experts' scores are scaled to add up to 1."""
    groups: int = 1
    """Equal runs of experts. A token chooses only within its `top_groups` best.

    A group counts for its two best experts if the router has a selection bias (DeepSeek V3), and
    otherwise for its best one (DeepSeek V2).
    """
    top_groups: int = 1
    scale: float = 1.0
    """Multiplies the weights last: `routed_scaling_factor`."""
