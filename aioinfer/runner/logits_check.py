"""A start-up check: one short request on the loaded weights must give torch's eager logits.

The kernels' own checks use random operands. This check finds what shows only with the model's real
sizes and layouts, or in a CUDA graph. The last pipeline stage measures each error, and shares it
with every rank.

The request leaves no trace: the scheduler never hears of its blocks, and an admission resets a row.
"""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aioinfer.distributed.collectives import Collectives
from aioinfer.errors import AioinferError, ConfigError, FaultError
from aioinfer.kernels.selection import (
    LOGITS_TOLERANCE,
    centered,
    describe,
    require_sound,
    row_errors,
)
from aioinfer.kernels.shapes import KernelShape
from aioinfer.kernels.table import KernelTable
from aioinfer.models.network import Network
from aioinfer.runner.fallbacks import Fallbacks
from aioinfer.runner.invariance import invariance_error
from aioinfer.runner.kernel_choice import KernelChoice
from aioinfer.runner.model_runner import ModelRunner
from aioinfer.specs.cache_layout import lone_blocks, pages_needed
from aioinfer.specs.messages import Admission, Limits, SamplingParams, Step

log = logging.getLogger(__name__)


class _Part(NamedTuple):
    """A run of the request's tokens, computed `per_step` at a time."""

    tokens: int
    per_step: int
    stride: int = 1
    """Only every `stride`th token's logits are compared, to save memory."""


_PREFILL = _Part(70, 70)  # enough for FP8 products to round their inputs
_LARGE_PREFILL = _Part(560, 560, 8)  # enough for cuBLAS's quantized products and flash-attn
_PADDED_CHUNK = _Part(5, 5)
_DECODES = _Part(5, 1)
_INVARIANCE_STEPS = (1, 5, 20, 1, 40, 1, 100, 1)  # the last step takes the rest

_FLOAT8_TOLERANCE = 0.25
_NOISE_MARGIN = 3
_PADDING_MARGIN = 2
# A tolerance may grow by this factor for a model that amplifies rounding, and never past the cap.
_MAX_WIDENING = 2.5
_MAX_TOLERANCE = 0.4


