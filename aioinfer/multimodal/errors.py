"""The errors for one file of a request."""


class MediaError(Exception):
    """The message completes a sentence that starts with "Image 3", and may quote client text."""


class TooManyTokensError(Exception):
    """A video's tokens, which are known after its first frame, cannot fit the model's length."""

    def __init__(self, num_tokens: int) -> None:
        self.num_tokens = num_tokens
