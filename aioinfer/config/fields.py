"""How a setting is declared, so that its flag and its help can be generated from it."""

from typing import Annotated

from msgspec import Meta


def flag(group: str, description: str, *, short: str | None = None) -> Meta:
    return Meta(description=description, extra={"group": group, "short": short})


def between(low: int, high: int) -> Meta:
    return Meta(ge=low, le=high)


Count = Annotated[int, between(1, 2**30)]
Seconds = Annotated[float, Meta(gt=0, le=1e6)]
