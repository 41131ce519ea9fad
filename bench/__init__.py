"""Benchmarks, run from a checkout as `python -m bench.NAME`. docs/performance.md lists them."""
