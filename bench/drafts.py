"""Times completions, and reads how many drafts a server has tried for them."""

import json
import time
import urllib.request
from typing import Any

import numpy as np
from numpy.typing import NDArray
from prometheus_client.parser import text_string_to_metric_families

from aioinfer.capacity.client import ServerError


def draft_counts(url: str) -> NDArray[np.float64]:
    """The tokens generated so far, the drafts tried, and the drafts accepted."""
    families = text_string_to_metric_families(_fetch(f"{url}/metrics").decode())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    names = "generation", "spec_decode_num_draft", "spec_decode_num_accepted"
    return np.array([values[f"vllm:{name}_tokens_total"] for name in names])


def tokens_per_second(url: str, bodies: list[dict[str, Any]]) -> float:
    """Send the requests one after another. Each is greedy unless it says otherwise."""
    began = time.perf_counter()
    tokens = 0
    for body in bodies:
        data = json.dumps({"temperature": 0} | body).encode()
        tokens += json.loads(_fetch(f"{url}/v1/completions", data))["usage"]["completion_tokens"]
    return tokens / (time.perf_counter() - began)


def _fetch(url: str, data: bytes | None = None) -> bytes:
    try:
        with urllib.request.urlopen(url, data, timeout=600) as reply:
            return bytes(reply.read())
    except OSError as error:
        raise ServerError(f"{url} failed: {error}") from error
