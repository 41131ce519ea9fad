"""How many drafted tokens a step tries, by its size and by each sequence's record."""

from aioinfer.engine.sequence import Sequence
from aioinfer.messages import MAX_STATES, Limits

_POOR_ACCEPTANCE = 0.25  # below this, a sequence tries no drafts
_ACCEPTANCE_DECAY = 0.75
_ACCEPTANCE_RECOVERY = 0.005  # for each step without drafts, so that it tries again


def per_row(limits: Limits, rows: int) -> int:
    """Fewer as the batch grows, since drafts are cheap only while a step is bound by memory."""
    speculation = limits.speculation
    if speculation is None or rows > speculation.most_rows:
        return 0
    tokens = min(speculation.step_tokens, limits.max_step_tokens) // max(rows, 1)
    return max(0, (min(tokens, MAX_STATES) if limits.groups[-1].recurrent else tokens) - 1)


def to_try(sequence: Sequence, most: int) -> int:
    """Its drafts are a step old, and stand for how promising those now on the device are."""
    if sequence.acceptance_rate < _POOR_ACCEPTANCE or sequence.matcher is not None:
        return 0
    return min(most, len(sequence.drafts), sequence.max_length - sequence.scheduled - 2)


def update_acceptance(sequence: Sequence, accepted: int, rejected: int) -> None:
    if accepted + rejected:
        change = accepted / (accepted + rejected) - sequence.acceptance_rate
        sequence.acceptance_rate += (1 - _ACCEPTANCE_DECAY) * change
    elif sequence.acceptance_rate < _POOR_ACCEPTANCE:
        sequence.acceptance_rate += _ACCEPTANCE_RECOVERY
