"""Reads a rank's part of a quantized matrix, from any format into the kernels' two layouts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aioinfer.checkpoint.spec import Quantization
from aioinfer.errors import ConfigError
from aioinfer.kernels.quantized import RUN, Float8, Int4, Quantized, pack_int4

_FLOAT8 = torch.float8_e4m3fn
_MIDDLE = 8  # the zero point of a symmetric 4-bit grid


@dataclass(frozen=True, slots=True)
class Piece:
    """Some rows of one stored matrix, whose tensors are given whole, by their roles."""

    name: str
    tensors: dict[str, Tensor]
    rows: range


@dataclass(frozen=True, slots=True)
class Cut:
    """Some of a matrix's inputs."""

    columns: range
    inputs: int
    fixed_width: bool = False
    """Padding may not depend on the weights, since they are to be stacked with other experts'."""


def read(how: Quantization, pieces: Sequence[Piece], cut: Cut, device: torch.device) -> Quantized:
    if how.kind == "float8":
        return _read_float8(how, pieces, cut, device)
    parts = zip(*(_read_codes(how, piece, cut.columns, device) for piece in pieces), strict=True)
    codes, zeros, scales = map(torch.cat, parts)
    return _pack(how, codes, zeros, scales, _stored_groups(how, pieces, cut), cut)


def to_float8(weight: Tensor) -> Float8:
    """With one scale for each row."""
    weight = weight.to(torch.float32, copy=True)
    scales = (weight.abs().amax(1, keepdim=True) / torch.finfo(_FLOAT8).max).clamp_(min=1e-30)
    return Float8(weight.div_(scales).to(_FLOAT8), scales)


def imitate(how: Quantization, weight: Tensor, cut: Cut) -> Quantized:
    """Noise from -0.02 to 0.02, laid out as a checkpoint in this format would be."""
    groups = _groups_in_order(how, cut)
    if how.kind == "float8":
        rounded = to_float8(weight)
        return Float8(rounded.values, rounded.scales.repeat(1, len(_runs(groups))))
    count, step = _group_count(how, cut), 0.02 / 7
    if how.act_order:
        shuffled = torch.randperm(cut.inputs, generator=torch.Generator().manual_seed(0))
        groups = shuffled[_slice(cut.columns)] // (how.group or cut.inputs)
    codes = (weight / step + _MIDDLE).round_().to(torch.uint8)
    zeros = codes.new_full((len(codes), count), _MIDDLE)
    return _pack(how, codes, zeros, torch.full_like(zeros, step, dtype=torch.float16), groups, cut)


def _read_float8(
    how: Quantization, pieces: Sequence[Piece], cut: Cut, device: torch.device
) -> Float8:
    runs = _runs(_groups_in_order(how, cut))
    values, scales = [], []
    for piece in pieces:
        weight, grid = piece.tensors["weight"], piece.tensors["scales"].float()
        values.append(weight[_slice(piece.rows), _slice(cut.columns)].view(torch.uint8).to(device))
        if grid.numel() == 1:
            scales.append(grid.reshape(1, 1).expand(len(piece.rows), len(runs)))
        else:
            blocks = torch.arange(piece.rows.start, piece.rows.stop) // how.block_rows
            scales.append(grid.view(len(grid), -1)[blocks[:, None], runs])
    return Float8(torch.cat(values).view(_FLOAT8), torch.cat(scales).to(device))


