"""vLLM's paths to the helpers that its examples use."""
