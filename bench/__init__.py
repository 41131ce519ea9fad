"""Benchmarks, run from a checkout: `python -m bench.load`, `bench.cpu` and `bench.gpu`."""
