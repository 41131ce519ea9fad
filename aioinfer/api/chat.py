"""The fields of a chat completion, and their way to the engine's request."""

from collections.abc import Sequence
from typing import Any, Literal

from aioinfer.api.chat_messages import Messages, to_conversation
from aioinfer.api.conversation import chat_request, effort_variables
from aioinfer.api.options import Count, CountOrAll, Options, or_default
from aioinfer.api.scheduling import ShortStr
from aioinfer.api.tools import ToolChoice, Tools
from aioinfer.api.unsupported import Refused
from aioinfer.app.assembly import Model
from aioinfer.engine.request import OutputSpec, Request
from aioinfer.errors import RequestError
from aioinfer.text.chat import Tool


class ChatRequest(Options, kw_only=True):
    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: CountOrAll | None = None
    tools: Tools | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None
    chat_template: Refused = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: ShortStr | None = None
    verbosity: ShortStr | None = None
    documents: list[dict[str, str]] | None = None
    return_prompt_text: bool | None = None

    def __post_init__(self) -> None:
        self.max_tokens = or_default(self.max_completion_tokens, self.max_tokens)

    def output_spec(self, tools: Sequence[Tool]) -> OutputSpec:
        output, field = self.output()
        choice = self.tool_choice or "auto"
        output_spec = OutputSpec(
            output=output,
            output_field=field,
            tools=tools,
            tool_choice=choice if isinstance(choice, str) else "auto",
            parallel_calls=or_default(self.parallel_tool_calls, True),
        )
        return output_spec if isinstance(choice, str) else choice.narrow(output_spec)


async def prepare(model: Model, body: ChatRequest) -> Request:
    body.check(model, top_logprobs=body.top_logprobs)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    conversation = to_conversation(
        body.messages,
        body,
        omit_files=model.config.omit_images,
        documents=body.documents,
        verbosity=body.verbosity,
        **effort_variables(body.reasoning_effort),
    )
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    output_spec = body.output_spec(conversation.tools)
    return await chat_request(model, conversation, output_spec, body, logprobs=logprobs)
