"""Real models on this machine's CPU, against transformers, vLLM and llama.cpp."""
