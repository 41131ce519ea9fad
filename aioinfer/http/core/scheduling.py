"""The request fields that say how a request is queued and cached, whatever it asks of the model."""

from typing import Annotated

from msgspec import Meta, Struct

from aioinfer.base.fairness import CLIENT

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Short = Annotated[str, Meta(max_length=1024)]


class Scheduling(Struct, kw_only=True):
    priority: Int64 | None = None
    cache_salt: Short | None = None
    request_id: Short | None = None

    def scoped_salt(self) -> str:
        """The salt for the engine. No `cache_salt` reaches the cache of another API key."""
        return f"{CLIENT.get().cache_scope}:{self.cache_salt or ''}"
