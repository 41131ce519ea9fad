"""Renders chats by a template that a call brings, in place of the model's own."""

from msgspec.structs import replace

from aioinfer.app.assembly import Model
from aioinfer.errors import ConfigError, RequestError
from aioinfer.multimodal.prompts import ChatPrompter
from aioinfer.text.loading import load_tokenizer
from aioinfer.text.prompts import Prompter

_FORMAT = "chat_template_content_format"


class OtherTemplates:
    """A template decides how turns are fitted and marks are quoted, so each needs a tokenizer.

    Only the latest template's tokenizer is kept.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._latest: tuple[dict[str, str], ChatPrompter] | None = None

    def prompter(self, template: str | None, content_format: str) -> ChatPrompter:
        """None and `auto` leave the model's own settings as they are."""
        if content_format not in ("auto", "openai", "string"):
            raise RequestError(f"`{_FORMAT}` must be `auto`, `openai` or `string`.", _FORMAT)
        settings = {} if template is None else {"chat_template": template}
        if content_format != "auto":
            settings[_FORMAT] = content_format
        if not settings:
            return self._model.chats
        if (latest := self._latest) is None or latest[0] != settings:
            latest = self._latest = settings, self._load(settings)
        return latest[1]

    def _load(self, settings: dict[str, str]) -> ChatPrompter:
        model = self._model
        config = replace(model.config, **settings)
        folder = model.checkpoint.tokenizer_folder
        try:
            tokenizer = load_tokenizer(config, folder, model.checkpoint.spec.vocab_size)
        except ConfigError as error:
            raise RequestError(str(error), "chat_template") from None
        max_length = model.engine.limits.max_length
        prompter = Prompter(tokenizer, max_length, config.default_chat_template_kwargs)
        return model.chats.with_prompter(prompter)
