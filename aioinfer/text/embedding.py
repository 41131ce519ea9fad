"""The prompt of an embedder whose files put each text into its chat template."""

from aioinfer.checkpoint.pooling import PairTemplateSettings
from aioinfer.errors import ConfigError, RequestError
from aioinfer.text.chat import Conversation, Message
from aioinfer.text.rendering import render
from aioinfer.text.tokenizer import Tokenizer


class TextTemplate:
    """Renders a text as the user's turn, as sentence-transformers does."""

    def __init__(self, tokenizer: Tokenizer, settings: PairTemplateSettings) -> None:
        self._tokenizer = tokenizer
        self._variables = dict(settings.options)
        self._opens_reply = bool(self._variables.pop("add_generation_prompt", False))
        self._system = [Message("system", settings.system_prompt)] if settings.system_prompt else []
        try:
            first = tokenizer.encode(self._render("a"), add_special_tokens=False)[:1]
        except RequestError as error:
            raise ConfigError(
                "sentence_bert_config.json says that texts go through the chat template, which "
                f"fails: {error}"
            ) from error
        is_mark = tokenizer.special_ids.intersection(first)
        self._opening = tokenizer.backend.decode(first, False) if is_mark else None

    def __call__(self, text: str) -> str:
        """A text that opens with the template's first mark is a whole prompt already."""
        return text if self._opening and text.startswith(self._opening) else self._render(text)

    def _render(self, text: str) -> str:
        conversation = Conversation(
            messages=[*self._system, Message("user", text)],
            add_generation_prompt=self._opens_reply,
            variables=self._variables,
        )
        return render(conversation, self._tokenizer)
