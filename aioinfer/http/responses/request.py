"""The body of POST /v1/responses, and the conversation and the shape of reply that it asks for."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta

from aioinfer.app import Model
from aioinfer.engine.structured_outputs import OutputSpec
from aioinfer.errors import RequestError
from aioinfer.http.core.conversation import effort_variables
from aioinfer.http.core.options import Count, Options, ResponseFormat, Short, given
from aioinfer.http.core.tools import MAX_TOOLS
from aioinfer.http.responses.items import MAX_ITEMS, ResponseInputItem, to_messages
from aioinfer.http.responses.settings import (
    ResponseReasoningSettings,
    ResponseTextSettings,
    ResponseTool,
    ResponseToolChoice,
)
from aioinfer.text.chat import Conversation, Message
from aioinfer.text.grammar import Output

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]
Refused = Annotated[Any, Meta(description="Not supported: refused unless it asks for nothing.")]

_LOGPROBS = "message.output_text.logprobs"
_USE_CHAT = "Use /v1/chat/completions."
_REFUSED = {
    "background": "Wait for the reply, or stream it.",
    "conversation": "Use `previous_response_id`.",
    "prompt": "Send `instructions` and `input`.",
    "context_management": "Shorten `input` instead.",
    "moderation": "Leave it out.",
    "chat_template": "Use --chat-template.",
    "top_logprobs": _USE_CHAT,
    "return_token_ids": _USE_CHAT,
    "echo": _USE_CHAT,
}


class ResponseRequest(Options, kw_only=True):
    input: str | Annotated[list[ResponseInputItem], Meta(max_length=MAX_ITEMS)] | None = None
    instructions: str | None = None
    previous_response_id: Short | None = None
    store: bool | None = None
    metadata: Metadata | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[ResponseTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponseToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: ResponseTextSettings | None = None
    reasoning: ResponseReasoningSettings | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    include: list[str] | None = None

    background: Refused = None
    conversation: Refused = None
    prompt: Refused = None
    context_management: Refused = None
    moderation: Refused = None
    chat_template: Refused = None
    top_logprobs: Refused = None

    def __post_init__(self) -> None:
        self.max_tokens = given(self.max_output_tokens, self.max_tokens)

    def check(self, model: Model, **alternatives: int | None) -> None:
        for name, cure in _REFUSED.items():
            if getattr(self, name):
                raise _unsupported(f"`{name}`", name, cure)
        if self.prompt_logprobs is not None:
            raise _unsupported("`prompt_logprobs`", "prompt_logprobs", _USE_CHAT)
        if self.n not in (None, 1):
            raise _unsupported("`n` above 1", "n", _USE_CHAT)
        if _LOGPROBS in (self.include or ()):
            raise _unsupported(f"`include` with {_LOGPROBS}", "include", _USE_CHAT)
        super().check(model, **alternatives)
        if self.input in (None, []) and not (self.previous_response_id or self.instructions):
            raise RequestError("`input` is required, and cannot be an empty list.", "input")
        for item in self.items():
            item.check()

    def items(self) -> list[ResponseInputItem]:
        if isinstance(self.input, str):
            return [ResponseInputItem(role="user", content=self.input)]
        return self.input or []

    def translate(self, items: Sequence[ResponseInputItem]) -> tuple[Conversation, OutputSpec]:
        """`items` are those of the responses before it and its own, with no reference left."""
        shown = [tool.to_tool() for tool in self.tools or ()]
        (output, field), choice = self._output(), self.tool_choice or "auto"
        parallel = given(self.parallel_tool_calls, True)
        spec = OutputSpec(output=output, output_field=field, tools=shown, parallel_calls=parallel)
        if isinstance(choice, str):
            spec = replace(spec, tool_choice=choice)
        elif choice.type == "allowed_tools":
            names = [each.function_name() for each in choice.tools or ()]
            spec = replace(spec, allowed=names, tool_choice=choice.mode or "auto")
        else:
            spec = replace(spec, tool_choice="required", only_tool=choice.function_name())
        system = [Message("system", self.instructions)] if self.instructions else []
        messages = system + to_messages(items)
        return Conversation(messages=messages, tools=shown, variables=self._variables()), spec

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


def _unsupported(what: str, field: str, cure: str) -> RequestError:
    message = f"{what} is not supported in /v1/responses. {cure}"
    return RequestError(message, field, "unsupported_parameter")