def _read_codes(
    how: Quantization, piece: Piece, columns: range, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Codes [rows, columns], and zeros and scales [rows, all of the matrix's groups]."""
    tensors, rows = piece.tensors, piece.rows

    def unpack(words: Tensor, wanted: range) -> Tensor:
        """Each word holds eight neighbours along the last axis, the first in its lowest bits."""
        words = words[:, wanted.start // 8 : -(-wanted.stop // 8)].to(device)
        pairs = words.contiguous().flatten().view(torch.uint8)
        codes = torch.stack([pairs & 15, pairs >> 4], -1)
        if how.storage == "awq":  # which has the even ones before the odd ones
            codes = codes.view(-1, 2, 4).mT
        return codes.reshape(len(words), -1).narrow(1, wanted.start % 8, len(wanted))

    if how.storage == "pack-quantized":  # whose signed codes and zeros are both stored plus 8
        codes = unpack(tensors["weight"][_slice(rows)], columns)
        scales = tensors["scales"][_slice(rows)].to(device)
        if how.symmetric:
            return codes, codes.new_full(scales.shape, _MIDDLE), scales
        return codes, unpack(tensors["zeros"].T, rows).T, scales

    if how.storage == "awq":
        codes = unpack(tensors["weight"][_slice(columns)], rows).T
    else:
        codes = unpack(tensors["weight"].T[_slice(rows)], columns)
    zeros = tensors["zeros"]
    if how.storage == "gptq":  # which stores each less 1, and a 0 borrows from its neighbour
        zeros = zeros + 0x11111111
    return codes, unpack(zeros, rows).T, tensors["scales"].T[_slice(rows)].to(device)


def _stored_groups(how: Quantization, pieces: Sequence[Piece], cut: Cut) -> Tensor:
    """The group of each column."""
    in_order = _groups_in_order(how, cut)
    groups, *others = (
        piece.tensors["groups"][_slice(cut.columns)].long()
        if "groups" in piece.tensors
        else in_order
        for piece in pieces
    )
    if not all(map(groups.equal, others)):
        raise ConfigError(
            f"{' and '.join(piece.name for piece in pieces)} are multiplied as one, but their "
            "g_idx tensors order the inputs differently. Use a checkpoint without act-order."
        )
    exist = groups.min() >= 0 and groups.max() < _group_count(how, cut)
    if not exist or groups.bincount().max() > (how.group or cut.inputs):
        raise ConfigError(
            f"The g_idx of {pieces[0].name} does not fit the group_size in config.json. Use the "
            "config.json that the weights were saved with."
        )
    if not how.act_order and not groups.equal(in_order):
        raise ConfigError(
            f"The g_idx of {pieces[0].name} reorders its inputs. Set desc_act to true and "
            "static_groups to false in the quantization_config of config.json."
        )
    return groups


def _pack(
    how: Quantization, codes: Tensor, zeros: Tensor, scales: Tensor, groups: Tensor, cut: Cut
) -> Int4:
    device = codes.device
    if not how.act_order:
        runs = _runs(groups).to(device)
        return pack_int4(codes, zeros[:, runs], scales[:, runs], None)

    # Sorted by group. A rank has only some of each group's inputs, so those are padded to whole
    # runs, with columns whose codes equal their zero points.
    size, count = how.group or cut.inputs, _group_count(how, cut)
    run = size if len(groups) == size * count else math.gcd(size, RUN)
    members = groups.bincount(minlength=count)
    lengths = (members + run - 1) // run
    if cut.fixed_width:
        most = min((len(groups) + count * (run - 1)) // run, count * size // run)
        lengths[-1] += most - lengths.sum()
    runs = torch.repeat_interleave(lengths).to(device)
    padding = lengths * run - members
    ranked, inputs = groups.sort(stable=True)
    places = torch.arange(len(groups)) + (padding.cumsum(0) - padding)[ranked]

    order = torch.zeros(len(runs) * run, dtype=torch.int64).index_copy_(0, places, inputs)
    padded = zeros[:, runs].repeat_interleave(run, 1)
    padded[:, places.to(device)] = codes[:, inputs.to(device)]
    return pack_int4(padded, zeros[:, runs], scales[:, runs], order)


def _groups_in_order(how: Quantization, cut: Cut) -> Tensor:
    return torch.arange(cut.columns.start, cut.columns.stop) // (how.group or cut.inputs)


def _group_count(how: Quantization, cut: Cut) -> int:
    return -(-cut.inputs // (how.group or cut.inputs))


def _runs(groups: Tensor) -> Tensor:
    """The group of each of the longest equal runs. A cut through a group makes all runs shorter."""
    return groups[:: math.gcd(*groups.bincount().tolist())]


def _slice(span: range) -> slice:
    return slice(span.start, span.stop)
