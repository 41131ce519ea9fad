"""The structs of a response: its items, the request's settings that it echoes, and its events."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from aioinfer.api.scheduling import ShortStr
from aioinfer.api.unsupported import unsupported
from aioinfer.engine.request import Usage
from aioinfer.http.core.errors import ErrorDetail
from aioinfer.http.core.logprobs import TokenLogprob
from aioinfer.http.core.timings import PerRequestMetrics
from aioinfer.http.responses.tools import ResponseTool, ResponseToolChoice

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class ResponseTextFormat(Struct, omit_defaults=True):
    """A schema is enforced whatever `strict` says."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None

    def __post_init__(self) -> None:
        if self.type == "json_schema":  # clients expect a name in the response
            self.name = self.name or "response"


class ResponseTextSettings(Struct):
    format: ResponseTextFormat | None = None
    verbosity: ShortStr | None = None

    def __post_init__(self) -> None:
        self.format = self.format or ResponseTextFormat("text")


class ResponseReasoningSettings(Struct):
    effort: ShortStr | None = None
    context: Literal["auto", "current_turn", "all_turns"] | UnsetType | None = UNSET
    mode: ShortStr | UnsetType | None = UNSET
    experimental: dict[str, Any] | UnsetType | None = UNSET

    def check(self) -> None:
        if self.mode and self.mode != "standard":
            raise unsupported("reasoning.mode", "Use `reasoning.effort`.")
        if self.experimental:
            raise unsupported("reasoning.experimental", "Leave it out.")


class ResponseOutputText(Struct, tag="output_text"):
    text: str = ""
    annotations: list[Any] = []
    logprobs: list[TokenLogprob] = []


class ResponseReasoningText(Struct, tag="reasoning_text"):
    text: str = ""


Part = ResponseOutputText | ResponseReasoningText


class ResponseMessage(Struct, tag="message"):
    id: str
    status: ItemStatus = "in_progress"
    role: Literal["assistant"] = "assistant"
    content: list[Part] = []


class ResponseReasoning(Struct, tag="reasoning"):
    id: str
    status: ItemStatus = "in_progress"
    summary: list[Any] = []
    content: list[Part] = []


class ResponseFunctionCall(Struct, tag="function_call"):
    id: str
    call_id: str
    name: str
    arguments: str = ""
    status: ItemStatus = "in_progress"
    namespace: str | UnsetType = UNSET


class ResponseCustomToolCall(Struct, tag="custom_tool_call"):
    id: str
    call_id: str
    name: str
    input: str = ""
    status: ItemStatus = "in_progress"
    namespace: str | UnsetType = UNSET


class ResponseToolSearchCall(Struct, tag="tool_search_call"):
    id: str
    call_id: str
    arguments: dict[str, Any] | str = {}
    """An object, or a string if the model left the arguments unfinished."""
    status: ItemStatus = "in_progress"
    execution: Literal["client"] = "client"


Item = (
    ResponseMessage
    | ResponseReasoning
    | ResponseFunctionCall
    | ResponseCustomToolCall
    | ResponseToolSearchCall
)


class ResponseInputDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0
    """Always 0. OpenAI's SDK requires the field."""


class ResponseOutputDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: ResponseInputDetails
    output_tokens_details: ResponseOutputDetails

    @classmethod
    def of(cls, used: Usage) -> "ResponseUsage":
        return cls(
            used.prompt_tokens,
            used.completion_tokens,
            used.prompt_tokens + used.completion_tokens,
            ResponseInputDetails(used.cached_tokens),
            ResponseOutputDetails(used.reasoning_tokens),
        )


class ResponseIncomplete(Struct):
    reason: Literal["max_output_tokens"] | UnsetType | None = UNSET


class ResponseFailure(Struct):
    code: Literal["server_error", "invalid_prompt"]
    message: str


class Response(Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None = None
    status: ItemStatus | Literal["failed"] = "in_progress"
    incomplete_details: ResponseIncomplete | None = None
    error: ResponseFailure | None = None
    model: str
    output: list[Item] = []
    usage: ResponseUsage | UnsetType | None = UNSET
    service_tier: str | UnsetType = UNSET
    metrics: PerRequestMetrics | UnsetType | None = UNSET

    instructions: str | None
    previous_response_id: str | None
    store: bool
    metadata: dict[str, str]
    max_output_tokens: int | None
    temperature: float
    top_p: float
    top_logprobs: int
    tools: list[ResponseTool]
    tool_choice: Literal["auto", "none", "required"] | ResponseToolChoice
    parallel_tool_calls: bool
    text: ResponseTextSettings
    reasoning: ResponseReasoningSettings
    truncation: Literal["disabled"] = "disabled"
    background: bool = False


class ResponseEvent(Struct, kw_only=True):
    """A stream event. Each type of event sets only some of the fields."""

    type: str
    response: Response | UnsetType = UNSET
    output_index: int | UnsetType = UNSET
    item: Item | UnsetType = UNSET
    item_id: str | UnsetType = UNSET
    content_index: int | UnsetType = UNSET
    part: Part | UnsetType = UNSET
    text: str | UnsetType = UNSET
    logprobs: list[TokenLogprob] | UnsetType = UNSET
    name: str | UnsetType = UNSET
    arguments: str | UnsetType = UNSET
    input: str | UnsetType = UNSET
    code: str | UnsetType | None = UNSET
    message: str | UnsetType = UNSET
    param: str | UnsetType | None = UNSET
    error: ErrorDetail | UnsetType = UNSET
    sequence_number: int = 0
    delta: str | UnsetType = UNSET


class ResponseDeleted(Struct):
    id: str
    object: Literal["response"] = "response"
    deleted: bool = True


class ResponseInputTokens(Struct):
    input_tokens: int
    object: Literal["response.input_tokens"] = "response.input_tokens"
