"""What serving costs the host, and whether it keeps a GPU busy, measured without one.

The server is real: HTTP, engine, actors and tokenizer. Its GPU is simulated, and takes 15 ms for
every step. Streamed chats of real text and varied lengths arrive as fast as others end. The
server's CPU time is that of all its threads, the kernel's share included, and with eager launches
it includes them too. The exit status is 1 if a target is missed. Run it on a quiet machine.
"""

import argparse
import gc
import random
import sys
import tempfile
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
import uvloop
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray
from tokenizers import Tokenizer

from aioinfer.capacity.client import ServerError
from aioinfer.cli.process import tune_for_start
from aioinfer.config.model import DEFAULT_MODEL
from bench import flags
from bench.host import crowd
from bench.host.simulated_gpu import (
    BLOCK_DRAFTER,
    DRAFT_MODEL,
    STEP_SECONDS,
    SimulatedDrafter,
    Simulation,
)
from bench.models import folder_of
from bench.prose import passages
from bench.report import Row, table, write_json
from bench.server import serve

_SETTLE_SECONDS = 2
_TOKENS_PER_WORD = 2  # more than prose takes


class Scenario(Struct, frozen=True, kw_only=True):
    about: str
    running: int = 256
    waiting: int = 0
    prompt_words: tuple[int, int] = (20, 220)
    reply_tokens: tuple[int, int] = (50, 350)
    launches: int = 0
    step_tokens: int = 2048
    routed: bool = False
    drafter: SimulatedDrafter | None = None
    least: dict[str, float] = {}
    most: dict[str, float] = {}

    def toy(self) -> "Scenario":
        """Return a scenario that is large enough to run the code, but not to measure it."""
        words, waiting = min(self.prompt_words[1], 20), min(self.waiting, 4)
        small = replace(self, running=4, waiting=waiting, prompt_words=(words // 2, words))
        return replace(small, reply_tokens=(4, 12), least={}, most={})

    def chats(self, seconds: float) -> list[crowd.Chat]:
        """Make more prompts than a run needs, so that none is found in the prefix cache."""
        rng, (shortest, longest) = random.Random(0), self.reply_tokens
        per_second = self.running / (STEP_SECONDS * (shortest + longest) / 2)
        count = self.running + self.waiting + int(per_second * (seconds + 15))
        lengths = [rng.randint(shortest, longest) for _ in range(count)]
        if shortest < longest:  # the first are as if part-way through, so that ends are spread out
            lengths[: self.running] = [rng.randint(1, each) for each in lengths[: self.running]]
        prompts = passages([rng.randint(*self.prompt_words) for _ in range(count)])
        return list(map(crowd.Chat.of, prompts, lengths))


# No reply ends, so no prompt is tokenized meanwhile. Large steps get long prompts in sooner.
_DECODING = Scenario(about="", reply_tokens=(2500, 2500), step_tokens=16_384)

SCENARIOS = {
    "steady": Scenario(
        about="256 streams",
        least={"busy_percent": 97},
        most={"cpu_us_per_token": 35, "gap_p99_ms": 30},
    ),
    "eager": Scenario(
        about="256 streams, and 320 launches a step that each let go of the GIL",
        launches=320,
        least={"busy_percent": 95},
    ),
    "many": Scenario(
        about="1,024 streams",
        running=1024,
        step_tokens=4096,
        least={"busy_percent": 95},
        most={"gap_p99_ms": 150},
    ),
    "drafts": Scenario(about="`steady` with a draft model", drafter=DRAFT_MODEL),
    "one": Scenario(about="one stream", running=1),
    "one-drafts": Scenario(about="one stream with a draft model", running=1, drafter=DRAFT_MODEL),
    "blocks": Scenario(about="`steady` with a block drafter", drafter=BLOCK_DRAFTER),
    "one-blocks": Scenario(
        about="one stream with a block drafter", running=1, drafter=BLOCK_DRAFTER
    ),
    "routed": Scenario(about="`steady` on another replica, with rank 0's CPU time", routed=True),
    "routed-many": Scenario(about="likewise `many`", running=1024, step_tokens=4096, routed=True),
    "queued": Scenario(about="256 streams, and 2,000 requests waiting", waiting=2000),
    "short": replace(_DECODING, about="256 streams decode short contexts", prompt_words=(20, 20)),
    "long": replace(_DECODING, about="256 streams decode long contexts", prompt_words=(2400, 2400)),
}
COMPARISONS = [("long", "short"), ("queued", "steady"), ("routed", "steady")]
MIN_GAINS = {
    ("one-drafts", "one"): 1.8,
    ("drafts", "steady"): 0.97,
    ("one-blocks", "one"): 3.3,
    ("blocks", "steady"): 0.97,
}


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    tune_for_start()  # a socket for each stream
    gc.disable()  # a pause here would look like a gap in the server's streams
    model = folder_of(args.model)
    text = Tokenizer.from_file(str(model / "tokenizer.json")).encode(
        passages([20_000])[0], add_special_tokens=False
    )
    if args.toy:
        print("Toy sizes: these figures measure nothing, and are held to no target.")
    rows = []
    for name in args.scenario:
        scenario = SCENARIOS[name].toy() if args.toy else SCENARIOS[name]
        try:
            figures = _measure(name, scenario, model, text.ids, args.seconds)
        except ServerError as error:
            print(error, file=sys.stderr)
            return 1
        rows.append(judge(name, scenario, figures))
        gc.collect()
    growth = _growth({row.name: row.figures["cpu_ms_per_step"] for row in rows})
    gains = _gains({row.name: row.figures["tokens_per_s"] for row in rows}, args.toy)
    print("\n" + "\n\n".join(table(group) for group in (rows, growth, gains) if group))
    if args.output:
        write_json(args.output, {"toy": args.toy, "rows": rows + growth + gains})
    return int(any(row.problem for row in rows + gains))


def judge(name: str, scenario: Scenario, figures: dict[str, float]) -> Row:
    missed = [(key, "least", n) for key, n in scenario.least.items() if figures[key] < n]
    missed += [(key, "most", n) for key, n in scenario.most.items() if figures[key] > n]
    problems = [
        f"{key} is {figures[key]:.1f}, and the target is at {side} {n:g}" for key, side, n in missed
    ]
    return Row(name, figures, "; ".join(problems) or None)


def _measure(
    name: str, scenario: Scenario, model: Path, text: list[int], seconds: float
) -> dict[str, float]:
    chats, running = cycle(scenario.chats(seconds)), scenario.running
    longest = _TOKENS_PER_WORD * scenario.prompt_words[1] + scenario.reply_tokens[1]
    sizes = f"--max-num-seqs={running}", f"--max-num-batched-tokens={scenario.step_tokens}"
    with tempfile.TemporaryDirectory() as folder:
        gpu = Simulation(
            folder=folder,
            cache_tokens=running * longest,
            launches=scenario.launches,
            routed=scenario.routed,
            drafter=scenario.drafter or DRAFT_MODEL,
        )
        options = "--load-format=dummy", *sizes, f"-dp={1 + scenario.routed}"
        drafts = ["--spec-method=ngram"] if scenario.drafter else []  # the drafter is simulated
        with serve(str(model), *options, *drafts, program=gpu.prepare(text)) as server:
            print(f"{name}: {scenario.about}. The server's pid is {server.process.pid}", flush=True)
            streams, settle = running + scenario.waiting, min(_SETTLE_SECONDS, seconds / 2)
            window = uvloop.run(
                crowd.chat(server.target.url, chats, streams, running, settle, seconds)
            )
        return _figures(window, gpu.steps())


def _figures(window: crowd.Window, steps: NDArray[np.void]) -> dict[str, float]:
    steps = steps[(window.began <= steps["end"]) & (steps["end"] <= window.ended)]
    if len(steps) < 2 or not len(window.gaps):
        raise ServerError("Too few steps ran to be measured. Raise --seconds.")
    # From the end of the first step to the end of the last.
    count, tokens = len(steps) - 1, steps["drawn"][1:].sum()
    span, cpu = np.ptp(steps["end"]), np.ptp(steps["cpu"])
    seconds, (p50, p99) = window.ended - window.began, np.percentile(window.gaps, (50, 99))
    figures = {
        "busy_percent": 100 * np.ptp(steps["busy"]) / span,
        "cpu_us_per_token": 1e6 * cpu / tokens,
        "cpu_ms_per_step": 1e3 * cpu / count,
        "gap_p50_ms": 1e3 * p50,
        "gap_p99_ms": 1e3 * p99,
        "tokens_per_s": tokens / span,
        "chunks_per_s": len(window.gaps) / seconds,
        "requests_per_s": window.replies / seconds,
        "mean_context": steps["context"][1:].sum() / tokens,
        "client_cpu_percent": 100 * window.client_cpu_seconds / seconds,
    }
    return {key: float(value) for key, value in figures.items()}


def _growth(cpu_per_step: dict[str, float]) -> list[Row]:
    return [
        Row(f"{more} / {less}", {"cpu_per_step_ratio": cpu_per_step[more] / cpu_per_step[less]})
        for more, less in COMPARISONS
        if more in cpu_per_step and less in cpu_per_step
    ]


def _gains(rates: dict[str, float], toy: bool) -> list[Row]:
    rows = []
    for (faster, plain), least in MIN_GAINS.items():
        if faster in rates and plain in rates:
            ratio = rates[faster] / rates[plain]
            problem = f"the target is at least {least}" if ratio < least and not toy else None
            rows.append(Row(f"{faster} / {plain}", {"tokens_per_s_ratio": ratio}, problem))
    return rows


def _parser() -> argparse.ArgumentParser:
    named = "".join(f"\n  {name:12} {scenario.about}" for name, scenario in SCENARIOS.items())
    parser = argparse.ArgumentParser(
        "python -m bench.host",
        description=__doc__,
        epilog=f"scenarios:{named}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--scenario", nargs="+", choices=SCENARIOS, default=list(SCENARIOS), help="default: all")
    add("--seconds", type=flags.positive, default=10, help="measured in each (default: 10)")
    add("--model", default=DEFAULT_MODEL, help="for its tokenizer (default: %(default)s)")
    add("--toy", action="store_true", help="a few short requests, to see that it runs")
    add("--output", type=flags.output_file, help="also write the figures as JSON")
    return parser
