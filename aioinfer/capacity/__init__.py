"""`aioinfer bench`: how many users an OpenAI-compatible server carries within latency limits."""
