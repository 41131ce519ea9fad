"""Embeds 1,000 texts of mixed length over HTTP, and with sentence-transformers in process.

The texts have 4 to 200 words, with short ones the most common. aioinfer runs with its default
flags, and gets them as requests of 100, two at a time. The target is to be as fast.
"""

import argparse
import base64
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bench import flags
from bench.prose import passages
from bench.report import Row, table
from bench.server import post, serve

_PEER = """
import json, sys, time
from sentence_transformers import SentenceTransformer
name, texts, repeats = json.load(sys.stdin)
model, seconds = SentenceTransformer(name), []
model.encode(texts[:64])
for _ in range(repeats):
    began = time.perf_counter()
    vectors = model.encode(texts)
    seconds.append(time.perf_counter() - began)
json.dump([seconds, vectors.tolist()], sys.stdout)
"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.embeddings", description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--peer", help="a Python that has sentence-transformers")
    parser.add_argument("--texts", type=flags.count, default=1000)
    parser.add_argument("--repeats", type=flags.count, default=3)
    args = parser.parse_args(argv)
    rng = random.Random(0)
    texts = passages([round(4 * 50 ** rng.random()) for _ in range(args.texts)])

    with serve(args.model) as server:
        _embed(server.target.url, texts[:64])
        seconds = []
        for _ in range(args.repeats):
            began = time.perf_counter()
            vectors = _embed(server.target.url, texts)
            seconds.append(time.perf_counter() - began)
    figures, problem = {"texts_per_s": len(texts) / statistics.median(seconds)}, None
    if args.peer:
        task = json.dumps([args.model, texts, args.repeats]).encode()
        seconds, theirs = json.loads(subprocess.check_output([args.peer, "-c", _PEER], input=task))
        figures["peer_texts_per_s"] = len(texts) / statistics.median(seconds)
        figures["ratio"] = figures["texts_per_s"] / figures["peer_texts_per_s"]
        figures["largest_difference"] = float(np.abs(vectors - np.array(theirs)).max())
        problem = "slower than sentence-transformers" if figures["ratio"] < 1 else None
    print(table([Row("embeddings", figures, problem)]))
    return int(problem is not None)


def _embed(url: str, texts: list[str]) -> "np.typing.NDArray[np.float32]":
    def ask(start: int) -> bytes:
        body = {"input": texts[start : start + 100], "encoding_format": "base64"}
        reply = post(f"{url}/v1/embeddings", body | {"truncate_prompt_tokens": -1})
        return b"".join(base64.b64decode(x["embedding"]) for x in reply["data"])

    with ThreadPoolExecutor(2) as clients:
        joined = b"".join(clients.map(ask, range(0, len(texts), 100)))
    return np.frombuffer(joined, "<f4").reshape(len(texts), -1)


if __name__ == "__main__":
    sys.exit(main())
