"""What a chat template can render, as `probing` finds out at start."""

from dataclasses import dataclass, field
from typing import Literal

from aioinfer.text.effort import EffortControls
from aioinfer.text.stand_ins import StandIns
from aioinfer.text.tool_fitting import ToolFitter


@dataclass(frozen=True, kw_only=True)
class TemplateCapabilities:
    """What a chat template accepts and renders. `turns.for_template` makes up for the rest."""

    content_as_parts: bool = False
    """The template needs `content` as a list of parts, and not as a string."""
    needs_tool_list: bool = False
    """The template fails if `tools` is None, which transformers passes when there are none."""

    first_system: bool = True
    """The template shows a system message that starts the conversation."""
    later_system: bool = True
    """The template shows a later system message in its place."""
    system_in_last_user: bool = False
    """The template puts the system message in the last turn if that is a user's, or drops it."""
    any_order: bool = True
    """False if user and assistant turns must alternate, starting with a user."""
    empty_answers: bool = True
    """The template accepts an assistant's turn with no text."""
    without_user: bool = True
    """The template accepts a conversation that is only a system message."""
    answer_alone: bool = True
    """The template accepts a conversation that is only an assistant's turn."""
    tools_in_first_user: bool = False
    """The template puts the tools in the first non-system turn, as a user's. Llama's does so."""

    thought_as: Literal["reasoning", "thinking", "block"] = "reasoning"
    """Where the template looks for reasoning: under a message's key, or in a `content` block."""
    thought_beside_text: bool = True
    """The template accepts both reasoning and text in a turn with calls."""
    needs_thought: bool = False
    """The template refuses an assistant's turn without a key for reasoning, even an empty one."""
    effort: EffortControls = field(default_factory=EffortControls)

    tools_as: Literal["argument", "system_key", "text"] = "text"
    """How the template gets tools: as `tools`, as a key of the system message, or as our own text.
    """
    needs_properties: bool = False
    """The template fails on a schema without `properties`."""
    fitter: ToolFitter | None = None
    """Rewrites schemas for the template. None if the template prints a schema's JSON whole."""
    writes_calls: bool = False
    """The template renders `tool_calls`. Otherwise we write them into the turn's text."""
    writes_results: bool = False
    """The template renders the role `tool`. Otherwise results go into a user's turn."""
    results_without_calls: bool = True
    """The template shows a result that follows no call."""
    several_calls: bool = True
    """The template shows more than one call in a turn."""
    text_beside_calls: bool = True
    """The template accepts a turn with both text and calls."""
    arguments_as_text: bool = False
    """The template takes a call's arguments as a JSON string, and not as a dict."""
    ids: Literal["any", "short", "indexed"] = "any"
    """The form of call ids: nine letters and digits for Mistral, `functions.name:0` for Kimi."""
    shows_ids: bool = False
    """The prompt has a call's id beside the call and beside its result."""
    parses_results: bool = False
    """The template takes a result that is JSON as a value, under the key `content_json`."""
    misspells_null: bool = False
    """The template prints an argument of null as `None`."""
    results_inside_turn: bool = False
    """The template renders calls, results and text as one turn, which the text ends (Gemma 4)."""
    stand_ins: StandIns = field(default_factory=StandIns)
