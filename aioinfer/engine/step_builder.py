"""Collects the scheduler's decisions for one step, and packs them into a `Step`."""

from array import array

from aioinfer.engine.sequence import Sequence
from aioinfer.engine.token_budget import TokenBudget
from aioinfer.specs.messages import Admission, DraftPlan, EncoderWork, Step, Transfers


class StepBuilder:
    """A step lists its decodes first, then the prefills that sample a token, then the rest."""

    def __init__(self, budget: TokenBudget) -> None:
        self.budget = budget
        self.num_decodes = 0
        self.is_drafting = False
        self.draft_plan: DraftPlan | None = None
        self.admitted: list[Admission] = []
        self.swaps: list[tuple[int, int]] = []
        self.new_tokens: list[int] = []
        self.rewinds: list[int] = []
        # Until `build`, the next three lists hold only the sequences that sample a token.
        self.sequences: list[Sequence] = []
        self.rows: list[int] = []
        self.num_scheduled_tokens: list[int] = []
        self.unsampled: list[tuple[Sequence, int]] = []

    @property
    def is_empty(self) -> bool:
        return not (self.rows or self.unsampled or self.admitted)

    def add_chunk(self, sequence: Sequence, num_tokens: int) -> None:
        if sequence.is_decoding and not sequence.pooling:
            self._append(sequence, num_tokens)
        else:
            self.unsampled.append((sequence, num_tokens))

    def send_tokens(self, sequence: Sequence, num_tokens: int, rewind: bool) -> None:
        """Send a decode's input tokens to every pipeline stage. Only the last one sampled them."""
        row = sequence.row
        assert row is not None
        start = sequence.num_computed_tokens
        tokens = [sequence.tokens[start], *sequence.drafts[: num_tokens - 1]]
        for position, token in enumerate(tokens, start):
            self.new_tokens += (row, position, token)
        if rewind:
            self.rewinds += (row, start)

    def build(
        self,
        new_blocks: bytes,
        copies: bytes,
        transfers: Transfers | None,
        media: EncoderWork | None,
    ) -> Step:
        num_sampled = len(self.rows)
        masked = [index for index, each in enumerate(self.sequences) if each.matcher is not None]
        for sequence, num_tokens in self.unsampled:
            self._append(sequence, num_tokens)
        return Step(
            admitted=self.admitted,
            new_blocks=new_blocks,
            new_tokens=_pack(self.new_tokens) if self.new_tokens else b"",
            rows=_pack(self.rows),
            counts=_pack(self.num_scheduled_tokens),
            sampled=num_sampled,
            swaps=self.swaps,
            decodes=self.num_decodes,
            drafting=self.is_drafting,
            rewinds=_pack(self.rewinds) if self.rewinds else b"",
            masked=masked,
            copies=copies,
            media=media,
            transfers=transfers,
            draft_plan=self.draft_plan,
        )

    def _append(self, sequence: Sequence, num_tokens: int) -> None:
        assert sequence.row is not None
        self.sequences.append(sequence)
        self.rows.append(sequence.row)
        self.num_scheduled_tokens.append(num_tokens)


def _pack(values: list[int]) -> bytes:
    return array("i", values).tobytes()
