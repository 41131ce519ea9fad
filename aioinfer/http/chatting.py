"""What every chat-like API does once it has a conversation. None generates by itself."""

from msgspec.structs import replace

from aioinfer.app import Model
from aioinfer.engine.request import Request
from aioinfer.engine.shaping import Shape
from aioinfer.http.options import Options
from aioinfer.text.chat import Conversation


async def chat_request(
    model: Model,
    conversation: Conversation,
    shape: Shape,
    options: Options,
    field: str = "messages",
    logprobs: int | None = None,
) -> Request:
    """`field` is what the API calls the conversation."""
    if shape.tool_choice == "none" and model.config.exclude_tools_when_tool_choice_none:
        conversation = replace(conversation, tools=())
    prompt = await model.prompter.from_conversation(
        conversation,
        bool(options.add_special_tokens),  # a template writes its own BOS
        options.truncation(model),
    )
    request = options.to_request(model, [prompt], field, logprobs, options.prompt_logprobs)
    return await model.shaper.for_chat(request, shape)
