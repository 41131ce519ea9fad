"""Plain data that the engine and the ranks share. Nothing here imports torch."""
