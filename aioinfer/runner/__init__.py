"""One rank's step: row state, KV cache, graphs, sampler and pooler."""
