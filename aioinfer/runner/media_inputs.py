"""Media on one rank: puts the encoded crops, and their positions, into each step.

A step's features are copied into persistent buffers, which CUDA graphs can read.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.kernels.batch import MediaBatch, Spans
from aioinfer.layers.vision_encoder import VisionSpec
from aioinfer.machine.device import Device
from aioinfer.models.network import Network
from aioinfer.runner.encoder_outputs import EncoderOutputs
from aioinfer.runner.request_states import ReadPrompt, rows_and_counts
from aioinfer.runner.sliced_call import SlicedCall
from aioinfer.specs.messages import Limits, Placement, Step


class MediaInputs:
    """The buffers hold zeros unless a step has images, so a text-only step needs no work here."""

    def __init__(
        self,
        model: Network,
        vision: VisionSpec,
        limits: Limits,
        device: Device,
        on_progress: Callable[[], None],
    ) -> None:
        def zeros(columns: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(
                (limits.max_num_batched_tokens, columns), dtype=dtype, device=device.id
            )

        def begin(inputs: dict[str, Tensor]) -> SlicedCall:
            assert model.vision_encoder is not None
            return SlicedCall(partial(model.vision_encoder, inputs, on_progress), on_progress)

        self._vision = vision
        self._device = device
        self._outputs = EncoderOutputs(begin, device)
        width = vision.depth * model.spec.hidden_size
        self._buffers = MediaBatch(
            is_media=zeros(1, torch.bool),
            features=zeros(width, model.dtype) if model.vision_encoder else None,
            rope_offsets=zeros(3, torch.int32) if vision.mrope else None,
        )
        self._written: list[Tensor] = []
        self._rope_offsets: dict[int, NDArray[np.int32]] = {}  # by row
        self.spans: Spans | None = None
        """The step's images with bidirectional attention. If there are any, it runs eagerly."""

    def stage(self, step: Step, ends: NDArray[np.int32], read: ReadPrompt) -> None:
        """`ends` has each row's length after this step."""
        while self._written:
            self._written.pop().zero_()
        self.spans = None
        for each in step.admitted:
            self._rope_offsets.pop(each.row, None)
            if each.grids and self._vision.mrope:
                self._rope_offsets[each.row] = rope_offsets(each.grids)
        if not (step.media or self._rope_offsets):
            return
        rows, counts = rows_and_counts(step)
        query_starts = dict(zip(rows.tolist(), (counts.cumsum() - counts).tolist(), strict=True))
        start_positions = dict(zip(rows.tolist(), (ends[rows] - counts).tolist(), strict=True))
        if self._rope_offsets.keys() & query_starts.keys():
            self._write_rope_offsets(rows, counts, query_starts, start_positions)
        if step.media:
            if self._buffers.features is not None:
                self._outputs.update(step.media, read)
            self._place(step.media.placements, query_starts)
            if whole := [each for each in step.media.placements if each.is_whole]:
                self.spans = self._spans(whole, query_starts, start_positions)

    def batch(self, size: int) -> MediaBatch:
        whole = self._buffers
        return replace(
            whole,
            is_media=whole.is_media[:size],
            features=None if whole.features is None else whole.features[:size],
            rope_offsets=None if whole.rope_offsets is None else whole.rope_offsets[:size],
            spans=self.spans,
        )

    def _place(self, placements: Sequence[Placement], query_starts: dict[int, int]) -> None:
        is_media = self._buffers.is_media
        features = self._buffers.features
        for each in placements:
            first = query_starts[each.row] + each.offset
            self._written.append(is_media[first : first + each.count].fill_(True))
            if features is not None:
                source = self._outputs[each.crop][each.first : each.first + each.count]
                self._written.append(features[first : first + each.count].copy_(source))

    def _write_rope_offsets(
        self,
        rows: NDArray[np.int32],
        counts: NDArray[np.int32],
        query_starts: dict[int, int],
        start_positions: dict[int, int],
    ) -> None:
        assert self._buffers.rope_offsets is not None
        offsets = np.zeros((counts.sum(), 3), np.int32)
        for row, count in zip(rows.tolist(), counts.tolist(), strict=True):
            if (row_offsets := self._rope_offsets.get(row)) is not None:
                positions = np.arange(count) + start_positions[row]
                offsets[query_starts[row] :][:count] = row_offsets.take(positions, 0, mode="clip")
        self._written.append(self._buffers.rope_offsets[: len(offsets)])
        self._device.write(self._written[-1], offsets)

    def _spans(
        self,
        placements: Sequence[Placement],
        query_starts: dict[int, int],
        start_positions: dict[int, int],
    ) -> Spans:
        def upload(values: object) -> Tensor:
            return self._device.upload(np.array(values, np.int32))

        tokens = [np.arange(x.count) + query_starts[x.row] + x.offset for x in placements]
        return Spans(
            tokens=self._device.upload(np.concatenate(tokens)),
            rows=upload([x.row for x in placements]),
            query_start_loc=upload(np.cumsum([0, *(x.count for x in placements)])),
            seq_lens=upload([start_positions[x.row] + x.offset + x.count for x in placements]),
        )


def rope_offsets(grids: Sequence[tuple[int, int, int, int | None]]) -> NDArray[np.int32]:
    """Return M-RoPE's offsets from each token's plain position, as [positions, 3].

    The result ends with the token after the last crop, whose offset all later tokens share. A
    crop's tokens count their time, row and column from the start of their image or video. The text
    after it resumes from the largest of those positions.
    """
    start, rows, columns, _ = grids[-1]
    offsets = np.zeros((start + rows * columns + 1, 3), np.int32)
    shift = 0
    origin = 0
    ends = [*(start for start, *_ in grids[1:]), len(offsets)]
    for (start, rows, columns, time), end in zip(grids, ends, strict=True):
        if time is None:
            origin = start + shift
        tokens = np.arange(rows * columns)
        coordinates = np.stack([np.full_like(tokens, time or 0), *divmod(tokens, columns)], 1)
        offsets[start : start + len(tokens)] = origin + coordinates - (start + tokens)[:, None]
        shift = origin + coordinates.max() + 1 - (start + len(tokens))
        offsets[start + len(tokens) : end] = shift
    return offsets
