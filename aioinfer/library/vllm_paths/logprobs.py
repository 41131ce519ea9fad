"""The names of `vllm.logprobs`."""

from aioinfer.library.outputs import Logprob

__all__ = ["Logprob"]
