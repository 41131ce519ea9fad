"""How many drafts a step tries: fewer as the batch grows, and none for a row that keeps missing."""

from aioinfer.engine.sequence import Sequence
from aioinfer.messages import Limits

_POOR_RECORD = 0.25
_MEMORY = 0.75
_FORGIVENESS = 0.005  # for each step without drafts, so that a row tries again


def drafts_per_row(limits: Limits, rows: int) -> int:
    how = limits.speculation
    if how is None or rows > how.most_rows:
        return 0
    return max(0, min(how.step_tokens, limits.max_step_tokens) // max(rows, 1) - 1)


def drafts_to_try(sequence: Sequence, most: int) -> int:
    """Its drafts are a step old, and stand for how promising those now on the device are."""
    if sequence.draft_record < _POOR_RECORD or sequence.matcher is not None:
        return 0
    return min(most, len(sequence.drafts), sequence.max_length - sequence.scheduled - 2)


def note_outcome(sequence: Sequence, right: int, wrong: int) -> None:
    if right + wrong:
        share = right / (right + wrong)
        sequence.draft_record = _MEMORY * sequence.draft_record + (1 - _MEMORY) * share
    elif sequence.draft_record < _POOR_RECORD:
        sequence.draft_record += _FORGIVENESS
