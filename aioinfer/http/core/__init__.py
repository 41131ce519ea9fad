"""What the HTTP APIs share: bodies, errors, logprobs and event streams."""
