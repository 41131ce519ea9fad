"""The notes that a model reads in place of what it cannot be shown.

A client sends its whole history in every turn, so to refuse one old part would end the session.
"""

FILE_NOTE = "[A file is left out here, since this model cannot read it.]"
FILE_CURE = "To put a note in a file's place, start the server with --omit-images"


def hosted_note(kind: str) -> str:
    """For a call or a result of a tool that another provider's servers ran."""
    return f"[A hosted tool's {kind} is left out here.]"