class LogitsCheck:
    """Call `verify_kernels` before sizing the KV cache, and `verify_graphs` after the capture."""

    def __init__(
        self,
        model: Network,
        collectives: Collectives,
        shapes: Collection[KernelShape],
        cache_dtype: torch.dtype,
        large_steps: bool,
    ) -> None:
        self._model = model
        self._exception: str | None = None
        self._collectives = collectives
        cache_tolerance = LOGITS_TOLERANCE.get(cache_dtype, _FLOAT8_TOLERANCE)
        tolerance = max(LOGITS_TOLERANCE[model.dtype], cache_tolerance)
        if model.dtype != torch.float32 and any(shape.min_tolerance for shape in shapes):
            tolerance = max(tolerance, _FLOAT8_TOLERANCE)  # some kernel quantizes its activations
        self._tolerance = self._max_over_ranks(tolerance)
        self._cap = min(_MAX_WIDENING * self._tolerance, _MAX_TOLERANCE)
        self._parts = _LARGE_PREFILL if large_steps else _PREFILL, _PADDED_CHUNK, _DECODES
        self.length = sum(part.tokens for part in self._parts)
        self._expected: Tensor | None = None

    def verify_kernels(self, runner: ModelRunner, choice: KernelChoice) -> None:
        """Reject the candidates that change the logits. `runner` has no graphs, and is not kept.

        This check runs before the KV cache is sized, since torch's kernels take more memory.
        """
        reference = choice.table(only=())
        self._compute_expected(runner, reference)
        error = self._error_with(runner, choice.table())
        if error > self._tolerance:
            self._allow_for_noise(self._error_with(runner, reference))
        if error > self._tolerance:
            log.warning("The chosen kernels fail the logits check. Trying each in turn.")
            error = self._reject_culprits(runner, choice)
        self._widen(
            _PADDING_MARGIN * error,
            f"the kernels differ from torch's by {error:.2%}, and padding may add to that",
        )
        self._model.kernels = choice.table()

    def verify_graphs(self, runner: ModelRunner, fallbacks: Fallbacks) -> None:
        """Check the runner that will serve. This also loads the code that requests need."""
        # An empty LoRA slot leaves the logits unchanged, but runs the graphs that adapters use.
        error = max(self._error(runner, 0 if adapted else -1) for adapted in runner.graphs.variants)
        if error > self._tolerance and runner.graphs.sizes:
            fallbacks.drop_graphs(f"through them, {_differs(error)}")
            runner.graphs.discard()
            error = self._error(runner)
        if error > self._tolerance:
            raise FaultError(
                f"With the KV cache at its full size, {_differs(error)}. Start with --kernels "
                "torch or a lower --kv-cache-memory-bytes, and report this with `aioinfer doctor`."
            )

    def verify_invariance(self, runner: ModelRunner) -> None:
        """Check that steps of many sizes give the same logits as one step, bit for bit."""
        whole = [_Part(self.length, self.length)]
        growing = [_Part(size, size) for size in (*_INVARIANCE_STEPS, self.length)]
        one, several = (self._logits(runner, parts) for parts in (whole, growing))
        if self._max_over_ranks(one is not None and several is not None and not one.equal(several)):
            raise invariance_error(
                f"on {runner.device.name}, a request's logits depend on the size of its steps. "
                "Please report this with `aioinfer doctor`"
            )

    def _compute_expected(self, runner: ModelRunner, reference: KernelTable) -> None:
        """Compute the reference logits: the whole request in one step, with torch's kernels."""
        self._model.kernels = reference
        expected = self._logits(runner, [_Part(self.length, self.length)])
        if self._max_over_ranks(expected is not None and not expected.isfinite().all()):
            dtype = str(self._model.dtype).removeprefix("torch.")
            wider = "bfloat16" if dtype == "float16" else "float32"
            overflow = "" if dtype == "float32" else f", or they overflow: try --dtype {wider}"
            raise ConfigError(
                f"The model's logits are not finite in {dtype}, even with torch's kernels. Its "
                f"weights hold NaN or infinity{overflow}."
            )
        self._expected = None if expected is None else expected.cpu()

    def _allow_for_noise(self, noise: float) -> None:
        """`noise` is the difference between several steps and one, both with torch's kernels."""
        if noise > self._cap:
            raise FaultError(
                f"Even with torch's kernels, a request computed in several steps is wrong: "
                f"{_differs(noise, 'those of one step')}, and rounding may explain at most "
                f"{self._cap:.2%}. Try --dtype float32, and report this with `aioinfer doctor`."
            )
        self._widen(_NOISE_MARGIN * noise, f"torch's kernels differ from themselves by {noise:.2%}")

    def _widen(self, tolerance: float, reason: str) -> None:
        if (tolerance := min(tolerance, self._cap)) > self._tolerance:
            log.warning(
                "The logits check's tolerance grows from %.2f%% to %.2f%%, of at most %.2f%%: %s.",
                *(100 * self._tolerance, 100 * tolerance, 100 * self._cap, reason),
            )
            self._tolerance = tolerance

    def _reject_culprits(self, runner: ModelRunner, choice: KernelChoice) -> float:
        """Start from torch's kernels, and add the chosen ones shape by shape. Return the error."""
        trusted: list[str] = []
        error = 0.0
        for shape in choice.suspects:
            trusted.append(shape)
            while shape in choice.suspects:
                trial = self._error_with(runner, choice.table(only=trusted))
                if trial <= self._tolerance:
                    error = trial
                    break
                choice.reject(shape, self._exception or _differs(trial))
        return error

    def _error_with(self, runner: ModelRunner, kernels: KernelTable) -> float:
        """The error is infinite if a kernel raises. Only a rank with no peers can go on then."""
        self._model.kernels = kernels
        self._exception = None
        try:
            return self._error(runner)
        except Exception as error:  # Triton's compiler, cuBLAS and the driver share no base class
            if isinstance(error, AioinferError) or self._model.parallel.world_size > 1:
                raise
            self._exception = describe(error)
        require_sound(runner.device, f"A kernel failed on the model's weights: {self._exception}")
        return math.inf

    def _error(self, runner: ModelRunner, adapter_slot: int = -1) -> float:
        found = self._logits(runner, self._parts, adapter_slot)
        return self._max_over_ranks(0.0 if found is None else self._difference(found))

    def _difference(self, found: Tensor) -> float:
        """The worst part's median error, since a routing tie can change a few tokens a lot."""
        assert self._expected is not None
        if not found.isfinite().all():
            return math.inf
        errors = row_errors(found, self._expected[: len(found)].to(found.device)).cpu()
        parts = errors.tensor_split([*accumulate(x.tokens // x.stride for x in self._parts)])
        return max(float(part.median()) for part in parts if len(part))

    def _max_over_ranks(self, value: float) -> float:
        """The largest of every rank's value."""
        return max(self._collectives.all_gather_values(float(value), float))

    def _logits(
        self, runner: ModelRunner, parts: Sequence[_Part], adapter_slot: int = -1
    ) -> Tensor | None:
        """The compared tokens' logits minus their mean, or hidden states if there is no LM head."""
        model = self._model
        limits = runner.limits
        length = min(self.length, limits.max_length)
        # Low ids are common tokens, so the prompt is nonsense but has ordinary activations.
        prompt = np.random.default_rng(0).integers(100, 1000, length, np.int32)
        prompt %= model.spec.vocab_size
        ends = [length] if model.spec.encoder else _step_ends(parts, length, limits)
        states = []
        for step, count in _steps(ends, limits, adapter_slot, samples=model.spec.head == "tokens"):
            runner.make_up_clips(step)
            runner.forward(step, lambda *_: prompt)
            states.append(runner.hidden[:count].clone())
            runner.sample(step).wait()
        if not model.parallel.is_last_stage:
            return None
        hidden = torch.cat(states)
        prefill = self._parts[0]
        hidden = torch.cat([hidden[: prefill.tokens : prefill.stride], hidden[prefill.tokens :]])
        return hidden if model.head is None else centered(model.head(hidden))


def _step_ends(parts: Sequence[_Part], length: int, limits: Limits) -> list[int]:
    ends: list[int] = []
    start = 0
    for part in parts:
        ends += range(start, start + part.tokens, min(part.per_step, limits.max_num_batched_tokens))
        start += part.tokens
    return [*(end for end in ends if 0 < end < length), length]


def _steps(
    ends: Sequence[int], limits: Limits, adapter_slot: int, samples: bool
) -> Iterator[tuple[Step, int]]:
    """Steps for row 0, each with its number of tokens. Only the last samples a token."""
    length = ends[-1]
    admitted = [
        Admission(0, 0, length, 0, 0, SamplingParams(temperature=0), adapter_slot=adapter_slot)
    ]
    blocks = _packed([*_last_blocks(limits, length)]) if limits.blocks else b""
    for start, end in pairwise([0, *ends]):
        sampled = int(samples and end == length)
        yield (
            Step(admitted, blocks, b"", _packed([0]), _packed([end - start]), sampled),
            end - start,
        )
        admitted = []
        blocks = b""


def _last_blocks(limits: Limits, length: int) -> Iterator[tuple[int, int, int]]:
    """Blocks at the end of the cache, where a kernel's 32-bit offset would overflow."""
    skipped = limits.blocks - pages_needed(limits, length)
    for row, column, block in lone_blocks(limits, length):
        group = limits.groups[column // limits.table_columns]
        yield row, column, block + skipped * group.blocks_per_page


def _packed(values: object) -> bytes:
    return np.array(values, np.int32).tobytes()


def _differs(error: float, reference: str = "torch's") -> str:
    if not math.isfinite(error):
        return "the model's logits are not finite"
    return f"the model's logits differ from {reference} by {error:.2%}"
