"""Learns how a model uses attention by running it without weights, and refuses what we lack.

Windows and chunks are often thousands of tokens long, which no prompt at start-up could test. So
each layer's mask is asked about such positions directly, and must be exactly one that we compute.
"""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.errors import UnsupportedError
from aioinfer.models.transformers_backend.attention import (
    SINKS,
    Arguments,
    AttentionCall,
    Mask,
    handled_by,
)

_TOKENS = 5
_MIN_SPAN = 1 << 17  # the fewest positions that a mask is asked about
_HARMLESS_TENSORS = {*SINKS, "position_ids", "cache_position", "position_embeddings"}


@dataclass
class Trace:
    calls: list[AttentionCall] = field(default_factory=list)
    backbone: str = ""
    """The name of the module that turns tokens into hidden states."""
    hidden_size: int = 0
    vocab_size: int = 0


def trace(model: Any) -> Trace:
    """Record the attention calls of a model that is on the `meta` device."""
    from transformers import PreTrainedModel

    found = Trace()
    given = []

    def attend(arguments: Arguments) -> Tensor:
        given.append(arguments)
        query = arguments.query
        value = arguments.value
        return torch.zeros((1, _TOKENS, query.shape[1], value.shape[3]), dtype=value.dtype)

    def note_backbone(module: Any, _: object, output: Any) -> None:
        """Note a candidate backbone. The outermost one finishes last, and so is kept."""
        found.backbone = names[module]
        found.hidden_size = output[0].shape[-1]

    inner = (each for each in model.named_modules() if isinstance(each[1], PreTrainedModel))
    names = {module: name for name, module in inner if name}
    zeros = _ZerosForMeta()  # type: ignore[no-untyped-call]
    with ExitStack() as stack, torch.no_grad(), zeros, handled_by(attend):
        for module in names:
            stack.enter_context(module.register_forward_hook(note_backbone))
        tokens = torch.arange(_TOKENS)
        found.vocab_size = model(**inputs(tokens, tokens)).logits.shape[-1]
    if not (given and found.backbone):
        raise UnsupportedError("its layers do not use transformers' attention interface")
    reaches = {id(each.mask): each.mask for each in given}
    classified = {key: _reach(mask) for key, mask in reaches.items()}
    found.calls = [_describe(each, *classified[id(each.mask)]) for each in given]
    return found


def inputs(tokens: Tensor, positions: Tensor) -> dict[str, Any]:
    """Packed sequences pose as one. Without a padding mask, transformers would look for them."""
    ids = tokens.long()[None]
    return {
        "input_ids": ids,
        "position_ids": positions.long()[None],
        "attention_mask": torch.ones_like(ids),
        "use_cache": False,
    }


def _describe(given: Arguments, window: int | None, chunk: int | None) -> AttentionCall:
    query = given.query
    key = given.key
    value = given.value
    options = given.options
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in _HARMLESS_TENSORS:
            raise UnsupportedError(f"its attention takes {name}, and ours does not")
    is_packed = all((x.shape[0], x.shape[2]) == (1, _TOKENS) for x in (query, key, value))
    if not is_packed or key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1]:
        raise UnsupportedError("its attention does not have one key and one value for each token")
    scale = options.get("scaling")
    return AttentionCall(
        heads=query.shape[1],
        kv_heads=key.shape[1],
        head_dim=max(key.shape[3], value.shape[3]),
        spec=AttentionSpec(
            scale=query.shape[3] ** -0.5 if scale is None else float(scale),
            window=window,
            soft_cap=options.get("softcap"),
        ),
        chunk=chunk,
        sinks=given.sinks is not None,
    )


def _reach(mask: object) -> tuple[int | None, int | None]:
    """A mask's sliding window and its chunk size. At most one of them is set."""
    if not isinstance(mask, Mask):
        raise UnsupportedError("its layers make masks of their own, or have none")
    size = mask.local_size or 1
    span = max(_MIN_SPAN, 3 * size)
    edges = torch.tensor([0, size, 2 * size, span - 2])
    queries = (edges[:, None] + torch.arange(-1, 2)).clamp(min=0).view(-1, 1)
    keys = torch.arange(span)
    zero = torch.zeros((), dtype=torch.long)
    visible = mask.is_visible(zero, zero, queries, keys)
    causal = keys <= queries
    known = {
        (None, None): causal,
        (size, None): causal & (keys > queries - size),
        (None, size): causal & (keys // size == queries // size),
    }
    for reach, ours in known.items():
        if torch.equal(visible.expand_as(ours), ours):
            return reach
    raise UnsupportedError("its attention is not causal, with or without a window or chunks")


class _ZerosForMeta(TorchDispatchMode):
    """Weights stay on `meta`, and whatever is computed from them and the inputs is zeros.

    Activations thus have values, which routers and masks read, at no cost in arithmetic.
    """

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not any(x.is_meta for x in tensors):
            on_host = {"device": "cpu"} if "device" in kwargs else {}
            return func(*args, **kwargs | on_host)
        if func is torch.ops.aten._local_scalar_dense.default:
            return 0
        if func.is_view or (all(x.is_meta for x in tensors) and "device" not in kwargs):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return args[0]
        args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
        shapes = func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        return tree_map_only(Tensor, lambda x: torch.zeros_like(x, device="cpu"), shapes)
