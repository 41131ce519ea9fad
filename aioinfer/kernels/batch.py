"""The tensors that a forward pass and a sampler read. All are on the rank's device."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from aioinfer.specs.cache import entries_per_block
from aioinfer.specs.parallel import UNSHARDED, Shard


@dataclass(frozen=True, slots=True)
class MediaBatch:
    """What a step's images add to its batch. All values are zero for text tokens."""

    is_media: Tensor  # bool [tokens, 1]
    features: Tensor | None  # [tokens, a hidden state per layer that takes one] on stage 0
    rope_offsets: Tensor | None  # [tokens, 3] M-RoPE time, height and width, minus the position
    spans: "Spans | None" = None


class Spans(NamedTuple):
    """The images whose tokens attend to each other, each as a sequence that ends with the image."""

    tokens: Tensor  # int64 [image tokens] indices into the step's tokens
    rows: Tensor
    query_start_loc: Tensor
    seq_lens: Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """The tokens of several sequences, packed end to end and then padded. All int32.

    Shapes depend only on the padded number of tokens, so a CUDA graph can hold a batch. Padding
    follows the real entries: a padding token has a negative slot, and a padding sequence has no
    tokens.
    """

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slot_mapping: Tensor  # [tokens] block * block_size + offset, where the token's key and value go
    rows: Tensor  # [sequences] each sequence's row of `block_table`
    query_start_loc: Tensor  # [sequences + 1] where each sequence starts in `tokens`
    seq_lens: Tensor  # [sequences] each sequence's length, including this step's tokens
    block_table: Tensor  # [all rows, blocks], defined only as far as each row's length
    block_size: int
    adapters: Tensor | None = None  # [tokens] adapter slots, or -1. None if all would be -1
    initial_slots: Tensor | None = None  # [sequences], only in a recurrent group
    """The state slot that each sequence starts from, or -1 to start from zeros.

    In a recurrent group, `slot_mapping` has the slot that stores the state after each token, or -1
    if that state is not kept.
    """
    media: MediaBatch | None = None
    token_table: Tensor | None = None  # [all rows, positions] every row's tokens so far
    tokens_per_entry: int = 1
    """Above 1, the cache is compressed, and its slots hold entries.

    Positions, lengths and `block_size` still count tokens. A token at position p sees the first
    (p + 1) // tokens_per_entry entries. `slot_mapping` has the slot of the entry that a token
    belongs to, which only that entry's last token writes.
    """
    shard: Shard = UNSHARDED
    """The entries that this rank holds, under decode context parallelism.

    Positions, lengths and `block_size` still count all tokens. `slot_mapping` is negative for a
    token whose entry another rank holds.
    """

    @property
    def held_block_bits(self) -> int:
        """The base-2 logarithm of the tokens of a block that this rank holds."""
        return (self.block_size // self.shard.size).bit_length() - 1

    def entry_slots(self, rows: Tensor | int, entries: Tensor) -> Tensor:
        """Where the given entries of the given rows lie in the cache. The arguments broadcast.

        `entries` are counted among those that this rank holds.
        """
        per_block = entries_per_block(self.block_size, self.tokens_per_entry, self.shard)
        last_tokens = (self.shard.entry(entries) + 1) * self.tokens_per_entry - 1
        blocks = self.block_table[rows, last_tokens // self.block_size]
        return blocks * per_block + entries % per_block

    def of_spans(self, spans: Spans) -> "Batch":
        """Return the batch of only the image tokens that attend to each other."""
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
        """Return the batch for a scratch cache of only this step's tokens, in blocks of one.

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
    """A layer's cache tensors, and the cache group whose `Batch` addresses them."""

    group: int
    tensors: tuple[Tensor, ...]  # each [slots, *the shape in its spec]


@dataclass(frozen=True, slots=True)
class LowRank:
    """One `Linear`'s columns of the adapter table, which is [slots, highest rank, all columns].

    `down` (LoRA's A) and `up` (LoRA's B) are views of that table. Their last dimension is
    contiguous, and starts at a multiple of 16 bytes. Entries past an adapter's rank are zeros. For
    a token in slot s, the outputs of stacked part p gain `(down[s, :, p] @ x) @ up[s, :, the
    outputs of p]`.
    """

    down: Tensor  # [slots, rank, parts, inputs]
    up: Tensor  # [slots, rank, outputs], already scaled
    parts: tuple[int, ...]
    """The number of outputs of each stacked part, such as q, k and v. There are at most three."""


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """How to sample one token from each row of logits. `rows` indexes the per-request tables."""

    rows: Tensor  # int32 [batch]
    positions: Tensor  # int32 [batch] the position of the token to be sampled
    noise_keys: Tensor  # int32 [all rows, 2]
    settings: Tensor  # float32 [all rows, 4] temperature, top-k, top-p, min-p
    random: bool
    """Whether any request in the batch has a temperature above 0."""
    filtered: bool
    """Whether any such request has a top-k above 0, a top-p below 1 or a min-p above 0."""
