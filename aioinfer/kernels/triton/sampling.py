"""Gumbel-max sampling with the reference's noise: an argmax in each slice, then one over them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.batch import SamplingMetadata
from aioinfer.kernels.triton.cutoff import find_cutoffs
from aioinfer.kernels.triton.launch import blocks_of, launch, power_of_two
from aioinfer.kernels.triton.slices import SLICE, read_slice, scaled

_NO_TOKEN = tl.constexpr(2**31 - 1)


def sample(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    logits = logits.contiguous()
    batch_size, vocabulary = logits.shape
    slices = blocks_of(vocabulary, SLICE.value)
    scores = logits.new_empty((batch_size, slices))
    ids = torch.empty_like(scores, dtype=torch.int32)

    def slice_argmax(random: bool, cutoffs: Tensor | None) -> None:
        launch(
            _slice_argmax, (batch_size, slices),
            logits, metadata.rows, metadata.positions, metadata.noise_keys, metadata.settings,
            cutoffs, scores, ids,
            RANDOM=random, VOCAB=vocabulary, SLICES=slices,
        )  # fmt: skip

    slice_argmax(metadata.random and not metadata.filtered, None)
    if metadata.filtered:
        slice_argmax(True, find_cutoffs(logits, scores, metadata))
    tokens = ids.new_empty(batch_size)
    launch(
        _final_argmax, (batch_size,), scores, ids, tokens, SLICES=slices, BLOCK=power_of_two(slices)
    )
    return tokens


@triton.jit
def _slice_argmax(
    logits, rows, positions, noise_keys, settings, cutoffs, scores, ids,
    RANDOM: tl.constexpr, VOCAB: tl.constexpr, SLICES: tl.constexpr,
):  # fmt: skip
    seq, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token, values = read_slice(logits, seq, part, VOCAB, SLICES)
    if RANDOM:
        row = tl.load(rows + seq)
        temperature = tl.load(settings + row * 4)
        if temperature > 0:
            values = scaled(values, temperature)
            if cutoffs is not None:
                values = tl.where(values < tl.load(cutoffs + seq), -float("inf"), values)
            values += _gumbel_noise(noise_keys + row * 2, tl.load(positions + seq), token)
    score, best = _best(values, token)
    tl.store(scores + seq * SLICES + part, score)
    tl.store(ids + seq * SLICES + part, best)


@triton.jit
def _final_argmax(scores, ids, tokens, SLICES: tl.constexpr, BLOCK: tl.constexpr):
    seq = tl.program_id(0)
    at = seq * SLICES + tl.minimum(tl.arange(0, BLOCK), SLICES - 1)
    tl.store(tokens + seq, _best(tl.load(scores + at), tl.load(ids + at))[1])


@triton.jit
def _best(scores, ids):
    """The lowest id wins a tie, so an id past the vocabulary never does."""
    score = tl.max(scores, 0)
    return score, tl.min(tl.where(scores < score, _NO_TOKEN, ids), 0)


@triton.jit
def _gumbel_noise(key, position, token):
    first = _mix(_mix(position.to(tl.uint32)) ^ tl.load(key).to(tl.uint32))
    second = _mix(first + tl.load(key + 1).to(tl.uint32))
    bits = _mix(_mix(token.to(tl.uint32) + first) ^ second)
    uniform = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log1p(-uniform): the quotient undoes the rounding of `rest`.
    rest = 1.0 - uniform
    return -tl.log(tl.where(rest == 1.0, uniform, tl.log(rest) * uniform / (rest - 1.0)))


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
