"""Structured output: compiles a constraint into a grammar, which gives a mask for each token."""

from aioinfer.text.grammar.budget import ThinkingBudget
from aioinfer.text.grammar.compiler import Grammars
from aioinfer.text.grammar.constraints import (
    Choice,
    Constraint,
    ContextFree,
    JsonObject,
    JsonSchema,
    Output,
    Regex,
)
from aioinfer.text.grammar.masks import Grammar, Matcher, fill_masks, mask_drafts

__all__ = [
    "Choice",
    "Constraint",
    "ContextFree",
    "Grammar",
    "Grammars",
    "JsonObject",
    "JsonSchema",
    "Matcher",
    "Output",
    "Regex",
    "ThinkingBudget",
    "fill_masks",
    "mask_drafts",
]
