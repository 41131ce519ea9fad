"""Compiles a grammar in a child process with resource limits, to see whether it runs away.

llguidance's own limits miss some expansions, and a thread of ours could not be stopped.
"""

import re
import resource
import subprocess
import sys

from llguidance import LLMatcher, LLTokenizer

CPU_SECONDS = 2
MEMORY_BYTES = 1 << 30


def survives(grammar: str) -> bool:
    """Whether the grammar compiles within the limits, be it valid or not. Blocks."""
    # The child's vocabulary is the 256 bytes and one special token.
    over_bytes = re.sub(r"<\[\d+\]>", "<[256]>", grammar)
    try:
        child = subprocess.run(
            # Run the file by its path, so that the child imports nothing of ours.
            [sys.executable, "-P", __file__],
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
