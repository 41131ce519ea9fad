"""An OpenAI-compatible LLM server for bare-metal GPU machines, and its engine as a library."""

from importlib import import_module
from typing import TYPE_CHECKING

from aioinfer.errors import (
    AioinferError,
    ConfigError,
    FaultError,
    OverloadedError,
    RequestError,
    UnavailableError,
)
from aioinfer.version import __version__ as __version__

__all__ = [
    "LLM",
    "AioinferError",
    "AsyncLLM",
    "Choice",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "ConfigError",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "FaultError",
    "FlexibleArgumentParser",
    "LoRARequest",
    "Logprob",
    "OverloadedError",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptError",
    "PromptType",
    "Reply",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "Stream",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
    "UnavailableError",
    "open",
]

# vLLM's scripts import some names from submodules, as in `from vllm.lora.request import ...`.
__path__.append(f"{__path__[0]}/library/vllm_paths")

if TYPE_CHECKING:
    from aioinfer.library import (
        LLM,
        AsyncLLM,
        Choice,
        ClassificationOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        EngineArgs,
        FlexibleArgumentParser,
        Logprob,
        LoRARequest,
        PoolingParams,
        PoolingRequestOutput,
        PromptError,
        PromptType,
        Reply,
        RequestOutput,
        SamplingParams,
        ScoringOutput,
        ScoringRequestOutput,
        Stream,
        StructuredOutputsParams,
        TextPrompt,
        TokensPrompt,
        ToolCall,
        open,
    )
else:

    def __getattr__(name: str) -> object:
        """Late, so that the command takes its port and prints its help without these imports."""
        if name not in __all__:
            raise AttributeError(f"module 'aioinfer' has no attribute {name!r}")
        return getattr(import_module("aioinfer.library"), name)
