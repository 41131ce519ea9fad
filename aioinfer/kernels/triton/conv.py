"""The causal convolution of recurrent layers, whose state is a sequence's last few inputs.

Each program slides its window over a few tokens of one sequence, for a tile of the channels.
"""

import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels import Convolve
from aioinfer.kernels.batch import Batch
from aioinfer.kernels.recurrence import SHORT
from aioinfer.kernels.triton.launch import blocks_of, launch, power_of_two
from aioinfer.kernels.triton.sequence_jobs import count_jobs, list_jobs, read_job

_TILE = 1024  # channels: 16 bytes for each thread of four warps


def plan_causal_conv1d(batch: Batch) -> Convolve:
    jobs = list_jobs(batch, size=SHORT)

    def convolve(
        x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, silu: bool = True
    ) -> Tensor:
        output = x.new_empty(x.shape)
        channels = x.shape[1]
        tile = min(_TILE, power_of_two(channels))
        launch(
            _causal_conv1d, (jobs.capacity, blocks_of(channels, tile)),
            jobs.table, batch.slot_mapping, x, weight, bias, state, output, state.stride(0),
            STRIDE=x.stride(0), CHANNELS=channels, TILE=tile, HISTORY=len(weight) - 1, SILU=silu,
        )  # fmt: skip
        return output

    return convolve


@triton.jit
def _causal_conv1d(
    jobs, slot_mapping, x, weight, bias, state, output, slot_stride,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr,
    HISTORY: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    if tl.program_id(0) < count_jobs(jobs):
        first, count, start, length, initial = read_job(jobs, tl.program_id(0))
        channel = tl.program_id(1) * TILE + tl.arange(0, TILE)
        live = channel < CHANNELS
        inputs, states = x + channel, state + channel
        if first == start:
            seen = _rows(states + initial * slot_stride, HISTORY, CHANNELS, live & (initial >= 0))
        else:
            seen = _rows(inputs + (first - HISTORY) * STRIDE, HISTORY, STRIDE, live)
        tl.debug_barrier()  # the state slot that was just read may be overwritten below

        taps = _rows(weight + channel, HISTORY, CHANNELS, live)
        last_tap = tl.load(weight + HISTORY * CHANNELS + channel, live)
        offset = 0.0 if bias is None else tl.load(bias + channel, live)
        for index in tl.range(0, count, num_stages=3):
            token = first + index
            own = tl.load(inputs + token * STRIDE, live)
            total = offset
            for row in tl.static_range(HISTORY):
                total += taps[row] * seen[row]
            total += last_tap * own
            if SILU:
                total /= 1.0 + tl.exp(-total)
            tl.store(output + token * CHANNELS + channel, total, live)
            seen = seen[1:] + (own,)  # noqa: RUF005 (Triton cannot unpack into a tuple)
            slot = tl.load(slot_mapping + token).to(tl.int64)
            if (slot >= 0) & (count == length):
                _keep(states + slot * slot_stride, seen, HISTORY, CHANNELS, live)

        # A long sequence's first job writes the final state. The last job could overwrite the slot
        # before the first has read it.
        if (first == start) & (count < length):
            end = start + length
            final = tl.load(slot_mapping + end - 1).to(tl.int64)
            seen = _rows(inputs + (end - HISTORY) * STRIDE, HISTORY, STRIDE, live)
            _keep(states + final * slot_stride, seen, HISTORY, CHANNELS, live & (final >= 0))


@triton.jit
def _rows(rows, COUNT: tl.constexpr, STRIDE: tl.constexpr, live):
    loaded = ()
    for row in tl.static_range(COUNT):
        loaded += (tl.load(rows + row * STRIDE, live, other=0.0),)  # type: ignore[assignment]
    return loaded


@triton.jit
def _keep(rows, values, COUNT: tl.constexpr, STRIDE: tl.constexpr, live):
    for row in tl.static_range(COUNT):
        tl.store(rows + row * STRIDE, values[row], live)
