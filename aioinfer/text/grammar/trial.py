"""Compiles a grammar in a short-lived child under resource limits, to see whether it runs away.

llguidance's own budgets miss some expansions, and a thread of ours could not be stopped.
"""

import re
import resource
import subprocess
import sys

from llguidance import LLMatcher, LLTokenizer

CPU_SECONDS = 2
MEMORY_BYTES = 1 << 30


def survives(grammar: str) -> bool:
    """Blocks. Whether the grammar is valid is left to the real compile."""
    over_bytes = re.sub(r"<\[\d+\]>", "<[256]>", grammar)  # the child has no other special token
    try:
        child = subprocess.run(
            [sys.executable, "-P", __file__],  # by its path, so that it imports nothing of ours
            input=over_bytes.encode(),
            capture_output=True,
            timeout=4 * CPU_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return False
    return child.returncode == 0


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    LLMatcher(LLTokenizer("byte"), sys.stdin.buffer.read().decode(), log_level=0).compute_bitmask()
