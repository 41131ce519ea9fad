"""Finds the placeholders for media in a prompt that its author wrote, with no chat template."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from aioinfer.errors import RequestError
from aioinfer.specs.media import Marks, Modality
from aioinfer.text.chat import MediaItem


def split_at_placeholders(
    prompt: str | list[int],
    sources: Sequence[MediaItem],
    marks: Mapping[Modality, Marks],
    placeholders: Sequence[str | list[int]],
) -> tuple[list[Any], list[MediaItem]]:
    """Return the pieces around the placeholders, and `sources` in the order of their places.

    `placeholders` has one for each of `marks`, as text or as token ids, whichever `prompt` is.
    """
    kinds = dict(zip(map(_as_text, placeholders), marks, strict=True))
    matches = list(re.finditer("|".join(map(re.escape, kinds)), _as_text(prompt)))
    found = [kinds[match[0]] for match in matches]
    by_kind = {kind: [each for each in sources if each.modality == kind] for kind in marks}
    for kind, items in by_kind.items():
        if found.count(kind) != len(items):
            raise RequestError(
                f"The prompt has {found.count(kind)} placeholder(s) for {len(items)} {kind} "
                f"item(s). Write {marks[kind].mark} once for each.",
                "prompt",
            )
    starts = [0, *(match.end() for match in matches)]
    ends = [*(match.start() for match in matches), len(prompt)]
    pieces = [prompt[start:end] for start, end in zip(starts, ends, strict=True)]
    return pieces, [by_kind[kind].pop(0) for kind in found]


def _as_text(prompt: str | list[int]) -> str:
    """Write each token id as one character, so that one search serves both kinds of prompt."""
    if isinstance(prompt, str):
        return prompt
    return "".join(chr(min(max(token, 0), sys.maxunicode)) for token in prompt)
