"""Renders chats by a template that a call brings, in place of the model's own."""

from msgspec.structs import replace

from aioinfer.app.assembly import Model
from aioinfer.errors import ConfigError, RequestError
from aioinfer.multimodal.prompts import ChatPrompter
from aioinfer.text.loading import load_tokenizer
from aioinfer.text.prompts import Prompter


class OtherTemplates:
    """A template decides how turns are fitted and marks are quoted, so each needs a tokenizer.

    Only the latest template's tokenizer is kept.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._latest: tuple[str, ChatPrompter] | None = None

    def __getitem__(self, template: str) -> ChatPrompter:
        if (latest := self._latest) is None or latest[0] != template:
            latest = self._latest = template, self._load(template)
        return latest[1]

    def _load(self, template: str) -> ChatPrompter:
        model = self._model
        config = replace(model.config, chat_template=template)
        folder = model.checkpoint.tokenizer_folder
        try:
            tokenizer = load_tokenizer(config, folder, model.checkpoint.spec.vocab_size)
        except ConfigError as error:
            raise RequestError(str(error), "chat_template") from None
        max_length = model.engine.limits.max_length
        prompter = Prompter(tokenizer, max_length, config.default_chat_template_kwargs)
        return model.chats.with_prompter(prompter)
