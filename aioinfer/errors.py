"""Errors whose message is meant for a person: what happened, to what, and what to do about it."""


class AioinferError(Exception):
    """The base of all errors that are shown as a message alone, never as a traceback."""


class ConfigError(AioinferError):
    """The flags, the checkpoint or the machine are wrong. Starting again will not help."""


class UnsupportedError(Exception):
    """A model that would be computed wrongly. The message continues "X cannot be served: "."""


class UnavailableError(AioinferError):
    """Trouble that may pass: a busy port, a GPU that is not ready, a Hub out of reach."""


class OverloadedError(UnavailableError):
    """The queue is full. The same request may succeed in a moment."""


class FaultError(AioinferError):
    """A rank failed or stopped making progress, which ends the whole group."""


class CheckpointChangedError(FaultError):
    """The checkpoint's files are not those that the server started with. No restart cures that."""


class RequestError(AioinferError):
    """A request that cannot be served. It harms nothing else."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class NotFoundError(RequestError):
    """The request names a model that is not served."""


class NonFiniteError(RequestError):
    """The model computed NaN or infinity for a valid request. HTTP clients get a 500."""

    @classmethod
    def create(cls) -> "NonFiniteError":
        return cls(
            "The model computed values that are not finite (NaN or infinity) for this request. "
            "Its weights or its adapter's are damaged, or overflow with this --dtype.",
            code="non_finite_values",
        )


class ContextLengthError(RequestError):
    """A request is too long. Clients recognise this error by its code or its first words."""

    def __init__(
        self,
        max_length: int,
        excess: str,
        param: str,
        cure: str = "Shorten the prompt or the reply",
    ) -> None:
        super().__init__(
            f"This model's maximum context length is {max_length} tokens, and {excess}. {cure}.",
            param,
            "context_length_exceeded",
        )


class TransportError(FaultError):
    """NCCL failed or hung on its first transfers. Another of its transports may work."""


def typed(error: BaseException) -> AioinferError:
    """Return `error` as one of ours. An unforeseen error becomes a FaultError."""
    if isinstance(error, AioinferError):
        return error
    return FaultError(f"{type(error).__name__}: {error}")


def by_name(name: str) -> type[AioinferError]:
    """Return the class for an error that another process reported by its class name."""
    kinds = (ConfigError, UnavailableError, TransportError, CheckpointChangedError)
    return next((kind for kind in kinds if kind.__name__ == name), FaultError)
