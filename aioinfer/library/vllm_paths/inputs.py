"""The names of `vllm.inputs`."""

from aioinfer.library.prompts import PromptType, TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
