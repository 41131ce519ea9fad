"""Fields of OpenAI's and vLLM's that would change the result, and so are refused, not ignored."""

from typing import Any

from msgspec import Struct

from aioinfer.errors import RequestError

_HARMLESS: dict[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
}


class Unsupported(Struct, kw_only=True):
    """Each is accepted while it asks for nothing."""

    response_format: Any = None
    structured_outputs: Any = None
    structural_tag: Any = None
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None
    tools: Any = None
    tool_choice: Any = None
    functions: Any = None
    function_call: Any = None
    web_search_options: Any = None
    modalities: Any = None
    audio: Any = None
    suffix: Any = None
    prompt_embeds: Any = None
    use_beam_search: Any = None
    bad_words: Any = None
    logits_processors: Any = None

    def refuse_unsupported(self) -> None:
        for name in Unsupported.__struct_fields__:
            value = getattr(self, name)
            if value and value not in _HARMLESS.get(name, ()):
                raise RequestError(f"`{name}` is not supported.", name, "unsupported_parameter")
