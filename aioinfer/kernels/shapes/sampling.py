"""Sampling, and drafting by prompt lookup."""

from collections.abc import Iterator

import torch
from torch import Tensor

from aioinfer.kernels import Kernels
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.shapes import KernelShape
from aioinfer.specs.messages import SamplingParams, Speculation


class SamplingShape(KernelShape, frozen=True, kw_only=True):
    vocab_size: int

    kernel = "sample"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        for requests in (
            [SamplingParams(temperature=0)],
            [SamplingParams(temperature=1.5)],
            [SamplingParams(top_p=0.5), SamplingParams(temperature=2, top_k=20, min_p=0.01)],
        ):
            logits = cases.normal(len(requests), self.vocab_size, dtype=torch.float32)
            yield kernels.sample(logits, cases.sampling_metadata(requests))


class PromptLookupShape(KernelShape, frozen=True, kw_only=True):
    speculation: Speculation

    kernel = "look_up"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        tokens = (cases.normal(2, 3000, dtype=torch.float32) > 0).int()
        yield kernels.look_up(tokens, cases.ints([1, 0]), cases.ints([2500, 9]), self.speculation)
