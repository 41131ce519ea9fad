"""A served model, put together from its parts, and the checks of its settings."""
