"""Flags to config, and commands. Alone touches signals, systemd, gc, exec and exit."""
