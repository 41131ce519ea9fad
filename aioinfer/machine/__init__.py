"""What this host has: cores, GPUs, a compiler. Read without torch."""
