"""Keeps a client's text from being tokenized as control tokens.

A chat template turns messages and its own marks into one string, in which the two look alike. So a
mark that a client only quotes gets a shield inside it before it is rendered: `<|im_end|>` becomes
`<!123456789|im_end|>`, which no added token matches. A second tokenizer, whose normalizer deletes
the shield, then gives the tokens of the text as it was sent. The shield is punctuation and digits
because those pass unchanged through a template's `tojson`, `upper` and `repr`.
"""

import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from typing import Any

import regex  # type: ignore[import-untyped]
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Backend

_ATOM = re.compile("[0-9]+|.", re.DOTALL)
_BRACKETED = re.compile(r"""[^\w\s].*[\w"].*[^\w\s]""")
_HTML_TAG = re.compile(
    r"</?(a|b|bbox|blockquote|body|caption|code|div|em|footer|h\d|html|i|iframe|img|li|s|span"
    r"|strong|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)
"""Gemma's vocabulary has these as added tokens, and they stand for ordinary text."""


class Quoting:
    """Shields the marks in a text. Patterns and the second tokenizer are built on first use."""

    def __init__(self, backend: Backend, template_source: str) -> None:
        self.shield = f"!{secrets.randbelow(10**9):09}"
        """A random string that the template sees and the model does not."""
        self._backend = backend
        self._template_source = template_source

    def quote(self, text: str) -> str:
        """Shield each mark, and any part of one at either end, which a template could complete."""
        if not self._marks:
            return text
        # Leave an identifier whole: a tool may be called `think`, and a template may compare that
        # with a call's name.
        quoted: str = text if text.isidentifier() else self._quote_start(text)
        # This check is much faster than the pattern.
        if any(map(text.__contains__, self._first_characters)):
            quoted = self._mark_start.sub(rf"\g<0>{self.shield}", quoted)
        if self._normalizer_folds and self._mark_start.search(
            self._backend.normalizer.normalize_str(text)
        ):
            # Select the second tokenizer, in which `[sep]` does not normalize into `[SEP]`.
            return quoted + self.shield
        return quoted

    def quote_json(self, value: Any, parent_key: str = "", keys_are_tags: bool = False) -> Any:
        """Shield the marks in every string and key of a JSON value.

        The keys of an object whose `parent_key` is "properties" are names, and not a schema's
        keywords. `keys_are_tags` says that the template makes a tag of every key.
        """
        if isinstance(value, str):
            return self.quote(value)
        if isinstance(value, list):
            return [self.quote_json(item, "", keys_are_tags) for item in value]
        if not isinstance(value, dict):
            return value
        # Qwen3-Coder's template writes a schema's unknown keywords as tags: `think` as `<think>`.
        are_names = parent_key == "properties" and not keys_are_tags
        quote_key = self.quote if are_names else self._quote_keyword
        return {quote_key(key): self.quote_json(x, key, keys_are_tags) for key, x in value.items()}

    def unquote(self, text: str) -> str:
        return text.replace(self.shield, "")

    @cached_property
    def backend(self) -> Backend:
        """The tokenizer for text with shields. It shares its vocabulary with the plain one."""
        first = self._backend
        second = Backend(first.model)
        unshield = normalizers.Replace(self.shield, "")
        second.normalizer = normalizers.Sequence([*filter(_is_set, (unshield, first.normalizer))])
        splitters = (first.pre_tokenizer, self._unigram_splitter())
        second.pre_tokenizer = pre_tokenizers.Sequence([*filter(_is_set, splitters)])
        second.post_processor = first.post_processor
        added = [token for _, token in sorted(first.get_added_tokens_decoder().items())]
        second.add_tokens(
            [_matched_before_normalizing(x) if x.content in self._marks else x for x in added]
        )
        return second

    def _quote_keyword(self, key: str) -> str:
        return self.quote(self._quote_start(key))

    def _quote_start(self, text: str) -> str:
        """Shield a text that would become a mark if a template put brackets around it."""
        if self._marks and (found := self._mark_body.match(text)):
            return text[: found.end()] + self.shield + text[found.end() :]
        return text

    @cached_property
    def _marks(self) -> frozenset[str]:
        added = self._backend.get_added_tokens_decoder().values()
        return frozenset(token.content for token in added if self._is_control(token))

    @cached_property
    def _first_characters(self) -> frozenset[str]:
        return frozenset(mark[0] for mark in self._marks)

    def _is_control(self, token: AddedToken) -> bool:
        """Whether an added token is a mark. Added words and runs of spaces are not.

        `special` alone does not tell, since `<think>` and `<tool_call>` are often not special.
        """
        text: str = token.content
        if len(text.strip()) < 2:
            return False
        if token.special or (_BRACKETED.fullmatch(text) and not _HTML_TAG.fullmatch(text)):
            return True
        return text[0] in "<[" and text in self._template_source

    @cached_property
    def _mark_start(self) -> regex.Pattern[str]:
        """A pattern for the first character of a mark, even of one that the text cuts short."""
        branches = [
            rf"{regex.escape(first)}(?={_trie((mark[1:] for mark in marks), may_stop=True)})"
            for first, marks in groupby(sorted(self._marks), lambda mark: mark[0])
        ]
        return regex.compile("|".join(branches))

    @cached_property
    def _mark_body(self) -> regex.Pattern[str]:
        """A pattern for what stands between a mark's brackets."""
        closers = regex.escape("".join({mark[-1] for mark in self._marks}))
        cores = _trie((mark[1:-1] for mark in self._marks if len(mark) > 2), may_stop=False)
        return regex.compile(rf"\s*+{cores}(?=[{closers}]|\s*\Z)")

    @cached_property
    def _normalizer_folds(self) -> bool:
        """Whether the normalizer folds case or width, and so can make a mark of other text."""
        normalizer = self._backend.normalizer
        probe = "A\uff21"
        return normalizer is not None and probe not in normalizer.normalize_str(probe)

    def _unigram_splitter(self) -> pre_tokenizers.Split | None:
        """Split up the marks that the model itself would find in plain text.

        A Unigram model, for one, has `</s>` as a piece of its vocabulary.
        """
        model = self._backend.model
        patterns = [
            f"{re.escape(mark[0])}(?={re.escape(mark[1:])})"
            for mark in self._marks
            if (id := model.token_to_id(mark)) is not None and model.tokenize(mark)[0].id == id
        ]
        return pre_tokenizers.Split(Regex("|".join(patterns)), "isolated") if patterns else None


def _matched_before_normalizing(token: AddedToken) -> AddedToken:
    """Copy a token so that it is matched before the normalizer deletes the shields."""
    flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
    return AddedToken(token.content, normalized=False, **flags)


def _is_set(component: object) -> bool:
    return component is not None


def _trie(words: Iterable[str], may_stop: bool) -> str:
    """Build a pattern for any of the words, whose cost does not grow with their number.

    With `may_stop`, the pattern also matches a word that the end of the text cuts short. Any number
    matches in place of another, which folds thousands of reserved tokens into one branch.
    """

    def branch(rests: list[tuple[str, ...]], is_root: bool) -> str:
        options = [
            head + branch([rest[1:] for rest in group], False)
            for head, group in groupby(filter(None, rests), lambda rest: rest[0])
        ]
        if () in rests:
            options.append("")
        elif may_stop and not is_root:
            options.append(r"\s*+\Z")
        return f"(?:{'|'.join(options) if options else '(?!)'})"

    atoms = {
        tuple("[0-9]+" if x[0] in "0123456789" else regex.escape(x) for x in _ATOM.findall(word))
        for word in words
    }
    return branch(sorted(atoms), True)
