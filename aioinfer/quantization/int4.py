"""What the formats of 4-bit integers share: groups with a scale and a zero point, in any order."""

import math
from collections.abc import Sequence
from typing import Annotated, ClassVar

import torch
from msgspec import Meta
from torch import Tensor

from aioinfer.errors import ConfigError, UnsupportedError
from aioinfer.kernels.quantized import RUN, Int4, Layout, pack_int4
from aioinfer.quantization.format import Cut, Format, Piece, StoredMatrix, Upload, window

MIDDLE = 8
"""The zero point of a symmetric grid."""

GroupSize = Annotated[int, Meta(ge=-1)]


def group_of(size: int | None) -> int | None:
    if size is None or size == -1:
        return None
    if size == 0 or size % 8:
        raise UnsupportedError(f"its group_size is {size}, and must be -1 or a multiple of 8")
    return size


class Int4Format(Format, frozen=True, kw_only=True):
    act_order: bool = False
    """Whether a group's inputs are scattered over the row, as a stored table (`g_idx`) says."""

    ORDER: ClassVar[str] = "g_idx"
    """The suffix of the tensor that gives each input's group."""

    @property
    def layout(self) -> Layout:
        return Layout("int4", self.group)

    @property
    def may_refuse(self) -> bool:
        return True

    def read(self, piece: Piece, columns: range, upload: Upload) -> tuple[Tensor, Tensor, Tensor]:
        """A piece's codes [rows, columns], and its zeros and scales [rows, all groups]."""
        raise NotImplementedError

    def unpack(self, words: Tensor, wanted: range, upload: Upload) -> Tensor:
        """The `wanted` columns of 4-bit values, which are packed eight to an int32 in each row."""
        words = upload(words[:, wanted.start // 8 : -(-wanted.stop // 8)])
        pairs = words.contiguous().flatten().view(torch.uint8)
        codes = self.in_order(torch.stack([pairs & 15, pairs >> 4], -1))
        return codes.reshape(len(words), -1).narrow(1, wanted.start % 8, len(wanted))

    def in_order(self, nibbles: Tensor) -> Tensor:
        """Put unpacked nibbles in order. Most formats already have them so, lowest bits first."""
        return nibbles

    def load(self, pieces: Sequence[Piece], cut: Cut, upload: Upload) -> Int4:
        parts = zip(*(self.read(piece, cut.columns, upload) for piece in pieces), strict=True)
        codes, zeros, scales = map(torch.cat, parts)
        return self._pack(codes, zeros, scales, self._stored_groups(pieces, cut), cut)

    def imitate(self, weight: Tensor, cut: Cut) -> Int4:
        shuffled = torch.randperm(cut.inputs, generator=torch.Generator().manual_seed(0))
        groups = shuffled[window(cut.columns)] // (self.group or cut.inputs)
        step = 0.02 / 7
        codes = (weight / step + MIDDLE).round_().to(torch.uint8)
        zeros = codes.new_full((len(codes), self.group_count(cut.inputs)), MIDDLE)
        scales = torch.full_like(zeros, step, dtype=torch.float16)
        return self._pack(codes, zeros, scales, groups, cut)

    def nbytes(self, rows: int, cut: Cut) -> int:
        columns = len(cut.columns)
        run = self.run_length(cut)
        order_bytes = 0
        if self.act_order:
            run, num_runs = self._padded_runs(cut)
            columns = run * num_runs
            order_bytes = 4 * columns
        return rows * (-(-columns // RUN) * RUN + 5 * (columns // run)) // 2 + order_bytes

    def check(self, matrix: StoredMatrix) -> None:
        if matrix.outputs % 8 or matrix.inputs % 8:
            raise UnsupportedError(
                f"{matrix.name} is {matrix.outputs} by {matrix.inputs}, and 4-bit matrices need "
                "multiples of 8"
            )

    def _stored_groups(self, pieces: Sequence[Piece], cut: Cut) -> Tensor:
        """The group of each column."""
        size = self.group or cut.inputs
        in_order = torch.arange(cut.columns.start, cut.columns.stop) // size
        tables = (piece.tensors.get(self.ORDER) for piece in pieces)
        groups, *others = (in_order if x is None else x[window(cut.columns)].long() for x in tables)
        if not all(map(groups.equal, others)):
            raise ConfigError(
                f"{' and '.join(piece.name for piece in pieces)} are multiplied as one, but their "
                "g_idx tensors order the inputs differently. Use a checkpoint without act-order."
            )
        exist = groups.min() >= 0 and groups.max() < self.group_count(cut.inputs)
        if not exist or groups.bincount().max() > size:
            raise ConfigError(
                f"The g_idx of {pieces[0].name} does not fit the group_size in config.json. Use "
                "the config.json that the weights were saved with."
            )
        if not self.act_order and not groups.equal(in_order):
            raise ConfigError(
                f"The g_idx of {pieces[0].name} reorders its inputs. Set desc_act to true and "
                "static_groups to false in the quantization_config of config.json."
            )
        return groups

    def _padded_runs(self, cut: Cut) -> tuple[int, int]:
        """Under act-order: the length of a run, and the number of runs that a matrix has room for.

        Experts are stacked, so they have room for any order. Other matrices have room for the half
        run that a group's padding takes on average, plus four standard deviations. Checkpoints with
        different orders thus get the same layout, and one can be loaded over another.
        """
        size = self.group or cut.inputs
        count = self.group_count(cut.inputs)
        run = size if len(cut.columns) == size * count else math.gcd(size, RUN)
        max_runs = min((len(cut.columns) + count * (run - 1)) // run, count * size // run)
        likely_runs = math.ceil(len(cut.columns) / run + count / 2 + 2 * math.sqrt(count))
        return run, max_runs if cut.fixed_width else min(max_runs, likely_runs)

    def _pack(self, codes: Tensor, zeros: Tensor, scales: Tensor, groups: Tensor, cut: Cut) -> Int4:
        device = codes.device
        if not self.act_order:
            runs = self.runs(cut).to(device)
            return pack_int4(codes, zeros[:, runs], scales[:, runs], None)

        # Sorted by group. A rank has only some of each group's inputs, so those are padded to
        # whole runs, with columns whose codes equal their zero points.
        run, num_runs = self._padded_runs(cut)
        members = groups.bincount(minlength=self.group_count(cut.inputs))
        lengths = (members + run - 1) // run
        lengths[-1] += max(0, num_runs - int(lengths.sum()))
        runs = torch.repeat_interleave(lengths).to(device)
        padding = lengths * run - members
        ranked, inputs = groups.sort(stable=True)
        places = torch.arange(len(groups)) + (padding.cumsum(0) - padding)[ranked]

        order = torch.zeros(len(runs) * run, dtype=torch.int64).index_copy_(0, places, inputs)
        padded = zeros[:, runs].repeat_interleave(run, 1)
        padded[:, places.to(device)] = codes[:, inputs.to(device)]
        return pack_int4(padded, zeros[:, runs], scales[:, runs], order)
