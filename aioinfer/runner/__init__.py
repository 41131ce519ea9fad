"""One rank's step: row state, KV cache, graphs and sampler."""
