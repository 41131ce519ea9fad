"""The request fields that control queueing and caching, which generation and pooling share."""

from typing import Annotated

from msgspec import Meta, Struct

from aioinfer.base.fairness import CLIENT

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
ShortStr = Annotated[str, Meta(max_length=1024)]


class Scheduling(Struct, kw_only=True):
    priority: Int64 | None = None
    service_tier: ShortStr | None = None
    cache_salt: ShortStr | None = None
    request_id: ShortStr | None = None

    def scoped_salt(self) -> str:
        """`cache_salt` with the client's scope, so that no salt reaches another key's cache."""
        return f"{CLIENT.get().cache_scope}:{self.cache_salt or ''}"
