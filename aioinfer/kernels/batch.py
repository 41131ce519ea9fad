"""The tensors that a forward pass and a sampler read. All are on the rank's device."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class ImageBatch:
    """What the images among a step's tokens add to it. For text, all of it is zeros."""

    is_image: Tensor  # bool [tokens, 1]
    features: Tensor | None  # [tokens, a hidden state for each layer that takes one], first stage
    rope_offsets: Tensor | None  # [tokens, 3] M-RoPE's time, height and width, less the position
    spans: "Spans | None" = None


class Spans(NamedTuple):
    """Images whose tokens see each other, each as a sequence that ends with it."""

    tokens: Tensor  # int64 [their tokens] indexes into the step's
    rows: Tensor
    query_start_loc: Tensor
    seq_lens: Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """The tokens of several sequences, packed end to end and then padded. All int32.

    Shapes depend only on the padded number of tokens, so a CUDA graph can hold a batch. Padding
    follows the real entries: its tokens have a negative slot, and its sequences have no tokens.
    """

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slot_mapping: Tensor  # [tokens] block * block_size + offset, where the token's key and value go
    rows: Tensor  # [sequences]
    query_start_loc: Tensor  # [sequences + 1] where each sequence starts in `tokens`
    seq_lens: Tensor  # [sequences] its context, which ends with those tokens
    block_table: Tensor  # [all rows, blocks], defined only as far as each row's length
    block_size: int
    adapters: Tensor | None = None  # [tokens] each one's slot, or -1. None if all would be -1
    initial_slots: Tensor | None = None  # [sequences], in a recurrent group alone
    """The slot of the state that each starts from, or -1 for zeros. `slot_mapping` then has the
    slot that takes the state after each token, or -1."""
    images: ImageBatch | None = None

    def of_spans(self, spans: Spans) -> "Batch":
        return replace(
            self,
            tokens=self.tokens[spans.tokens],
            positions=self.positions[spans.tokens],
            slot_mapping=self.slot_mapping[spans.tokens],
            rows=spans.rows,
            query_start_loc=spans.query_start_loc,
            seq_lens=spans.seq_lens,
        )

    def of_whole_texts(self, max_length: int) -> "Batch":
        """For a cache that holds just this step's tokens, in their order and in blocks of one.

        Row n of the block table is n, n + 1 and so on, for the text that starts at n.
        """
        count = len(self.tokens)
        slots = torch.arange(count + max_length, dtype=torch.int32, device=self.tokens.device)
        return replace(
            self,
            slot_mapping=slots[:count],
            rows=self.query_start_loc[:-1],
            block_table=slots.unfold(0, max_length, 1),
            block_size=1,
        )


@dataclass(frozen=True, slots=True)
class LayerCache:
    """The memory that a layer asked for, and the group whose `Batch` finds things in it."""

    group: int
    tensors: tuple[Tensor, ...]  # each [slots, *the shape in its spec]


@dataclass(frozen=True, slots=True)
class LowRank:
    """One `Linear`'s columns of the adapter table, which is [slots, highest rank, all columns].

    Both are views of that table, with contiguous lines that start at multiples of 16 bytes. Lines
    past an adapter's rank are zeros. A token in slot s gains, in the outputs of stacked part p,
    `(down[s, :, p] @ x) @ up[s, :, those outputs]`.
    """

    down: Tensor  # [slots, rank, parts, inputs]
    up: Tensor  # [slots, rank, outputs], already scaled
    parts: tuple[int, ...]
    """How many of the outputs each part has. There are three parts at most."""


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """How to draw one token from each line of logits. `rows` indexes the tables."""

    rows: Tensor  # int32 [lines]
    positions: Tensor  # int32 [lines] where the drawn token will stand
    noise_keys: Tensor  # int32 [all rows, 2]
    settings: Tensor  # float32 [all rows, 4] temperature, top-k, top-p, min-p
    random: bool
    """Whether any line has a temperature above 0."""
    filtered: bool
    """Whether any such line has a top-k above 0, a top-p below 1 or a min-p above 0."""
