"""The model runner: one rank's persistent batch, KV cache, CUDA graphs, sampler and pooler."""
