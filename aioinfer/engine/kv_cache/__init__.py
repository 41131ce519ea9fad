"""The scheduler's side of the KV cache: one pool, a block table for each group, and a manager."""
