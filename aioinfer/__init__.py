"""An OpenAI-compatible LLM server for bare-metal GPU machines."""

__version__ = "0.1.0"
