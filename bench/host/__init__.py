"""What serving costs the host: its event loop, its ranks' messages and its limits."""
