"""One short request on the loaded weights, whose logits must be those of torch's eager path.

The kernels' own checks use made-up operands. This one finds what only the model's real sizes and
layouts, or a CUDA graph, bring out. Every rank runs it, and the last stage judges.

It leaves no trace: the scheduler never hears of its blocks, and a row is replaced at admission.
"""

import logging
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from aioinfer.cache_layout import lone_blocks, pages_needed
from aioinfer.errors import FaultError
from aioinfer.kernels import Kernels, reference
from aioinfer.kernels.selection import KERNELS, LOGITS_TOLERANCE, centered, row_errors
from aioinfer.kernels.shapes import KernelShape
from aioinfer.kernels.table import UniformTable
from aioinfer.messages import Admission, Limits, Sampling, Step
from aioinfer.models.network import Network
from aioinfer.runner.fallbacks import Fallbacks
from aioinfer.runner.model_runner import ModelRunner

log = logging.getLogger(__name__)

# Each part's tokens, and how many of them a step takes: enough for FP8 products to round their
# inputs, a short chunk that is padded, and decodes.
_PARTS = ((70, 70), (5, 5), (5, 1))
LENGTH = sum(tokens for tokens, _ in _PARTS)

_FLOAT8_TOLERANCE = 0.25
_NOISE_MARGIN = 3


class LogitsCheck:
    """Call `of_kernels`, and then `of_graphs`."""

    def __init__(
        self,
        model: Network,
        fallbacks: Fallbacks,
        shapes: Collection[KernelShape],
        cache_dtype: torch.dtype,
    ) -> None:
        self._model = model
        self._fallbacks = fallbacks
        self._used = {shape.kernel for shape in shapes}
        rounds = model.dtype != torch.float32 and any(shape.least_tolerance for shape in shapes)
        of_cache = LOGITS_TOLERANCE.get(cache_dtype, _FLOAT8_TOLERANCE)
        self._tolerance = max(LOGITS_TOLERANCE[model.dtype], of_cache, rounds * _FLOAT8_TOLERANCE)
        self._wanted: Tensor | None = None

    def of_kernels(self, runner: ModelRunner) -> None:
        """Let those that change the logits fall back. `runner` has no graphs, and is not kept.

        This comes before the KV cache is sized, since torch's kernels take more memory than ours.
        """
        model, fallbacks = self._model, self._fallbacks

        def error_with(kernels: Kernels) -> float:
            model.kernels = UniformTable(kernels)
            return self._error(runner)

        model.kernels = UniformTable(reference)
        if (wanted := self._logits(runner, [(LENGTH, LENGTH)])) is not None:
            if wanted.isfinite().all():
                self._wanted = wanted.cpu()
            else:
                log.warning("The logits cannot be checked: in %s, torch's overflow.", model.dtype)
        del wanted
        if not self._passes(error := error_with(fallbacks.kernels)):
            # Some models amplify rounding, and then torch differs as much from itself.
            self._tolerance = max(self._tolerance, _NOISE_MARGIN * error_with(reference))
        if not self._passes(error):
            log.warning("With Triton's kernels, %s. Trying each by itself.", _differs(error))
            unused = [name for name in KERNELS if fallbacks.on_every_rank(name not in self._used)]
            suspects = [name for name in KERNELS if name not in (*unused, *fallbacks.causes)]
            alone = {
                name: error_with(fallbacks.kernels_without({*KERNELS} - {name}))
                for name in suspects
            }
            fallbacks.fall_back(
                {name: _differs(each) for name, each in alone.items() if each > self._tolerance}
            )
            if not self._passes(error := error_with(fallbacks.kernels)):
                rest = (name for name in suspects if name not in fallbacks.causes)
                fallbacks.fall_back(dict.fromkeys(rest, f"with the others, {_differs(error)}"))
                error = 0
        # Padding changes the rounding, and what passed narrowly must not then fail by chance.
        self._tolerance = max(self._tolerance, 2 * error)
        model.kernels = UniformTable(fallbacks.kernels)

    def of_graphs(self, runner: ModelRunner) -> None:
        """On the runner that will serve, which thereby also loads the code that requests need."""
        # An empty slot changes nothing, but takes the graphs that adapters do.
        error = max(self._error(runner, 0 if adapted else -1) for adapted in runner.graphs.variants)
        if not self._passes(error) and runner.graphs.sizes:
            self._fallbacks.drop_graphs(f"through them, {_differs(error)}")
            runner.graphs.discard()
            error = self._error(runner)
        if not self._passes(error):
            raise FaultError(
                f"With the KV cache at its full size, {_differs(error)}. Start with --kernels "
                "torch or a lower --kv-cache-memory-bytes, and report this with `aioinfer doctor`."
            )

    def _passes(self, error: float) -> bool:
        return self._fallbacks.on_every_rank(error <= self._tolerance)

    def _error(self, runner: ModelRunner, adapter_slot: int = -1) -> float:
        """The worst part's median. A tie between experts may change a few tokens by any amount."""
        found = self._logits(runner, _PARTS, adapter_slot)
        if found is None or self._wanted is None:
            return 0.0
        errors = row_errors(found, self._wanted[: len(found)].to(found.device)).cpu()
        parts = errors.tensor_split([*accumulate(tokens for tokens, _ in _PARTS)])
        return max(float(part.median()) for part in parts if len(part))

    def _logits(
        self, runner: ModelRunner, parts: Sequence[tuple[int, int]], adapter_slot: int = -1
    ) -> Tensor | None:
        """Every token's, less their mean. A model with no head gives its states."""
        model, limits = self._model, runner.limits
        length = min(LENGTH, limits.max_length)
        # Low ids are common tokens. The text is then nonsense, but of ordinary pieces.
        prompt = np.random.default_rng(0).integers(100, 1000, length, np.int32)
        prompt %= model.spec.vocab_size
        ends = [length] if model.spec.encoder else _step_ends(parts, length, limits)
        states = []
        for step, count in _steps(ends, limits, adapter_slot, draws=model.spec.head == "tokens"):
            runner.forward(step, lambda *_: prompt)
            states.append(runner.hidden[:count].clone())
            runner.sample(step).wait()
        if not model.parallel.is_last_stage:
            return None
        hidden = torch.cat(states)
        return hidden if model.head is None else centered(model.head(hidden))


