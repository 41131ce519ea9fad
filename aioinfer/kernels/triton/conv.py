"""The causal convolution before a scan, whose state is a sequence's last three inputs.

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

    def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor) -> Tensor:
        output = x.new_empty(x.shape)
        channels = x.shape[1]
        tile = min(_TILE, power_of_two(channels))
        launch(
            _causal_conv1d, (jobs.capacity, blocks_of(channels, tile)),
            jobs.table, batch.slot_mapping, x, weight, bias, state, output, state.stride(0),
            STRIDE=x.stride(0), CHANNELS=channels, TILE=tile,
        )  # fmt: skip
        return output

    return convolve


@triton.jit
def _causal_conv1d(
    jobs, slot_mapping, x, weight, bias, state, output, slot_stride,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    if tl.program_id(0) < count_jobs(jobs):
        first, count, start, length, initial = read_job(jobs, tl.program_id(0))
        channel = tl.program_id(1) * TILE + tl.arange(0, TILE)
        live = channel < CHANNELS
        inputs, states = x + channel, state + channel
        if first == start:
            x0, x1, x2 = _three(states + initial * slot_stride, CHANNELS, live & (initial >= 0))
        else:
            x0, x1, x2 = _three(inputs + (first - 3) * STRIDE, STRIDE, live)
        tl.debug_barrier()  # the state slot that was just read may be overwritten below

        w0, w1, w2 = _three(weight + channel, CHANNELS, live)
        w3 = tl.load(weight + 3 * CHANNELS + channel, live)
        offset = 0.0 if bias is None else tl.load(bias + channel, live)
        for index in tl.range(0, count, num_stages=3):
            token = first + index
            x3 = tl.load(inputs + token * STRIDE, live)
            total = offset + w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
            tl.store(output + token * CHANNELS + channel, total / (1.0 + tl.exp(-total)), live)
            x0, x1, x2 = x1, x2, x3
            slot = tl.load(slot_mapping + token).to(tl.int64)
            if (slot >= 0) & (count == length):
                _keep(states + slot * slot_stride, x0, x1, x2, CHANNELS, live)

        # A long sequence's first job writes the final state. The last job could overwrite the slot
        # before the first has read it.
        if (first == start) & (count < length):
            end = start + length
            final = tl.load(slot_mapping + end - 1).to(tl.int64)
            x0, x1, x2 = _three(inputs + (end - 3) * STRIDE, STRIDE, live)
            _keep(states + final * slot_stride, x0, x1, x2, CHANNELS, live & (final >= 0))


@triton.jit
def _three(rows, STRIDE: tl.constexpr, live):
    return (
        tl.load(rows, live, other=0.0),
        tl.load(rows + STRIDE, live, other=0.0),
        tl.load(rows + 2 * STRIDE, live, other=0.0),
    )


@triton.jit
def _keep(rows, x0, x1, x2, STRIDE: tl.constexpr, live):
    tl.store(rows, x0, live)
    tl.store(rows + STRIDE, x1, live)
    tl.store(rows + 2 * STRIDE, x2, live)
