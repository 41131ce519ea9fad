"""Collects what the scheduler decides for one step, and packs it."""

from array import array

from aioinfer.engine.sequence import Sequence
from aioinfer.specs.messages import Admission, DraftPlan, ImageWork, Step, Transfers


class StepBuilder:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.long_budget = budget
        """The part of it that long prompts may take."""
        self.decodes = 0
        self.drafting = False
        self.draft_plan: DraftPlan | None = None
        self.awaits_images = False
        self.is_shared = False
        """A long prefill has left some of the budget to short prompts."""
        self.admitted: list[Admission] = []
        self.swaps: list[tuple[int, int]] = []
        self.new_tokens, self.rewinds = array("i"), array("i")
        # Until `build`, these three have only the sequences that draw a token.
        self.sequences: list[Sequence] = []
        self.rows, self.counts = array("i"), array("i")
        self.unsampled: list[tuple[Sequence, int]] = []

    @property
    def is_empty(self) -> bool:
        return not (self.rows or self.unsampled or self.admitted)

    def add(self, sequence: Sequence, count: int, draws: bool) -> None:
        self.budget -= count
        if draws:
            self._append(sequence, count)
        else:
            self.unsampled.append((sequence, count))

    def build(
        self,
        new_blocks: bytes,
        copies: bytes,
        transfers: Transfers | None,
        images: ImageWork | None,
    ) -> Step:
        sampled = len(self.rows)
        masked = [index for index, each in enumerate(self.sequences) if each.matcher is not None]
        for sequence, count in self.unsampled:
            self._append(sequence, count)
        return Step(
            admitted=self.admitted,
            new_blocks=new_blocks,
            new_tokens=self.new_tokens.tobytes(),
            rows=self.rows.tobytes(),
            counts=self.counts.tobytes(),
            sampled=sampled,
            swaps=self.swaps,
            decodes=self.decodes,
            drafting=self.drafting,
            rewinds=self.rewinds.tobytes(),
            masked=masked,
            copies=copies,
            images=images,
            transfers=transfers,
            draft_plan=self.draft_plan,
        )

    def _append(self, sequence: Sequence, count: int) -> None:
        assert sequence.row is not None
        self.sequences.append(sequence)
        self.rows.append(sequence.row)
        self.counts.append(count)
