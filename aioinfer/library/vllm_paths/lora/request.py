"""The names of `vllm.lora.request`."""

from aioinfer.library.params import LoRARequest

__all__ = ["LoRARequest"]
