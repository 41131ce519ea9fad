"""The HTTP APIs: wire structs in, wire structs out."""
