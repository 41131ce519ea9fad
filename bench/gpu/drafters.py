"""What a step costs one stream with each kind of block drafter. All weights are random.

Random drafters are right only because the requests are so hot that the noise, which a drafter
shares with its target, chooses every token. So this times a step that verifies a whole block, and
works out the speed-up at an acceptance length that trained drafters reach. DFlash2 runs without
its selector, whose few candidates would exclude the noise's choice.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from bench.drafts import draft_counts, tokens_per_second
from bench.gpu.parts import Options
from bench.gpu.serve import fell_back
from bench.report import Row, write_json
from bench.server import serve

_ACCEPTANCE_LENGTH = 4.8  # tokens a step
_MIN_ACCEPTED = 0.8  # of the drafts. With fewer, the drafter or its graphs compute wrongly.
_DRAFTERS: dict[str, dict[str, Any]] = {
    "DFlash": {},
    "DFlash2": {"conv_kernel_size": 2, "conv_group_size": 16},
    "DSpark": {"markov_rank": 256, "sample_from_anchor": False},
}


def run(options: Options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        options.model.save(Path(folder))
        plain = _one_stream(options, "no drafter", folder)
        yield plain
        for name, settings in _DRAFTERS.items():
            drafter = Path(folder, name)
            drafter.mkdir()
            write_json(drafter / "config.json", _config(options, settings))
            row = _one_stream(options, name, folder, "-sc", json.dumps({"model": str(drafter)}))
            if not (row.problem or plain.problem):
                steps = row.figures["ms_per_step"] / plain.figures["ms_per_step"]
                row.figures["speedup_at_4.8"] = _ACCEPTANCE_LENGTH / steps
            yield row


def _config(options: Options, settings: dict[str, Any]) -> dict[str, Any]:
    """The published drafters' shape: five of the target's layers, and five of its states."""
    model = options.model
    depth = 1 if options.toy else 5
    stride = model.num_hidden_layers // depth
    own = {"mask_token_id": 0, "target_layer_ids": [stride * n + 1 for n in range(depth)]}
    if options.toy and "markov_rank" in settings:
        settings = settings | {"markov_rank": 4}
    return asdict(model) | {
        "model_type": "qwen3",
        "num_hidden_layers": depth,
        "head_dim": model.head_dim,
        "block_size": 4 if options.toy else 8,
        "dflash_config": own | settings,
    }


def _one_stream(options: Options, name: str, folder: str, *flags: str) -> Row:
    # Small limits, so that a start compiles and captures little.
    flags += "--max-num-seqs=1", "--max-num-batched-tokens=16", "--load-format=dummy"
    hot = {"prompt": [1] * 8, "temperature": 100, "seed": 0, "ignore_eos": True}
    patience = 0.8 * options.seconds
    with serve(folder, f"--device={options.device}", *flags, patience=patience) as server:
        if warnings := server.fallbacks():
            return fell_back(warnings[0])
        url = server.target.url
        tokens_per_second(url, [hot | {"max_tokens": 16}])
        earlier = draft_counts(url)
        rate = tokens_per_second(url, [hot | {"max_tokens": 32 if options.toy else 1024}])
        tokens, tried, accepted = draft_counts(url) - earlier
    tokens_per_step = float(tokens / (tokens - accepted))
    figures = {"ms_per_step": 1000 * tokens_per_step / rate, "tokens_per_step": tokens_per_step}
    if name in _DRAFTERS and not options.toy and accepted <= _MIN_ACCEPTED * tried:
        return Row(name, figures, f"only {accepted:.0f} of {tried:.0f} drafts were accepted")
    return Row(name, figures)
