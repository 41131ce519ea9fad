"""The `metrics` of a reply under `--enable-per-request-metrics`, with vLLM's definitions."""

from msgspec import Struct

from aioinfer.engine.generation import Generation


class PerRequestMetrics(Struct, kw_only=True):
    """Times to a first token count from the request's admission, so they leave out the queue."""

    time_to_first_token_ms: float
    time_to_first_content_token_ms: float | None
    generation_time_ms: float
    queue_time_ms: float
    mean_itl_ms: float | None
    tokens_per_second: float | None


def per_request_metrics(
    generation: Generation, first_content_at: float
) -> PerRequestMetrics | None:
    """Time a finished generation. One with several choices has no single set of times."""
    summary = generation.summary
    if generation.request.choices > 1 or not summary.first_token_at:
        return None
    num_tokens = generation.usage.completion_tokens
    admitted_at = summary.admitted_at
    decode_ms = 1000 * (summary.last_token_at - summary.first_token_at)
    inference_seconds = summary.last_token_at - admitted_at
    return PerRequestMetrics(
        time_to_first_token_ms=1000 * (summary.first_token_at - admitted_at),
        time_to_first_content_token_ms=(
            1000 * (first_content_at - admitted_at) if first_content_at else None
        ),
        generation_time_ms=decode_ms,
        queue_time_ms=1000 * (admitted_at - summary.arrived_at),
        mean_itl_ms=decode_ms / (num_tokens - 1) if num_tokens > 1 else None,
        tokens_per_second=num_tokens / inference_seconds if inference_seconds else None,
    )
