"""Placeholders that stand in a prompt for content that the model cannot read.

A client sends its whole history in every turn, so refusing one old part would end the conversation
for good.
"""

from aioinfer.multimodal.prompts import FILE_NOTE as FILE_NOTE

FILE_HINT = "To put a note in a file's place, start the server with --omit-images"


def hosted_note(kind: str) -> str:
    """The placeholder for a call or a result of a tool that another provider's servers ran."""
    return f"[A hosted tool's {kind} is left out here.]"
