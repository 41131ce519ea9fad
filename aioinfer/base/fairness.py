"""Who a request is from, and the means to keep one client from taking all of a shared resource."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import partial
from threading import Lock
from typing import Any, TypeVar

from msgspec import Struct

T = TypeVar("T")


class Client(Struct, frozen=True):
    name: str = ""
    """The name that shares are counted under: the API key if there are several, or the address."""
    key: str = ""
    """The id of the client's API key, which is not the secret itself. Keys share the engine."""
    cache_scope: str = ""
    """Added to every cache key, because a cache hit would reveal what another client has sent."""
    data_parallel_rank: int | None = None
    """The replica that the client asked for."""
    weight: float = 1
    """The key's share of a busy engine, relative to the other keys'."""
    is_flex: bool = False
    """The request has `service_tier: "flex"`, and runs only on spare capacity."""
    is_admin: bool | None = None
    """Whether the keys file makes the key an administrator, or None without a keys file."""
    models: tuple[str, ...] | None = None
    """Patterns of the models and adapters that the key may use, or None for all."""

    def may_use(self, *names: str) -> bool:
        """Whether the key may use the model or adapter that is served under these names."""
        if self.models is None:
            return True
        return any(fnmatchcase(name, pattern) for pattern in self.models for name in names)


CLIENT: ContextVar[Client] = ContextVar("client", default=Client())  # noqa: B039 - it is frozen
"""The server sets this in each request's task. All callers of the library are one client."""


class Shares:
    """How much of a limited resource each client holds.

    A lone client may use the whole limit. Others then draw on a reserve of half as much again. The
    reserve is open to all while one client holds over half of the limit, and always to a client
    that holds less than an equal share. A client leaves about a third of it for those who follow.
    """

    def __init__(self, limit: int) -> None:
        self.total = 0
        self._limit = limit
        self._held: Counter[str] = Counter()

    def add(self, client: str, amount: int) -> None:
        """Count `amount` as held by `client`. A negative amount releases it."""
        self.total += amount
        self._held[client] += amount
        if not self._held[client]:
            del self._held[client]

    @contextmanager
    def hold(self, client: str, amount: int = 1) -> Iterator[None]:
        self.add(client, amount)
        try:
            yield
        finally:
            self.add(client, -amount)

    def held_by(self, client: str) -> int:
        return self._held[client]

    def hog(self) -> str | None:
        """The client that holds more than half of the limit, if there is one."""
        return next((name for name, held in self._held.items() if held > self._limit // 2), None)

    def has_room(self, client: str, amount: int = 1, used: int | None = None) -> bool:
        """`used` is the part of the total that counts towards the limit, if not all of it does."""
        used = self.total if used is None else used
        if (excess := used + amount - self._limit) <= 0:
            return True
        others = [held for name, held in self._held.items() if name != client]
        reserve = min(max(others, default=0), used) - self._limit // 2
        held = self._held[client]
        if others and held + amount <= self._limit // (len(others) + 1):
            reserve = max(reserve, self._limit // 2)
        counted = max(0, held - (self.total - used))
        return excess + counted / 2 <= reserve


class FairExecutor(Executor):
    """A thread pool at which clients take turns, so that none waits behind another's backlog."""

    def __init__(self, threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._lock = Lock()
        self._turns: deque[str] = deque()
        self._queues: dict[str, dict[Future[Any], Callable[[], Any]]] = {}

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        client = CLIENT.get().name
        future = Future[T]()
        with self._lock:
            self._threads.submit(self._run_next)
            if client not in self._queues:
                self._queues[client] = {}
                self._turns.append(client)
            self._queues[client][future] = partial(fn, *args, **kwargs)
        future.add_done_callback(partial(self._forget, client))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            queued = [future for queue in self._queues.values() for future in queue]
        if cancel_futures:
            for future in queued:
                future.cancel()
        self._threads.shutdown(wait)

    def _forget(self, client: str, future: Future[Any]) -> None:
        """Free a cancelled job's input at once, or clients that leave could pile up any amount."""
        with self._lock:
            self._queues.get(client, {}).pop(future, None)

    def _take(self) -> tuple[Future[Any], Callable[[], Any]] | None:
        with self._lock:
            while self._turns:
                client = self._turns.popleft()
                if queue := self._queues[client]:
                    self._turns.append(client)
                    future = next(iter(queue))
                    return future, queue.pop(future)
                del self._queues[client]
        return None

    def _run_next(self) -> None:
        if (job := self._take()) is None:
            return
        future, work = job
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
            finally:
                del job, future, work  # an error's traceback holds this frame
