"""The rank processes, and how they talk."""
