"""Benchmarks, run from a checkout as `python -m bench.NAME`. docs/performance.md lists them.

cpu/, host/, chaos/ and gpu/ each hold a subject. The modules here are what they share.
"""

from pathlib import Path

ROOT = Path(__file__).parents[1]

# So that a command needs no subject: `python -m bench.peers` runs cpu/peers.py.
__path__ += [str(ROOT / "bench" / subject) for subject in ("cpu", "host", "chaos")]
