"""Packed, chunked steps through our attention must give the logits of the model's own eager pass.

Many classes run without complaint and are wrong: they mix tokens outside attention, count
positions for themselves, or scale RoPE by the longest sequence in the step. Rounding in 16 bits
could hide the first two, so they also have tests that leave no room for it.
"""

import inspect
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import lcm
from typing import Any

import torch
from torch import Tensor

from aioinfer.errors import UnsupportedError
from aioinfer.kernels.batch import Batch, LayerCache
from aioinfer.kernels.selection import LOGITS_TOLERANCE, centered, row_errors
from aioinfer.layers.matrices import Matrix
from aioinfer.models.network import Network
from aioinfer.models.transformers_backend.attention import Arguments, AttentionCall, handled_by
from aioinfer.models.transformers_backend.trace import inputs

_DECODES = 3
# Each step's sequences, in order, and their new tokens.
_STEPS = ({0: 17, 1: 2, 2: 9}, {2: 12, 1: 19, 0: 4}, *[{1: 1, 0: 1, 2: 1}] * _DECODES)
_LENGTH = sum(step[0] for step in _STEPS)
_NAMES = ("a step's first sequence", "a sequence beside others", "a sequence at high positions")
_NOISE_MARGIN = 4
_FEW_TOKENS = 4  # for the exact tests


class Check:
    """Checks a model on three sequences, of which the last ends at the longest context."""

    def __init__(
        self, model: Any, calls: Sequence[AttentionCall], vocab_size: int, max_length: int
    ) -> None:
        """`model` is still as transformers made it, with eager attention."""
        if max_length < _LENGTH:
            raise UnsupportedError(f"it has under {_LENGTH} positions, too few to check it")
        self._model = model
        self._calls = calls
        far = max_length - _LENGTH
        self._far = far = far - far % lcm(*(call.chunk for call in calls if call.chunk))
        # Low ids are common tokens.
        random = torch.Generator().manual_seed(0)
        tokens = torch.randint(100, 1000, (len(_NAMES), _LENGTH), generator=random) % vocab_size
        positions = torch.tensor([[0], [0], [far]]) + torch.arange(_LENGTH)
        self._tokens = tokens.to(model.device)
        self._positions = positions.to(model.device)
        near = self._near()
        self._wanted = torch.cat([near, self._eager(self._tokens[2], far, far)])

        def nudge(_: object, __: object, embedded: Tensor) -> Tensor:
            noise = torch.randn(embedded.shape, generator=random).to(embedded)
            return embedded + embedded * noise * torch.finfo(embedded.dtype).eps

        # Some models amplify a rounding error so much that any two implementations differ.
        with model.get_input_embeddings().register_forward_hook(nudge):
            noise = float(row_errors(centered(self._near()), centered(near)).median())
        self._tolerance = max(LOGITS_TOLERANCE[model.dtype], _NOISE_MARGIN * noise)

    def require_given_positions(self) -> None:
        """The model must use the positions it is given, from 0. Attention is still eager here."""
        tokens = self._tokens[0, :_FEW_TOKENS]
        far = self._far
        # The noise is zero, unless the device sums in no fixed order.
        noise = _error(own := self._eager(tokens, 0, None), self._eager(tokens, 0, None))
        if _error(own, self._eager(tokens, 0, 0)) > _NOISE_MARGIN * noise:
            raise UnsupportedError("its positions do not start at 0")
        if (
            _error(self._eager(tokens, far, far), self._eager(tokens, 0, far))
            > _NOISE_MARGIN * noise
        ):
            raise UnsupportedError("it counts positions for itself, whatever it is told")

    def require_separate_tokens(self) -> None:
        """With attention cut out, a NaN in one token must not reach the others."""

        def nothing(given: Arguments) -> Tensor:
            return given.value.new_zeros(
                (1, _FEW_TOKENS, given.query.shape[1], given.value.shape[3])
            )

        def poison(_: object, __: object, embedded: Tensor) -> None:
            embedded[:, 1] = torch.nan

        arguments = inputs(self._tokens[0, :_FEW_TOKENS], self._positions[0, :_FEW_TOKENS])
        with self._model.get_input_embeddings().register_forward_hook(poison), handled_by(nothing):
            if self._model(**arguments).logits[0].isnan().any(-1).sum() > 1:
                raise UnsupportedError("it mixes tokens outside attention")

    def require_equal_logits(self, network: Network, head: Matrix) -> None:
        """Only medians count, since a tie between experts may change a token by any amount."""
        device = self._tokens.device
        slots = self._tokens.numel()
        caches = [
            LayerCache(0, (torch.empty(shape, dtype=network.dtype, device=device),))
            for shape in ((slots, 2, call.kv_heads, call.head_dim) for call in self._calls)
        ]
        errors = torch.empty(slots, device=device)
        for batch in self._batches():
            logits = head(network.forward([batch], torch.empty(0), caches, lambda: None))
            wanted = self._wanted[batch.slot_mapping]
            errors[batch.slot_mapping] = row_errors(centered(logits), centered(wanted))
        for name, own in zip(_NAMES, errors.view_as(self._tokens), strict=True):
            error = max(float(part.median()) for part in own.tensor_split([_LENGTH - _DECODES]))
            if error > self._tolerance:
                raise UnsupportedError(
                    f"through paged attention, the logits of {name} differ from the model's own "
                    f"by {error:.1%}"
                )

    def _near(self) -> Tensor:
        logits: Tensor = self._model(input_ids=self._tokens[:2], use_cache=False).logits
        return logits.flatten(0, 1)

    def _eager(self, tokens: Tensor, seen: int, first_position: int | None) -> Tensor:
        """The logits of tokens that follow `seen` others, whose keys a cache has since dropped."""
        from transformers import DynamicCache

        class Forgetful(DynamicCache):
            def get_seq_length(self, layer_idx: int = 0) -> int:
                return seen

            def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
                return len(tokens), seen

        is_renamed = "cache" in inspect.signature(self._model.forward).parameters
        arguments: dict[str, Any] = {"cache" if is_renamed else "past_key_values": Forgetful()}
        if first_position is not None:
            arguments["position_ids"] = self._positions[:1, : len(tokens)] + first_position
        logits: Tensor = self._model(input_ids=tokens[None], **arguments).logits[0]
        return logits

    def _batches(self) -> Iterator[Batch]:
        """The steps' batches, in blocks of one token, so that a token's slot is its flat index."""
        tokens = self._tokens
        table = torch.arange(tokens.numel(), dtype=torch.int32, device=tokens.device)
        table = table.view_as(tokens)
        computed = [0] * len(tokens)
        for step in _STEPS:
            slots = torch.cat([table[row, computed[row] :][:count] for row, count in step.items()])
            for row, count in step.items():
                computed[row] += count
            yield Batch(
                tokens=tokens.flatten()[slots].int(),
                positions=self._positions.flatten()[slots].int(),
                slot_mapping=slots,
                rows=table.new_tensor([*step]),
                query_start_loc=table.new_tensor([0, *accumulate(step.values())]),
                seq_lens=table.new_tensor([computed[row] for row in step]),
                block_table=table,
                block_size=1,
            )


def _error(found: Tensor, wanted: Tensor) -> float:
    return float(row_errors(found, wanted).max())
