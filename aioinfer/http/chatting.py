"""What every chat-like API does once it has a conversation. None generates by itself."""

from msgspec.structs import replace

from aioinfer.app import Model
from aioinfer.engine.request import Request
from aioinfer.engine.structured_outputs import OutputSpec
from aioinfer.errors import RequestError
from aioinfer.http.options import Options
from aioinfer.text.chat import Conversation


async def chat_request(
    model: Model,
    conversation: Conversation,
    spec: OutputSpec,
    options: Options,
    field: str = "messages",
    logprobs: int | None = None,
) -> Request:
    """`field` is what the API calls the conversation."""
    try:
        prompt = await model.prompter.from_conversation(
            as_shown(model, conversation, spec),
            bool(options.add_special_tokens),  # a template writes its own BOS
            options.truncation(model),
        )
    except RequestError as error:
        error.param = field if error.param == "messages" else error.param
        raise
    request = options.to_request(model, [prompt], field, logprobs, options.prompt_logprobs)
    return await model.structured_outputs.for_chat(request, spec)


def as_shown(model: Model, conversation: Conversation, spec: OutputSpec) -> Conversation:
    if spec.tool_choice == "none" and model.config.exclude_tools_when_tool_choice_none:
        return replace(conversation, tools=())
    return conversation


def effort_variables(effort: str | None) -> dict[str, object]:
    """Most templates know only whether to think, and not how hard."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
