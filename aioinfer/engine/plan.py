"""A step being put together."""

from array import array

from aioinfer.engine.sequence import Sequence
from aioinfer.messages import Admission, Step


class Plan:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.decodes = 0
        self.drafting = False
        self.admitted: list[Admission] = []
        self.swaps: list[tuple[int, int]] = []
        self.new_blocks, self.new_tokens, self.rewinds = array("i"), array("i"), array("i")
        # Until `finish`, these three have only the sequences that draw a token.
        self.sequences: list[Sequence] = []
        self.rows, self.counts = array("i"), array("i")
        self._silent: list[tuple[Sequence, int]] = []

    def add(self, sequence: Sequence, count: int, draws: bool) -> None:
        self.budget -= count
        if draws:
            self._append(sequence, count)
        else:
            self._silent.append((sequence, count))

    def finish(self) -> Step | None:
        sampled = len(self.rows)
        masked = [index for index, each in enumerate(self.sequences) if each.matcher is not None]
        for sequence, count in self._silent:
            self._append(sequence, count)
        if not self.rows:
            return None
        return Step(
            admitted=self.admitted,
            new_blocks=self.new_blocks.tobytes(),
            new_tokens=self.new_tokens.tobytes(),
            rows=self.rows.tobytes(),
            counts=self.counts.tobytes(),
            sampled=sampled,
            swaps=self.swaps,
            decodes=self.decodes,
            drafting=self.drafting,
            rewinds=self.rewinds.tobytes(),
            masked=masked,
        )

    def _append(self, sequence: Sequence, count: int) -> None:
        assert sequence.row is not None
        self.sequences.append(sequence)
        self.rows.append(sequence.row)
        self.counts.append(count)
