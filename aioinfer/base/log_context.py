"""Which model a log line is about, where one process serves several."""

from contextvars import ContextVar

MODEL_NAME: ContextVar[str] = ContextVar("model_name", default="")
"""A model's tasks and threads set this, and the log's formatter reads it."""
