"""The HTTP server. Each API is a folder or a file that translates to and from `core/`."""
