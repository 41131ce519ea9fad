"""A working example body for each route that takes one."""

_CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
_TEXT = {"input": "Hello"}

EXAMPLES: dict[str, object] = {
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
