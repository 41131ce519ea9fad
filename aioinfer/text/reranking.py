"""The prompts in which a reranker is asked whether a document answers a query."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from aioinfer.checkpoint.pooling import PairTemplateSettings
from aioinfer.errors import ConfigError, RequestError
from aioinfer.text.framing import Frame
from aioinfer.text.rendering import refusing
from aioinfer.text.tokenizer import Tokenizer

_TURN = "<|im_start|>"
_PREFIX = (
    f"{_TURN}system\nJudge whether the Document meets the requirements based on the Query and the "
    f'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n{_TURN}user\n'
)
_SUFFIX = f"<|im_end|>\n{_TURN}assistant\n<think>\n\n</think>\n\n"
_DEFAULT_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QUERY = "probe-query"
_DOCUMENT = "probe-document"
_INSTRUCTION = "probe-instruction"

RenderPair = Callable[[str, str], str]
"""Renders the prompt for a query and a document."""


class RerankPrompt:
    """Qwen3-Reranker's prompt, for its checkpoints that have no template of their own.

    Labels such as `<Query>:` are tokenized together with their texts, as in training. Truncation
    leaves `frame` whole.
    """

    def __init__(self, tokenizer: Tokenizer, instruction: str | None) -> None:
        before, after = (
            tokenizer.backend.encode(text, add_special_tokens=False).ids
            for text in (_PREFIX, _SUFFIX)
        )
        self.frame = Frame((before, [], after))
        self._quote = tokenizer.quoting.quote
        self._instruction = instruction or _DEFAULT_INSTRUCTION

    def query(self, text: str) -> str:
        return self._quote(f"<Instruct>: {self._instruction}\n<Query>: {text}\n")

    def document(self, text: str) -> str:
        return self._quote(f"<Document>: {text}")


def is_written_out(queries: list[str], documents: list[str]) -> bool:
    """Whether the client wrote Qwen3-Reranker's whole prompt itself, as vLLM's clients do.

    Queries and documents must both show it, so that the author of only one cannot cause it.
    """
    return all(query.startswith(_TURN) for query in queries) and all(
        f"{_TURN}assistant" in document[-len(_SUFFIX) - 8 :] for document in documents
    )


class PairTemplate:
    """A chat template for the roles `query` and `document`."""

    def __init__(
        self, tokenizer: Tokenizer, settings: PairTemplateSettings, as_parts: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._as_parts = as_parts
        self.is_from_flag = settings.is_from_flag

    @classmethod
    def of(cls, tokenizer: Tokenizer, settings: PairTemplateSettings) -> "PairTemplate | None":
        """Probe the template. Returns None if --chat-template is for conversations instead."""
        source = str(tokenizer.pretrained.chat_template)
        if settings.must_name_roles and not re.search("""["']document["']""", source):
            return None
        for as_parts in False, True:
            template = cls(tokenizer, settings, as_parts)
            if template._shows(settings.system_prompt, {}):
                return template
        if settings.is_from_flag:
            return None
        raise ConfigError(
            "sentence_bert_config.json says that pairs go through the chat template, and the "
            "checkpoint has none that shows the roles `query` and `document`. Give one with "
            "--chat-template."
        )

    def renderer(self, instruction: str | None) -> RenderPair:
        """Return a renderer that passes `instruction` as a variable, or as the system message."""
        system = self._settings.system_prompt
        if not instruction:
            return partial(self._render, system, {})
        if self._shows(system, {"instruction": _INSTRUCTION}, _INSTRUCTION):
            return partial(self._render, system, {"instruction": instruction})
        if self._shows(_INSTRUCTION, {}, _INSTRUCTION):
            return partial(self._render, instruction, {})
        raise no_place_for_instruction()

    def _shows(self, system: str, variables: dict[str, str], also: str = "") -> bool:
        """Whether a probe's prompt contains its query, its document and the text `also`."""
        try:
            prompt = self._render(system, variables, _QUERY, _DOCUMENT)
        except RequestError:
            return False
        return _QUERY in prompt and _DOCUMENT in prompt and also in prompt

    def _render(self, system: str, variables: dict[str, str], query: str, document: str) -> str:
        quoting = self._tokenizer.quoting
        texts = ({"system": system} if system else {}) | {"query": query, "document": document}
        turns = [{"role": role, "content": self._content(text)} for role, text in texts.items()]
        options = self._settings.options | quoting.quote_json(variables) | {"tokenize": False}
        with refusing():
            return str(self._tokenizer.pretrained.apply_chat_template(turns, **options))

    def _content(self, text: str) -> Any:
        text = self._tokenizer.quoting.quote(text)
        return [{"type": "text", "text": text}] if self._as_parts else text


def no_place_for_instruction() -> RequestError:
    return RequestError("`instruction` has no place in this model's prompt.", "instruction")
