"""Errors whose message is meant for a person: what happened, to what, and what to do about it."""


class AioinferError(Exception):
    """Shown as its message alone, never as a traceback."""


class ConfigError(AioinferError):
    """The flags, the checkpoint or the machine are wrong. Starting again will not help."""


class UnavailableError(AioinferError):
    """Trouble that may pass: a busy port, a GPU that is not ready, a Hub out of reach."""


class FaultError(AioinferError):
    """A rank failed or stopped making progress, which ends the whole group."""


class RequestError(AioinferError):
    """A request that cannot be served. It harms nothing else."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class NotFoundError(RequestError):
    """The request names a model that is not served."""
