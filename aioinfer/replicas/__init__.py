"""A replica is an engine and its ranks. Rank 0 supervises them all, and routes requests to them."""
