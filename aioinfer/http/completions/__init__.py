"""OpenAI's chat and text completions, which share one envelope."""
