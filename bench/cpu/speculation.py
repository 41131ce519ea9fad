"""What drafts gain where a reply copies its prompt, and what they cost where none does.

They come from prompt lookup, or from --drafter, for which there are no targets.

Two servers stand side by side, with and without drafts, and take each workload in turn. Replies
are greedy unless said otherwise, and rates include the prompt's time.
"""

import argparse
import inspect
import json
import statistics
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

from aioinfer.config.model import DEFAULT_MODEL
from bench import flags
from bench.drafts import draft_counts, tokens_per_second
from bench.prose import passages
from bench.report import Row, table
from bench.server import serve

_GAIN, _LOSS = 1.8, 0.97
_TOPICS = ("the sea", "a lost key", "why the sky is blue", "how to bake bread")


def _workloads() -> dict[str, tuple[float, list[dict[str, Any]]]]:
    """Each one's least ratio, and its requests."""
    code = inspect.getsource(textwrap.TextWrapper._split)
    edits = [
        f"Text:\n{passages([120], seed=3)[0]}\n\nThe same text, with its typos corrected:\n",
        f"# Before\n{code}\n# After renaming `text` to `source`\n    def _split(self, source):",
    ]
    stories = [f"Here is a short essay about {topic}.\n\n" for topic in _TOPICS]
    sampled = {"temperature": 0.8, "seed": 1}
    return {
        "copy and edit": (_GAIN, [{"prompt": prompt, "max_tokens": 150} for prompt in edits]),
        "essays, sampled": (_LOSS, [{"prompt": x, "max_tokens": 64, **sampled} for x in stories]),
        "16 essays at once": (_LOSS, [{"prompt": stories, "n": 4, "max_tokens": 48, **sampled}]),
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.speculation", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--drafter", help="a drafter with a checkpoint of its own")
    parser.add_argument("--repeats", type=flags.count, default=3)
    args = parser.parse_args(argv)
    common, rows = (args.model, "--no-enable-prefix-caching"), []
    how = json.dumps({"model": args.drafter} if args.drafter else {"method": "ngram"})
    with serve(*common) as plain, serve(*common, "-sc", how) as drafting:
        for name, (least, bodies) in _workloads().items():
            earlier = draft_counts(drafting.target.url)
            rates = [
                tokens_per_second(x.target.url, bodies) for x in [plain, drafting] * args.repeats
            ]
            before, after = statistics.median(rates[::2]), statistics.median(rates[1::2])
            figures = {"plain_tokens_per_s": before, "tokens_per_s": after, "ratio": after / before}
            tokens, tried, right = draft_counts(drafting.target.url) - earlier
            figures["tokens_per_pass"] = tokens / (tokens - right)
            figures |= {"accepted_percent": 100 * right / tried} if right else {}
            is_missed = after < least * before and not args.drafter
            problem = f"the target is {least}" if is_missed else None
            rows.append(Row(name, figures, problem))
    print(table(rows))
    return int(any(row.problem for row in rows))


if __name__ == "__main__":
    sys.exit(main())
