"""Renders a conversation by its model's chat template."""

import re

from aioinfer.errors import RequestError
from aioinfer.text.chat import Conversation
from aioinfer.text.tokenizer import Tokenizer
from aioinfer.text.turns import for_template

# As keywords of transformers' renderer, these would not reach the template but steer the call.
_RESERVED = re.compile(
    r"self|chat_template|conversations?|messages|tools|tokenize|tokenizer_kwargs|return_\w+"
    r"|add_generation_prompt|continue_final_message|padding|truncation|max_length"
)


def render(conversation: Conversation, tokenizer: Tokenizer) -> str:
    if not tokenizer.pretrained.chat_template:
        raise RequestError(
            "This model has no chat template. Use /v1/completions, or start with --chat-template.",
            "messages",
        )
    if name := next(filter(_RESERVED.fullmatch, conversation.variables), None):
        raise RequestError(
            f"`chat_template_kwargs` cannot set {name[:40]!r}.", "chat_template_kwargs"
        )
    try:
        messages, tools = for_template(
            conversation.messages,
            conversation.tools,
            tokenizer.formats.tools,
            tokenizer.capabilities,
        )
        text = tokenizer.pretrained.apply_chat_template(
            messages,
            tools=tools,
            tokenize=False,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            **conversation.variables,
        )
    except Exception as error:  # a template is a program, and these messages broke it
        raise RequestError(
            f"The chat template refuses these messages: {str(error)[:500]}", "messages"
        ) from None
    assert isinstance(text, str)
    return text
