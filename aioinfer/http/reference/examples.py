"""A working example body for each route that takes one."""

from typing import Any

from aioinfer.app.assembly import Task
from aioinfer.specs.media import Modality

_CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
_TEXT = {"input": "Hello"}

EXAMPLES: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": _CHAT | {"max_tokens": 32},
    "/v1/completions": {"prompt": "The capital of France is", "max_tokens": 8},
    "/v1/responses": _TEXT | {"max_output_tokens": 32},
    "/v1/responses/input_tokens": _TEXT,
    "/v1/messages": _CHAT | {"max_tokens": 32},
    "/v1/messages/count_tokens": _CHAT,
    "/v1/embeddings": {"input": ["Hello", "Goodbye"]},
    "/v1/audio/transcriptions": {"file": "@speech.mp3"},
    "/v1/audio/translations": {"file": "@speech.mp3"},
    "/classify": _TEXT,
    "/pooling": _TEXT,
    "/v1/score": {"queries": "Who wrote Emma?", "documents": ["Jane Austen", "Paris"]},
    "/v1/rerank": {"query": "Who wrote Emma?", "documents": ["Paris", "Jane Austen"]},
    "/v1/load_lora_adapter": {"lora_name": "sql", "lora_path": "/path/to/adapter"},
    "/v1/unload_lora_adapter": {"lora_name": "sql"},
    "/v1/models/{id:.+}": {"model": "HuggingFaceTB/SmolLM2-360M-Instruct", "on-demand": True},
    "/abort_requests": {"request_ids": ["rollout-7"]},
    "/update_weights": {"weight_dir": "step-100", "weight_version": "100"},
    "/update_weight_version": {"new_version": "100"},
    "/inference/v1/generate": {"token_ids": [72, 105], "sampling_params": {"max_tokens": 8}},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [72, 105]},
    "/invocations": _CHAT | {"max_tokens": 32},
}

INVOCATIONS: dict[Task, str] = {
    "generate": "/v1/completions",
    "embed": "/v1/embeddings",
    "classify": "/classify",
    "score": "/v1/rerank",
}
"""The route whose example /invocations takes, for a model that cannot chat."""


def _about(modality: Modality, media_type: str, file: str, question: str) -> dict[str, Any]:
    """The shell fills in the file. curl's -d drops the line breaks that `base64` writes."""
    kind = f"{modality}_url"
    url = f"data:{media_type};base64,$(base64 < {file})"
    content = [{"type": kind, kind: {"url": url}}, {"type": "text", "text": question}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 32}


MEDIA_EXAMPLES: dict[Modality, tuple[str, dict[str, Any]]] = {
    "image": ("With an image:", _about("image", "image/jpeg", "photo.jpg", "What is this?")),
    "video": ("With a video:", _about("video", "video/mp4", "clip.mp4", "What happens?")),
    "audio": ("With audio:", _about("audio", "audio/mpeg", "speech.mp3", "What is said?")),
}
"""A caption and a chat's body for each kind of media."""
