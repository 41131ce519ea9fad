"""Fields of OpenAI's and vLLM's that would change the result, and so are refused, not ignored."""

from typing import Any

from msgspec import Struct

from aioinfer.errors import RequestError

_HARMLESS: dict[str, tuple[Any, ...]] = {
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
}


class Unsupported(Struct, kw_only=True):
    """Each is accepted while it asks for nothing."""

    structural_tag: Any = None
    guided_whitespace_pattern: Any = None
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
