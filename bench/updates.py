"""Times a weight update against the first load, and waking up against a cold start.

An update may take twice as long as the weights took to load, and waking from host memory a fifth of
a start. Every figure but the start's is a median, and each wake includes a first token.
"""

import argparse
import json
import re
import shutil
import statistics
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from huggingface_hub import snapshot_download

from aioinfer.config.model import DEFAULT_MODEL
from bench.server import Server, serve

_FILES = ["*.json", "*.safetensors", "*.txt", "*.jinja"]
_FIRST_TOKEN = "/v1/completions", {"prompt": "Hello", "max_tokens": 1}
_TIMED_LOAD = """
import sys, time
from aioinfer.cli.main import main
from aioinfer.runner.startup import Startup

def timed(*operands, load=Startup._load_model):
    began = time.perf_counter()
    model = load(*operands)
    print("Loaded in", time.perf_counter() - began, file=sys.stderr, flush=True)
    return model

Startup._load_model = timed
main()
"""
"""The log rounds to a tenth of a second, which is about all that a small model takes."""


def _seconds(server: Server, *calls: tuple[str, object]) -> float:
    began = time.perf_counter()
    for path, body in calls:
        urllib.request.urlopen(server.target.url + path, json.dumps(body).encode()).close()
    return time.perf_counter() - began


def _measure(model: str, flags: list[str], repeats: int) -> dict[str, float]:
    folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=_FILES)
    with tempfile.TemporaryDirectory() as root:
        shutil.copytree(folder, Path(root, "new"))
        flags = [*flags, "--server-dev-mode", "--weights-root", root]
        with serve(folder, *flags, program=("-c", _TIMED_LOAD)) as server:
            loaded = re.search(r"Loaded in (\S+)", server.log.read_text())
            assert loaded is not None
            times: dict[str, list[float]] = {
                "start": [server.ready_seconds + _seconds(server, _FIRST_TOKEN)],
                "first load": [float(loaded[1])],
            }
            for _ in range(repeats):
                update = _seconds(server, ("/update_weights", {"weight_dir": "new"}))
                times.setdefault("update", []).append(update)
                for level in 1, 2:
                    sleep = _seconds(server, (f"/sleep?level={level}", {}))
                    wake = _seconds(server, ("/wake_up", {}), _FIRST_TOKEN)
                    times.setdefault(f"sleep at level {level}", []).append(sleep)
                    times.setdefault(f"wake from level {level}", []).append(wake)
    return {name: statistics.median(each) for name, each in times.items()}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.updates", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("flags", nargs="*", help="the server's own, after --")
    arguments = parser.parse_args()
    seconds = _measure(arguments.model, arguments.flags, arguments.repeats)
    for name, value in seconds.items():
        print(f"{name:<20}{value:8.3f} s")
    misses = 0
    for name, baseline, limit in ("update", "first load", 2), ("wake from level 1", "start", 0.2):
        ratio = seconds[name] / seconds[baseline]
        misses += ratio > limit
        verdict = "MISSED" if ratio > limit else "met"
        print(f"{name} / {baseline}: {ratio:.3f}, of at most {limit}: {verdict}")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
