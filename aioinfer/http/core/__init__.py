"""What the APIs share: bodies, options, conversations, errors and event streams."""
