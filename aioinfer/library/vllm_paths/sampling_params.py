"""The names of `vllm.sampling_params`."""

from aioinfer.library.params import SamplingParams, StructuredOutputsParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]
