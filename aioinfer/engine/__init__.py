"""Continuous batching: requests in, steps out, tokens back."""
