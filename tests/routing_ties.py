"""Where two experts score almost alike, float32 rounding may choose either, and both are right.

Which one wins depends on the processor and on the batch, so no choice of seeds avoids it for good.
"""

import torch
from torch.overrides import TorchFunctionMode

from tests import reference

MAX_GAP = 1e-5


def acceptable_logprobs(model, tokens):
    """Yields transformers' logprobs, and then its logprobs with each near tie in turn reversed."""
    yield reference.logprobs(model, tokens)
    with _TopK() as watched:
        reference.logprobs(model, tokens)
    for tie in watched.ties:
        with _TopK(reversing=tie):
            logprobs = reference.logprobs(model, tokens)
        yield logprobs


class _TopK(TorchFunctionMode):
    """Notes each row of a `topk` whose last winner barely beats the first loser, as (call, row)."""

    def __init__(self, reversing=None):
        super().__init__()
        self.ties = []
        self._reversing = reversing
        self._calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        self._calls += 1
        scores, k = args[0], result.indices.shape[-1]
        if k < scores.shape[-1]:
            values, indices = scores.flatten(0, -2).topk(k + 1)
            for row in (values[:, -2] - values[:, -1] < MAX_GAP).nonzero().flatten().tolist():
                self.ties.append((self._calls, row))
                if self.ties[-1] == self._reversing:
                    result.values.view(-1, k)[row] = values[row, [*range(k - 1), k]]
                    result.indices.view(-1, k)[row] = indices[row, [*range(k - 1), k]]
        return result
