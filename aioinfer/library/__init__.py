"""The engine inside a script or an application. `aioinfer` itself exports these names."""

from aioinfer.library.async_llm import AsyncLLM, open
from aioinfer.library.batching import PromptError
from aioinfer.library.engine_args import EngineArgs, FlexibleArgumentParser
from aioinfer.library.llm import LLM
from aioinfer.library.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from aioinfer.library.params import (
    LoRARequest,
    PoolingParams,
    SamplingParams,
    StructuredOutputsParams,
)
from aioinfer.library.prompts import PromptType, TextPrompt, TokensPrompt
from aioinfer.library.stream import Choice, Reply, Stream, ToolCall

__all__ = [
    "LLM",
    "AsyncLLM",
    "Choice",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "FlexibleArgumentParser",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptError",
    "PromptType",
    "Reply",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "Stream",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
    "open",
]
