"""The error for one file of a request."""


class MediaError(Exception):
    """The message completes a sentence that starts with "Image 3", and may quote client text."""
