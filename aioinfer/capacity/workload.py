"""What a simulated user says: conversations that grow by one message and one reply a turn."""

import random

from msgspec import Struct
from msgspec.structs import replace

from aioinfer.errors import ConfigError

Message = dict[str, str]

# Each of these words is one token in the common tokenizers, so sizes need no tokenizer.
_WORDS = """
    time year people way day man thing life child world school state family student group country
    problem hand part place case week company system program question work number night point home
    water room mother area money story fact month book eye job word business side kind head house
    service friend father power hour game line end member law car city name team minute idea body
    back face level office door health person art war history party result change morning reason
""".split()  # noqa: SIM905
_INSTRUCTION = "Write a long story with these words:"
_TEMPLATE_TOKENS_PER_TURN = 32
_USABLE_CONTEXT = 0.9  # a reply may take more tokens when it is sent back as text


class Workload(Struct, frozen=True, kw_only=True):
    system_tokens: int
    """The length of the system prompt, which all users share."""
    input_tokens: int
    output_tokens: int
    turns: int
    """The turns after which a user starts a new conversation."""
    think_time: float
    """The mean seconds between a reply's end and the next message."""

    def __str__(self) -> str:
        return (
            f"conversations of {self.turns} turns after a shared system prompt of "
            f"{self.system_tokens} tokens, with {self.input_tokens} tokens in and "
            f"{self.output_tokens} out for each turn, and {self.think_time:g} s between turns"
        )

    def within(self, max_model_len: int) -> "Workload":
        """Return this workload with no more turns than the model's context holds."""
        per_turn = self.input_tokens + self.output_tokens + _TEMPLATE_TOKENS_PER_TURN
        fitting = (int(max_model_len * _USABLE_CONTEXT) - self.system_tokens) // per_turn
        if fitting < 1:
            raise ConfigError(
                f"The model's context of {max_model_len} tokens is too short for one turn, which "
                f"takes about {self.system_tokens + per_turn}. Lower --system-tokens, "
                "--input-tokens or --output-tokens."
            )
        return replace(self, turns=min(self.turns, fitting))


WORKLOADS = {
    "chat": Workload(
        system_tokens=200, input_tokens=100, output_tokens=250, turns=5, think_time=10
    ),
    "agent": Workload(
        system_tokens=4000, input_tokens=1000, output_tokens=200, turns=40, think_time=2
    ),
}


def filler(tokens: int) -> str:
    """Unseeded text, so that a second run does not hit the prefix cache of the first."""
    return " ".join(random.choices(_WORDS, k=tokens))


class Conversation:
    """One user's history. A user joins at a random turn, as in a crowd that has long been there."""

    def __init__(self, workload: Workload, system_prompt: str) -> None:
        self._workload = workload
        self._opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._history: list[Message] = []
        self._question = self._new_question()
        for _ in range(random.randrange(workload.turns)):
            self.add_reply(filler(workload.output_tokens))

    @property
    def messages(self) -> list[Message]:
        """The next turn's request."""
        return [*self._opening, *self._history, self._question]

    @property
    def past_messages(self) -> list[Message]:
        """A request that puts the history in the server's cache, and not the next question."""
        return [*self._opening, *self._history, {"role": "user", "content": "Go on."}]

    def add_reply(self, content: str) -> None:
        # A model that only thought has no content, and templates may refuse an empty turn.
        answer = content or filler(self._workload.output_tokens)
        self._history += self._question, {"role": "assistant", "content": answer}
        if len(self._history) == 2 * self._workload.turns:
            self._history.clear()
        self._question = self._new_question()

    def _new_question(self) -> Message:
        words = max(1, self._workload.input_tokens - len(_INSTRUCTION.split()))
        return {"role": "user", "content": f"{_INSTRUCTION} {filler(words)}"}
