"""What this host has: cores, GPUs, a compiler. Only device.py imports torch."""
