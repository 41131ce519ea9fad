"""Derives the marks around a reply's thought, and around its text."""

import re
from dataclasses import replace

from aioinfer.text.derivation.marks import MARK, first_mark, from_last_mark, shared_start
from aioinfer.text.derivation.replies import (
    AWKWARD_TEXT,
    NAME,
    PLAIN_ARGUMENTS,
    TEXT,
    THOUGHT,
    Replies,
)
from aioinfer.text.syntax import Blocks, ReasoningFormat


def derive_reasoning(replies: Replies) -> ReasoningFormat | None:
    """Find the marks around a thought, if the template writes one, and writes it unchanged."""
    # Gemma 4's template keeps a thought only beside calls.
    for text, calls in (TEXT, []), ("", [(NAME, PLAIN_ARGUMENTS)]):
        before, found, after = replies.write(text, AWKWARD_TEXT, calls).partition(AWKWARD_TEXT)
        if found:
            break
    else:
        return None
    opener = before.removeprefix(shared_start(before, replies.prompt)).strip()
    opener = opener or from_last_mark(before).strip()  # the prompt opens the thought itself
    closer = first_mark(after) or (after.partition(TEXT)[0].strip() if TEXT in after else "")
    if not (opener and closer):
        return None
    before_text = replies.around_text[0]
    is_free = opener not in replies.default_prompt and closer not in replies.default_prompt
    closes_unopened = is_free and before_text.removeprefix(replies.default_prompt).strip() == closer
    return ReasoningFormat(opener, closer, _variants(replies, opener, closer), closes_unopened)


def _variants(replies: Replies, opener: str, closer: str) -> tuple[ReasoningFormat, ...]:
    """Find the other thoughts that the prompt opens, by level of effort, as K2 Horizon's does."""
    effort = replies.template.capabilities.effort
    name = opener.strip("<>[]")
    if not name or name not in closer:
        return ()
    prompts = (replies.prompt_with(**{effort.level_name: level}) for level in effort.levels)
    openers = {from_last_mark(prompt).strip() for prompt in prompts}
    # Such an opener has a longer name in the same brackets.
    pattern = re.escape(opener).replace(re.escape(name), re.escape(name) + r"\w+")
    return tuple(
        ReasoningFormat(other, closer.replace(name, other.strip("<>[]")))
        for other in sorted(openers - {opener})
        if re.fullmatch(pattern, other)
    )


def derive_blocks(
    replies: Replies, reasoning: ReasoningFormat | None
) -> tuple[Blocks | None, ReasoningFormat | None]:
    """Find the marks around a reply's text. Also return `reasoning`, with the blocks' header."""
    before, after = replies.around_text
    prompt = replies.prompt
    closer, *rest = MARK.findall(after) or [""]
    if not (rest and first_mark(after)):  # a single mark ends the whole turn
        closer = ""
    if reasoning and THOUGHT in replies.with_thought:
        between = replies.with_thought.partition(THOUGHT)[2].partition(TEXT)[0]
        opener = without_empty_thought(between, reasoning).strip()
    elif closer and before.startswith(prompt) and "generation_prompt" in replies.template.source:
        opener = without_empty_thought(before.removeprefix(prompt), reasoning).strip()
    else:
        opener = ""
    if not (first_mark(opener) and before.rstrip().endswith(opener)):
        return None, reasoning
    ending = after.partition(closer)[2].removesuffix(from_last_mark(after)) if closer else ""
    # The prompt may reach into the first block's opener.
    start = before.rstrip().removesuffix(opener)
    header = prompt[len(start) :] if before.startswith(prompt) else ""
    if reasoning:
        if header:
            opened = replies.with_thought.removeprefix(start).partition(THOUGHT)[0].strip()
            reasoning = replace(reasoning, opener=opened or reasoning.opener)
        header = header or shared_start(opener, reasoning.opener)
        if header and not closer:  # a message that another follows ends as a thought does
            closer = reasoning.closer
    return Blocks(opener, closer, header.rstrip(), ending.strip()), reasoning


def without_empty_thought(text: str, reasoning: ReasoningFormat | None) -> str:
    """Remove the marks of a thought, or the rest of them, from the start of `text`."""
    for mark in (reasoning.opener, reasoning.closer) if reasoning else ():
        text = text.lstrip().removeprefix(mark)
    return text.lstrip()
