import sys

sys.exit("Name a benchmark, as in `python -m bench.cpu`. docs/performance.md lists them.")
