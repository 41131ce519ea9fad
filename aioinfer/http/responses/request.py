"""The body of POST /v1/responses, and the conversation and the output that it asks for."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from aioinfer.api.conversation import drop_old_reasoning, effort_variables
from aioinfer.api.options import Count, Options, or_default
from aioinfer.api.scheduling import ShortStr
from aioinfer.api.structured_outputs import ResponseFormat
from aioinfer.api.unsupported import Refused, unsupported
from aioinfer.app.assembly import Model
from aioinfer.engine.request import OutputSpec
from aioinfer.errors import RequestError
from aioinfer.http.responses.items import MAX_ITEMS, ResponseInputItem, to_messages
from aioinfer.http.responses.output import ResponseReasoningSettings, ResponseTextSettings
from aioinfer.http.responses.tools import ResponseToolChoice, ResponseTools, Toolset
from aioinfer.text.chat import Conversation, Message
from aioinfer.text.grammar import Output

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]

_LOGPROBS = "message.output_text.logprobs"
_USE_CHAT = "Use /v1/chat/completions."


class PromptCacheOptions(Struct):
    prewarm: bool | None = None


class ResponseRequest(Options, kw_only=True):
    input: str | Annotated[list[ResponseInputItem], Meta(max_length=MAX_ITEMS)] | None = None
    instructions: str | None = None
    previous_response_id: ShortStr | None = None
    store: bool | None = None
    metadata: Metadata | None = None
    max_output_tokens: Count | None = None
    tools: ResponseTools | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponseToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: ResponseTextSettings | None = None
    reasoning: ResponseReasoningSettings | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    include: list[str] | None = None
    top_logprobs: Count | None = None
    include_reasoning: bool | None = None
    prompt_cache_options: PromptCacheOptions | None = None

    background: Refused = None
    conversation: Refused = None
    prompt: Refused = None
    context_management: Refused = None
    multi_agent: Refused = None
    personality: Refused = None
    chat_template: Refused = None
    enable_response_messages: Refused = None
    previous_input_messages: Refused = None

    def __post_init__(self) -> None:
        self.max_tokens = or_default(self.max_output_tokens, self.max_tokens)

    def check(self, model: Model, **logprob_counts: int | None) -> None:
        only_in_chat = {
            "return_token_ids": self.return_token_ids,
            "echo": self.echo,
            "prompt_logprobs": self.prompt_logprobs is not None,
            "logprob_token_ids": self.logprob_token_ids,
            "n": self.n not in (None, 1),
        }
        for name, is_asked in only_in_chat.items():
            if is_asked:
                raise unsupported(name, _USE_CHAT)
        if self.prompt_cache_options and self.prompt_cache_options.prewarm:
            raise unsupported("prompt_cache_options.prewarm", "Set `max_output_tokens` to 0.")
        if self.reasoning:
            self.reasoning.check()
        super().check(model, top_logprobs=self.top_logprobs, **logprob_counts)
        if self.input in (None, []) and not (self.previous_response_id or self.instructions):
            raise RequestError("`input` is required, and cannot be an empty list.", "input")
        for item in self.items():
            item.check()

    def items(self) -> list[ResponseInputItem]:
        if isinstance(self.input, str):
            return [ResponseInputItem(role="user", content=self.input)]
        return self.input or []

    def logprobs(self) -> int | None:
        """The number of alternatives to list for each token, or None if no logprobs are wanted."""
        wants_logprobs = self.top_logprobs or _LOGPROBS in (self.include or ())
        return (self.top_logprobs or 0) if wants_logprobs else None

    def translate(
        self, items: Sequence[ResponseInputItem]
    ) -> tuple[Conversation, OutputSpec, Toolset]:
        """`items` has the earlier responses' items and this request's, with references resolved."""
        added, found = (
            [tool for item in items if item.type == kind for tool in item.tools or ()]
            for kind in ("additional_tools", "tool_search_output")
        )
        toolset = Toolset(self.tools or (), added, found)
        output, field = self._output()
        choice = self.tool_choice or "auto"
        spec = OutputSpec(
            output=output,
            output_field=field,
            tools=toolset.functions,
            tool_choice=choice if isinstance(choice, str) else "auto",
            parallel_calls=or_default(self.parallel_tool_calls, True),
        )
        system = [Message("system", self.instructions)] if self.instructions else []
        messages = system + to_messages(items, toolset)
        if self.reasoning and self.reasoning.context == "current_turn":
            messages = drop_old_reasoning(messages, turns=1)
        conversation = Conversation(
            messages=messages,
            tools=toolset.shown,
            variables=self._variables(),
        )
        return (
            conversation,
            spec if isinstance(choice, str) else toolset.narrow(spec, choice),
            toolset,
        )

    def _output(self) -> tuple[Output | None, str]:
        other, field = self.output()
        if not (self.text and (form := self.text.format)) or form.type == "text":
            return other, field
        if other is not None:
            raise RequestError(f"`text.format` and `{field}` ask for two formats. Send one.", field)
        return ResponseFormat(form.type, schema=form.schema).to_output("text.format"), "text.format"

    def _variables(self) -> dict[str, Any]:
        variables = effort_variables(self.reasoning.effort if self.reasoning else None)
        if self.text and self.text.verbosity:
            variables["verbosity"] = self.text.verbosity
        return variables | (self.chat_template_kwargs or {})