def _step_ends(parts: Sequence[tuple[int, int]], length: int, limits: Limits) -> list[int]:
    ends, start = list[int](), 0
    for tokens, each in parts:
        ends += range(start, start + tokens, min(each, limits.max_step_tokens))
        start += tokens
    return [*(end for end in ends if 0 < end < length), length]


def _steps(
    ends: Sequence[int], limits: Limits, adapter_slot: int, draws: bool
) -> Iterator[tuple[Step, int]]:
    """Steps for row 0, each with its number of tokens. Only the last draws a token."""
    length = ends[-1]
    admitted = [Admission(0, 0, length, 0, 0, Sampling(temperature=0), adapter_slot=adapter_slot)]
    blocks = _packed([*_last_blocks(limits, length)]) if limits.blocks else b""
    for start, end in pairwise([0, *ends]):
        sampled = int(draws and end == length)
        yield (
            Step(admitted, blocks, b"", _packed([0]), _packed([end - start]), sampled),
            end - start,
        )
        admitted, blocks = [], b""


def _last_blocks(limits: Limits, length: int) -> Iterator[tuple[int, int, int]]:
    """At the cache's far end, where an offset that a kernel kept in 32 bits would overflow."""
    skipped = limits.blocks - pages_needed(limits, length)
    for row, column, block in lone_blocks(limits, length):
        group = limits.groups[column // limits.table_columns]
        yield row, column, block + skipped * group.blocks_per_page


def _packed(values: object) -> bytes:
    return np.array(values, np.int32).tobytes()


def _differs(error: float) -> str:
    """A rank that does not judge has no figure."""
    amount = f"by {error:.1%}" if error else "on another rank"
    return f"the model's logits differ from torch's {amount}"
