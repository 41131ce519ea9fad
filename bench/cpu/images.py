"""Times the first token of a question about images, over HTTP and with transformers in process.

The targets: for one image it comes no later than from transformers; asking again about the same
image is 10 times sooner; ten times the images cost at most twelve times the time and memory.
"""

import argparse
import base64
import io
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

from bench import flags
from bench.report import Row, table
from bench.server import Server, post, serve

_PEER = """
import base64, io, json, sys, time, torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
name, images = json.load(sys.stdin)
processor, seconds = AutoProcessor.from_pretrained(name), []
model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}
for image in images:
    began = time.perf_counter()
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    pixels = Image.open(io.BytesIO(base64.b64decode(image)))
    inputs = processor(text=text, images=[pixels], return_tensors="pt").to(model.dtype)
    model.generate(**inputs, max_new_tokens=1)
    seconds.append(time.perf_counter() - began)
json.dump(seconds[1:], sys.stdout)
"""


def _photo(seed: int, size: tuple[int, int]) -> str:
    colours = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), dtype=np.uint8)
    Image.fromarray(colours).resize(size).save(file := io.BytesIO(), "JPEG")
    return base64.b64encode(file.getvalue()).decode()


def _first_token(server: Server, images: Sequence[str], question: str = "What is it?") -> float:
    urls = ({"url": f"data:image/jpeg;base64,{each}"} for each in images)
    parts = [{"type": "image_url", "image_url": url} for url in urls]
    turn = {"role": "user", "content": [*parts, {"type": "text", "text": question}]}
    began = time.perf_counter()
    post(f"{server.target.url}/v1/chat/completions", {"messages": [turn], "max_tokens": 1})
    return time.perf_counter() - began


def _cost(server: Server, images: Sequence[str]) -> tuple[float, float]:
    """Seconds, and megabytes by which the peak passed what the server held before."""
    home = Path(f"/proc/{server.process.pid}")
    (home / "clear_refs").write_text("5")  # the high-water mark starts again
    before = server.peak_resident_bytes()
    return _first_token(server, images), (server.peak_resident_bytes() - before) / 1e6


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 1280x720")
    return int(match[1]), int(match[2])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.images", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--peer", help="a Python that has transformers and torchvision")
    parser.add_argument("--size", type=_size, default=(1280, 320), help="default: 1280x320")
    parser.add_argument("--repeats", type=flags.count, default=3)
    args = parser.parse_args(argv)
    photos = (_photo(seed, args.size) for seed in count())
    images = [next(photos) for _ in range(args.repeats + 1)]

    with serve(args.model) as server:
        _, one_mb = _cost(server, images[:1])
        first = [_first_token(server, [each]) for each in images[1:]]
        again = [_first_token(server, [each], "Which colours?") for each in images[1:]]
    with serve(args.model) as server:  # anew, since an allocator keeps what it once took
        ten, ten_mb = _cost(server, [next(photos) for _ in range(10)])
    one = statistics.median(first)
    rows = [
        Row("one image", {"first_token_s": one, "lowest_s": min(first), "highest_s": max(first)}),
        _ratio("asked again", statistics.median(again), one, 1 / 10),
        _ratio("ten images", ten, one, 12),
        _ratio("ten images' memory", ten_mb, one_mb, 12, "peak_mb"),
    ]
    if args.peer:
        task = json.dumps([args.model, images]).encode()
        theirs = json.loads(subprocess.check_output([args.peer, "-c", _PEER], input=task))
        rows.append(_ratio("against transformers", one, statistics.median(theirs), 1))
    print(table(rows))
    return int(any(row.problem for row in rows))


def _ratio(name: str, value: float, base: float, most: float, unit: str = "first_token_s") -> Row:
    problem = f"the ratio is above {most:g}" if value > most * base else None
    return Row(name, {unit: value, "ratio": value / base}, problem)


if __name__ == "__main__":
    sys.exit(main())
