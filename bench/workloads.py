"""What to ask of a server. Every request is greedy, ignores EOS and has a fresh random prompt."""

import numpy as np
from msgspec import Struct
from msgspec.structs import replace


class Workload(Struct, frozen=True, kw_only=True):
    requests: int
    concurrency: int
    input_tokens: int
    output_tokens: int
    rate: float | None = None
    """Poisson arrivals a second. None sends a request as soon as there is room for it."""
    vocab_size: int = 256
    """Prompts draw on the ids below this."""
    shared_tokens: int = 0
    """How many tokens at their start are the same in all of one run's prompts."""

    def __str__(self) -> str:
        pace = f" at {self.rate:g} a second" if self.rate else ""
        return (
            f"{self.requests} requests{pace}, {self.concurrency} at once, "
            f"{self.input_tokens} tokens in and {self.output_tokens} out"
        )

    @property
    def counted(self) -> str:
        """Which tokens make its throughput. One token out means that the prompt is the point."""
        return "input" if self.output_tokens == 1 else "output"

    def prompts(self) -> list[list[int]]:
        """Unseeded on purpose: a second run against one server must not hit its prefix cache."""
        shape = (self.requests, self.input_tokens)
        tokens = np.random.default_rng().integers(0, self.vocab_size, shape)
        tokens[:, : self.shared_tokens] = tokens[0, : self.shared_tokens]
        prompts: list[list[int]] = tokens.tolist()
        return prompts

    def warm_up(self) -> "Workload":
        """One short wave with the same shapes."""
        requests = min(self.requests, self.concurrency)
        return replace(self, requests=requests, output_tokens=min(self.output_tokens, 8), rate=None)

    def toy(self) -> "Workload":
        """Enough to run the code, and too little to measure it."""
        return replace(
            self,
            requests=min(self.requests, 8),
            concurrency=min(self.concurrency, 4),
            input_tokens=min(self.input_tokens, 16),
            output_tokens=min(self.output_tokens, 8),
        )


WORKLOADS = {
    "single": Workload(requests=2, concurrency=1, input_tokens=64, output_tokens=96),
    "batch": Workload(requests=16, concurrency=16, input_tokens=64, output_tokens=64),
    "prefill": Workload(requests=2, concurrency=1, input_tokens=1024, output_tokens=1),
    # On a tiny model, this leaves only HTTP, scheduling and text: the work done beside a GPU.
    "streams": Workload(requests=512, concurrency=256, input_tokens=16, output_tokens=128),
}
