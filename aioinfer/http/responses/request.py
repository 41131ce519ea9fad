"""The body of POST /v1/responses, and the conversation and the output that it asks for."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta

from aioinfer.app import Model
from aioinfer.engine.request import OutputSpec
from aioinfer.errors import RequestError
from aioinfer.http.core.conversation import effort_variables
from aioinfer.http.core.options import Count, Options, ResponseFormat, Short, given
from aioinfer.http.core.unsupported import Refused, unsupported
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


class ResponseRequest(Options, kw_only=True):
    input: str | Annotated[list[ResponseInputItem], Meta(max_length=MAX_ITEMS)] | None = None
    instructions: str | None = None
    previous_response_id: Short | None = None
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

    background: Refused = None
    conversation: Refused = None
    prompt: Refused = None
    context_management: Refused = None
    moderation: Refused = None
    chat_template: Refused = None
    enable_response_messages: Refused = None
    previous_input_messages: Refused = None

    def __post_init__(self) -> None:
        self.max_tokens = given(self.max_output_tokens, self.max_tokens)

    def check(self, model: Model, **alternatives: int | None) -> None:
        only_in_chat = {
            "return_token_ids": self.return_token_ids,
            "echo": self.echo,
            "prompt_logprobs": self.prompt_logprobs is not None,
            "n": self.n not in (None, 1),
        }
        for name, is_asked in only_in_chat.items():
            if is_asked:
                raise unsupported(name, _USE_CHAT)
        super().check(model, top_logprobs=self.top_logprobs, **alternatives)
        if self.input in (None, []) and not (self.previous_response_id or self.instructions):
            raise RequestError("`input` is required, and cannot be an empty list.", "input")
        for item in self.items():
            item.check()

    def items(self) -> list[ResponseInputItem]:
        if isinstance(self.input, str):
            return [ResponseInputItem(role="user", content=self.input)]
        return self.input or []

    def logprobs(self) -> int | None:
        """How many alternatives each token of the text lists, if it is scored."""
        is_scored = self.top_logprobs or _LOGPROBS in (self.include or ())
        return self.top_logprobs or 0 if is_scored else None

    def translate(
        self, items: Sequence[ResponseInputItem]
    ) -> tuple[Conversation, OutputSpec, Toolset]:
        """`items` are those of the responses before it and its own, with no reference left."""
        added = (t for item in items if item.type == "additional_tools" for t in item.tools or ())
        toolset = Toolset(self.tools or (), added)
        (output, field), choice = self._output(), self.tool_choice or "auto"
        spec = OutputSpec(
            output=output,
            output_field=field,
            tools=toolset.functions,
            tool_choice=choice if isinstance(choice, str) else "auto",
            parallel_calls=given(self.parallel_tool_calls, True),
        )
        system = [Message("system", self.instructions)] if self.instructions else []
        conversation = Conversation(
            messages=system + to_messages(items),
            tools=toolset.functions,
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
