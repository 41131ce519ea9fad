"""The routes that RL trainers use, in vLLM's shapes."""
