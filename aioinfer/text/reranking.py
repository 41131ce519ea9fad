"""The prompt in which Qwen3-Reranker is asked whether a document answers a query."""

from aioinfer.text.framing import Frame
from aioinfer.text.tokenizer import Tokenizer

_TURN = "<|im_start|>"
_BEFORE = (
    f"{_TURN}system\nJudge whether the Document meets the requirements based on the Query and the "
    f'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n{_TURN}user\n'
)
_AFTER = f"<|im_end|>\n{_TURN}assistant\n<think>\n\n</think>\n\n"
_WEB_SEARCH = "Given a web search query, retrieve relevant passages that answer the query"


class RerankPrompt:
    """Labels are tokenized with their texts, as in training. Truncation leaves `frame` whole."""

    def __init__(self, tokenizer: Tokenizer, instruction: str | None) -> None:
        before, after = (
            tokenizer.backend.encode(text, add_special_tokens=False).ids
            for text in (_BEFORE, _AFTER)
        )
        self.frame = Frame((before, [], after))
        self._instruction = instruction or _WEB_SEARCH

    def query(self, text: str) -> str:
        return f"<Instruct>: {self._instruction}\n<Query>: {text}\n"

    def document(self, text: str) -> str:
        return f"<Document>: {text}"


def is_written_out(query: str) -> bool:
    """vLLM's clients put the whole prompt together themselves."""
    return query.startswith(_TURN)
