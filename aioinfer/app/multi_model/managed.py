"""One model among several: loads, sleeps, wakes and unloads it, and holds its requests meanwhile.

A model never decides for itself. It calls `on_change`, and the arbiter then tells it what to do.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from typing import Literal

from aioinfer.app.assembly import App, Model, Task
from aioinfer.app.catalog import AdapterCard, ServedModel, adapter_cards
from aioinfer.app.multi_model.held_requests import HeldRequests
from aioinfer.app.multi_model.placement import Memory, Placement
from aioinfer.base.log_context import MODEL_NAME
from aioinfer.checkpoint.files import expand
from aioinfer.config.server import Config
from aioinfer.engine.lora import read_state
from aioinfer.errors import (
    AioinferError,
    ConfigError,
    FaultError,
    OverloadedError,
    UnavailableError,
    typed,
)
from aioinfer.replicas.health import Health, ModelHealth, ModelStatus
from aioinfer.replicas.sharing import Sharing
from aioinfer.replicas.updates import LastUpdate
from aioinfer.specs.media import Modality

log = logging.getLogger(__name__)

State = Literal["unloaded", "asleep", "awake"]
Move = Literal["planning", "loading", "waking", "sleeping", "unloading"]

MAX_RETRY_DELAY = 60.0
"""Seconds. A model that has been well for as long has its earlier failures forgiven."""
_MAX_REPEATED_LOADS = 3  # after a rank has failed during a load, and within --max-restarts


class ManagedModel(ServedModel):
    def __init__(
        self,
        config: Config,
        placement: Placement | None,
        sharing: Sharing,
        plan: Callable[[Config], Awaitable[Placement]],
        on_change: Callable[[], None],
    ) -> None:
        """Without a `placement`, the model calls `plan` when it is first needed."""
        self.config = config
        self.app: App | None = None
        self.created = int(time.time())
        self.placement = placement
        self.state: State = "unloaded"
        self.move: Move | None = None
        """What is under way. `state` changes when that has ended."""
        self.is_open = False
        """Whether a new request goes straight to the engine."""
        self.is_resident = False
        """Whether the model is to be awake even if no request waits."""
        self.is_retired = False
        """Whether the model has been removed or replaced, and only finishes its requests."""
        self.successor: ManagedModel | None = None
        """The model that is loading in order to replace this one."""
        self.num_requests = 0
        self.last_used_at = 0.0
        self.awake_since = 0.0
        self.wake_seconds = 0.0
        """How long the last load or wake took."""
        self.error: AioinferError | None = None
        self.is_refusing = False
        """Whether requests fail with `error` until `retry_at`, and are not held."""
        self.retry_at = 0.0
        self.counts: Counter[str] = Counter()
        self._sharing = sharing
        self._plan = plan
        self._on_change = on_change
        self._held = HeldRequests(on_change, ManagedModel._release)
        self._failures_in_a_row = 0
        self._task: asyncio.Task[None] | None = None
        self._max_length = 0
        self._last_update: LastUpdate | None = None
        self._adapters = {
            name: AdapterCard(source, self.created) for name, source in _stored(config).items()
        }

    @property
    def name(self) -> str:
        return self.config.model_names[0]

    @property
    def tasks(self) -> tuple[Task, ...]:
        return self.placement.demand.tasks if self.placement else ()

    @property
    def max_length(self) -> int:
        """Until the model has been loaded once, its cache may prove too small for this length."""
        return self._max_length or (self.placement.demand.max_length if self.placement else 0)

    @property
    def modalities(self) -> frozenset[Modality]:
        if self._model is not None:
            return self._model.chats.modalities
        return self.placement.demand.modalities if self.placement else frozenset()

    @property
    def adapters(self) -> dict[str, AdapterCard]:
        return adapter_cards(self._model) if self._model else self._adapters

    @property
    def memory(self) -> Memory:
        """The memory that the model has, or is moving into."""
        if self.placement is None:
            return Counter()
        if self.move in ("waking", "sleeping"):
            return self.placement.awake | self.placement.asleep
        if self.move == "loading" or self.state == "awake":
            return self.placement.awake
        return self.placement.asleep if self.state == "asleep" else Counter()

    @property
    def wanted_since(self) -> float:
        """When the oldest held request came, or infinity if none is held."""
        return self._held.since

    @property
    def has_held_requests(self) -> bool:
        return self.wanted_since < math.inf

    @property
    def holds_only_flex(self) -> bool:
        """Whether the model is wanted, but only for spare capacity."""
        return self._held.are_all_flex and not self.is_resident

    @property
    def has_faulted(self) -> bool:
        return self.app is not None and self.app.leader.fault.done()

    @property
    def is_recovering(self) -> bool:
        """Whether failed ranks are being replaced. The new ones load even if the model sleeps."""
        return self.app is not None and any(each.recovering_from for each in self.app.states())

    @property
    def is_paused(self) -> bool:
        """Whether an administrator has paused the model, or put it to sleep."""
        is_at_rest = self.state == "awake" and self.move is None  # the arbiter's sleep pauses too
        return is_at_rest and self._model is not None and self._model.control.is_paused

    @property
    def can_unload(self) -> bool:
        """False if loading again would lose updated weights, or adapters that clients loaded."""
        if self._model is None or self.is_retired:
            return True
        sources = {name: card.source for name, card in self.adapters.items()}
        has_same_adapters = bool(self.config.lora_state) or sources == self.config.adapter_sources
        return has_same_adapters and not self._model.control.is_updated

    @asynccontextmanager
    async def use(self, is_patient: bool = False) -> AsyncIterator[Model]:
        """A patient caller waits beyond --on-demand-timeout, and gets a failure's own error."""
        server = self._admit() if self.is_open else await self._wait(is_patient)
        try:
            if server._model is None:  # a fault came just after the request had been let in
                raise server._refusal()
            yield server._model
        finally:
            server._release()

    def report(self) -> ModelHealth:
        health = self.app.health() if self.app else None
        return ModelHealth(
            self.name,
            self._status(health),
            list(self.placement.devices if self.placement else ()),
            (health and health.problem) or (str(self.error) if self.error else None),
            len(self._held),
            **(self.counts + Counter(restarts=health.restarts if health else 0)),
        )

    def _status(self, health: Health | None) -> ModelStatus:
        if self.move in ("planning", "loading"):
            return "loading"
        if self.move == "waking":
            return "waking"
        if self.is_refusing:
            return "failed"
        if health is None or self.move == "unloading":
            return "recovering" if self.is_resident and self.error else "unloaded"
        if health.status == "recovering" or health.status == "failing":
            return health.status
        is_asleep = self.move == "sleeping" or self.state == "asleep" or self.is_paused
        return "sleeping" if is_asleep else "ready"

    # The arbiter's and the catalog's orders.

    def set_open(self, is_open: bool) -> None:
        """Opening lets all held requests in at once, so that a wake always serves them."""
        self.is_open = is_open
        if is_open:
            self._held.admit_all(self._admit)

    def refuse_held_requests(self, error: AioinferError) -> None:
        self._held.refuse_all(error)

    def hand_over_to(self, successor: "ManagedModel") -> None:
        self._held.move_to(successor._held)
        successor.counts += self.counts

    def rouse(self) -> None:
        """Take the next step towards being awake, and not paused."""
        if self.placement is None:
            self._begin("planning", self._find_place)
        elif self.state == "asleep" or self.is_paused:
            self._begin("waking", self._wake)
        else:
            self._begin("loading", self._load)

    def sleep(self) -> None:
        self._begin("sleeping", self._sleep)

    def unload(self) -> None:
        self._begin("unloading", self._unload)

    async def close(self) -> None:
        self.is_open = False
        self.refuse_held_requests(UnavailableError("The server is shutting down."))
        if self._task is not None:
            self._task.cancel()
        await self._close_app()

    # Requests.

    @property
    def _model(self) -> Model | None:
        return self.app.model if self.app else None

    def _admit(self) -> "ManagedModel":
        self.num_requests += 1
        return self

    def _release(self) -> None:
        self.num_requests -= 1
        self.last_used_at = time.monotonic()
        if not self.num_requests:
            self._on_change()

    async def _wait(self, is_patient: bool) -> "ManagedModel":
        """Return the model that has let the request in: this one, or its successor."""
        if self.is_refusing and time.monotonic() < self.retry_at and self.successor is None:
            raise self._refusal()
        timeout = None if is_patient else self.config.on_demand_timeout
        try:
            server = await self._held.wait(timeout)
        except AioinferError as error:
            if is_patient or isinstance(error, OverloadedError):
                raise
            raise self._refusal(error) from None
        if server is None:
            raise UnavailableError(
                f"The model {self.name!r} was not ready within {timeout:g} s "
                f"(--on-demand-timeout). Its status is `{self.report().status}`. Try again."
            )
        return server

    def _refusal(self, error: AioinferError | None = None) -> UnavailableError:
        return UnavailableError(f"The model {self.name!r} is not available. {error or self.error}")

    # Moves.

    def _begin(self, move: Move, work: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            MODEL_NAME.set(self.name)
            try:
                await work()
            except Exception as error:
                if not isinstance(error, AioinferError):
                    log.exception("Unforeseen error while %s", move)
                await self._after_failure(typed(error))
            self.move = None
            self._on_change()

        self.move = move
        self.is_open = False
        # A new context, or the model's tasks would carry the identity of its first client.
        self._task = asyncio.create_task(run(), context=Context())

    async def _find_place(self) -> None:
        self.placement = await self._plan(self.config)

    async def _load(self) -> None:
        assert self.placement is not None
        began = time.monotonic()
        self.app = App(self.placement.config, sharing=self._sharing)
        self.app.leader.fault.add_done_callback(lambda _: self._on_change())
        model = await self.app.start()
        if self._last_update is not None:
            await model.control.restore(self._last_update)
        self._max_length = model.engine.limits.max_length
        self._note_awake(began, "loads")
        log.info("Loaded in %.1f s", self.wake_seconds)

    async def _wake(self) -> None:
        assert self.app is not None and self._model is not None
        began = time.monotonic()
        self.app.allow_restarts(True)
        await self._model.control.wake_up()
        self._note_awake(began, "wakes")
        log.info("Woke in %.2f s", self.wake_seconds)

    async def _sleep(self) -> None:
        assert self.app is not None and self._model is not None
        await self._model.control.sleep(1, "keep")
        self.app.allow_restarts(not self.can_unload)
        self.state = "asleep"
        self.counts["sleeps"] += 1
        log.info("Asleep, with the weights in host memory")

    async def _unload(self) -> None:
        assert self.app is not None
        if self.has_faulted:
            raise self.app.leader.fault.result()
        if self.state == "awake":
            await self.app.save_kv_cache(self.config.shutdown_timeout)
        await self._close_app()
        log.info("Unloaded")

    async def _close_app(self) -> None:
        self._adapters = self.adapters
        if self._model is not None and self._model.control.is_updated:
            self._last_update = self._model.control.last_update
        app = self.app
        self.app = None
        if app is not None:
            self.counts["restarts"] += app.health().restarts
            await app.close()
        self.state = "unloaded"

    def _note_awake(self, began: float, counter: str) -> None:
        self.state = "awake"
        self.error = None
        self.is_refusing = False
        self.counts[counter] += 1
        self.awake_since = self.last_used_at = time.monotonic()
        self.wake_seconds = self.awake_since - began

    async def _after_failure(self, error: AioinferError) -> None:
        """Held requests fail with a load that is not worth repeating. Otherwise they wait on."""
        log.error("%s", error)
        if self.error is None and time.monotonic() - self.awake_since > MAX_RETRY_DELAY:
            self._failures_in_a_row = 0
        repeats = min(self.config.max_restarts, _MAX_REPEATED_LOADS)
        may_pass = type(error) is FaultError and self._failures_in_a_row < repeats
        keeps_app = not (self.can_unload or self.has_faulted)
        is_refusing = keeps_app or (self.move in ("planning", "loading") and not may_pass)
        self.error = error
        self.counts["failures"] += 1
        if not keeps_app:
            await self._close_app()
        elif self._model and self.state == "awake":  # a sleep has failed, and left it paused
            with suppress(AioinferError):
                await self._model.control.wake_up()
        delay = max(2 ** min(self._failures_in_a_row, 8) - 1, 1 if is_refusing else 0)
        self._failures_in_a_row += 1
        self.retry_at = time.monotonic() + min(delay, MAX_RETRY_DELAY)
        self.is_refusing = is_refusing and self.state != "awake"
        if self.is_refusing:
            self.refuse_held_requests(error)


def _stored(config: Config) -> dict[str, str]:
    """The adapters that a load will bring. A bad state file is reported by that load."""
    sources = config.adapter_sources
    if config.lora_state:
        with suppress(ConfigError):
            sources |= read_state(expand(config.lora_state))
    return sources
