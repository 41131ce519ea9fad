"""Derives the formats of a model's replies from its chat template.

A template writes past replies as the model wrote them. So it is given replies that differ in one
thing at a time: with and without a thought, with one call and with two, with a string and with a
number. The marks are read off the differences. Any step may guess wrong, and so a format counts
only once the real parser has read awkward values back from the template's own text.
"""

from aioinfer.text.derivation.calls import DerivedCalls, derive_calls
from aioinfer.text.derivation.replies import Replies
from aioinfer.text.derivation.thoughts import derive_blocks, derive_reasoning

__all__ = ["DerivedCalls", "Replies", "derive_blocks", "derive_calls", "derive_reasoning"]
