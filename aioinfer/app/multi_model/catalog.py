"""The catalog of a server with several models: starts them, and adds, replaces and removes them."""

import asyncio
import logging
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from aioinfer.actors.shared.devices import SharedDevices
from aioinfer.actors.threads import in_daemon
from aioinfer.app.catalog import Catalog, ServedModel
from aioinfer.app.model_list import check_models, defaults_for_new_models, naming
from aioinfer.app.multi_model.arbiter import arbitrate
from aioinfer.app.multi_model.managed import ManagedModel
from aioinfer.app.multi_model.placement import Demand, Machine, Placement, place
from aioinfer.app.multi_model.survey import cache_share, survey_machine, survey_model
from aioinfer.base.bar import avoid_resource_tracker
from aioinfer.base.exclusive import ExclusiveChanges
from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.errors import AioinferError, ConfigError, NotFoundError, UnavailableError
from aioinfer.replicas.health import Health, RankHealth, Status
from aioinfer.replicas.sharing import Sharing

log = logging.getLogger(__name__)

T = TypeVar("T")

ReadFlags = Callable[[Config, Mapping[str, Any]], Config]
"""Applies the flags that an administrator has sent to a model's settings."""


class MultiModel(Catalog):
    """A model's fault is that model's alone. Only the loss of rank 0's device ends the server."""

    def __init__(
        self,
        config: Config,
        models: Sequence[Config],
        read_flags: ReadFlags,
        on_imported: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_imported` is called once the libraries are imported, and before any model exists."""
        avoid_resource_tracker()
        self.config = config
        self.fault = asyncio.Future()
        self.departure = asyncio.Future()
        self._configs = models
        self._read_flags = read_flags
        self._on_imported = on_imported
        self._sharing = Sharing(SharedDevices(config, self.fail))
        self._progress = Progress()
        self._listed: list[ManagedModel] = []
        self._unlisted: list[ManagedModel] = []
        """The models that are loading in order to be listed, or draining since they were."""
        self._is_ready = False
        self._is_closed = False
        self._timer: asyncio.TimerHandle | None = None
        self._changes = ExclusiveChanges()

    @property
    def models(self) -> Sequence[ServedModel]:
        return self._listed

    @property
    def is_ready(self) -> bool:
        return self._is_ready

    @property
    def ticks(self) -> int:
        return super().ticks + self._progress.ticks + len(sys.modules)

    async def start(self) -> None:
        """A resident model that cannot be loaded fails the start, and an on-demand one does not."""
        self._progress.enter("importing torch")
        self._machine: Machine = await self._in_thread(lambda _: survey_machine(self.config))
        self._progress.enter("reading the checkpoints")
        demands = []
        for config in self._configs:
            model = self._new_model(config, None)
            self._listed.append(model)
            try:
                with naming(config):
                    demands.append(await self._survey(config))
            except AioinferError as error:
                if not config.on_demand:
                    raise
                log.warning("%s Its first request will try again.", error)
                model.error = error
                model.is_refusing = True
        placements = place(demands, self._machine, cache_share=cache_share(self.config))
        by_name = {each.demand.name: each for each in placements}
        for model in self._listed:
            model.placement = by_name.get(model.name)
        for placement in placements:
            _log_placement(placement)
        self._sharing.devices.open({device for each in placements for device in each.devices})
        self._on_imported()
        self._progress.enter("loading the models")
        await asyncio.gather(*map(self._load_at_start, self._listed))
        self._is_ready = True

    async def put(self, name: str, flags: Mapping[str, Any]) -> ServedModel:
        return await self._changes.run(partial(self._put, name, flags))

    async def remove(self, name: str) -> None:
        async def change() -> None:
            if (model := self._named(name)) is None:
                raise NotFoundError(
                    f"No model is called {name[:200]!r}.", "model", "model_not_found"
                )
            self._listed.remove(model)
            self._retire(model)
            log.info("Removed the model %r", model.name)

        await self._changes.run(change)

    def health(self, draining: bool = False) -> Health:
        """The server is ready while any resident model is, so that one cannot take out the rest."""
        reports = [model.report() for model in self._listed]
        residents = [x.status for x, m in zip(reports, self._listed, strict=True) if m.is_resident]
        status: Status = "draining" if draining else "ready" if self._is_ready else "starting"
        if self.fault.done() or (residents and {*residents} <= {"failed", "failing"}):
            status = "failing"
        problems = [f"{each.name}: {each.problem}" for each in reports if each.problem]
        healths = [app.health() for app in self.apps]
        phases: dict[int, str] = {}
        for app, health in zip(self.apps, healths, strict=True):
            for device, rank in zip(app.config.devices, health.ranks, strict=True):
                if phases.get(device, "serving") == "serving":
                    phases[device] = rank.phase
        idle = "serving" if self._is_ready else self._progress.phase
        return Health(
            status,
            [RankHealth(*each) for each in sorted(phases.items())] or [RankHealth(0, idle)],
            str(self.fault.result()) if self.fault.done() else next(iter(problems), None),
            sorted({name for health in healths for name in health.fallbacks}),
            restarts=sum(each.restarts for each in reports),
            models=reports,
        )

    def fail(self, error: AioinferError) -> None:
        if not self.fault.done():
            self.fault.set_result(error)

    async def close(self) -> None:
        self._is_closed = True
        self._progress.stop()
        await self._sharing.devices.close()  # first, so that no model waits for its ranks to leave
        await asyncio.gather(*(model.close() for model in (*self._listed, *self._unlisted)))

    def _new_model(self, config: Config, placement: Placement | None) -> ManagedModel:
        return ManagedModel(config, placement, self._sharing, self._plan, self._arbitrate)

    def _named(self, name: str) -> ManagedModel | None:
        return next((model for model in self._listed if name in model.config.model_names), None)

    def _arbitrate(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._is_closed:
            return
        now = time.monotonic()
        next_at = arbitrate([*self._listed, *self._unlisted], self._machine.capacity, now)
        self._unlisted = [model for model in self._unlisted if not _is_gone(model)]
        if next_at < math.inf:
            self._timer = asyncio.get_running_loop().call_later(next_at - now, self._arbitrate)

    async def _load_at_start(self, model: ManagedModel) -> None:
        if not model.config.on_demand:
            with naming(model.config):
                async with model.use(is_patient=True):
                    model.is_resident = True

    async def _put(self, name: str, flags: Mapping[str, Any]) -> ManagedModel:
        """Load, switch, drain. Until the switch, a failure changes nothing."""
        old = self._named(name)
        config = self._config_for(name, flags, old)
        new = self._new_model(config, await self._plan(config, in_place_of=old))
        if old is None and config.on_demand:
            self._check_names(config, None)
            self._listed.append(new)
            return new
        self._unlisted.append(new)
        if old is not None:
            old.successor = new
        try:
            async with new.use(is_patient=True):
                self._check_names(config, old)  # a client may have loaded an adapter meanwhile
                self._switch(old, new)
        except BaseException:
            new.is_retired = True
            raise
        finally:
            if old is not None:
                old.successor = None
            self._arbitrate()
        return new

    def _switch(self, old: ManagedModel | None, new: ManagedModel) -> None:
        self._unlisted.remove(new)
        new.is_resident = not new.config.on_demand
        if old is None:
            self._listed.append(new)
            log.info("Added the model %r", new.name)
        else:
            self._listed[self._listed.index(old)] = new
            old.hand_over_to(new)
            self._retire(old)
            log.info("Replaced the model %r with %r", old.name, new.config.model)

    def _retire(self, model: ManagedModel) -> None:
        model.is_retired = True
        model.is_resident = False
        self._unlisted.append(model)
        self._arbitrate()

    def _config_for(self, name: str, flags: Mapping[str, Any], old: ManagedModel | None) -> Config:
        """A replacement keeps the old model's names and flags, but not its checkpoint's own."""
        before = old.config if old else replace(self.config, model=name)
        names = old.config.model_names if old else (name,)
        config = self._read_flags(replace(before, served_model_name=names), flags)
        if old is None or config.model != before.model:
            defaults = replace(defaults_for_new_models(before), served_model_name=names)
            config = self._read_flags(defaults, flags)
        if config.revision != before.revision:  # anyone can propose a revision on the Hub
            config = replace(config, trust_remote_code=False)
        if name not in config.model_names:
            raise ConfigError(f"`served-model-name` must include {name!r}, which the path names.")
        self._check_names(config, old)
        return config

    def _check_names(self, config: Config, old: ManagedModel | None) -> None:
        others = [model for model in self._listed if model is not old]
        check_models([*(model.config for model in others), config])
        for name in (*config.model_names, *config.adapter_sources):
            if any(name in model.adapters for model in others):
                raise ConfigError(f"An adapter is named {name!r} already.")

    async def _plan(self, config: Config, in_place_of: ManagedModel | None = None) -> Placement:
        demand = await self._survey(config)
        staying = [model for model in (*self._listed, *self._unlisted) if not model.is_retired]
        others = [x.placement for x in staying if x.placement and x is not in_place_of]
        (placement,) = place([demand], self._machine, others, cache_share(self.config))
        _log_placement(placement)
        return placement

    async def _survey(self, config: Config) -> Demand:
        return await self._in_thread(partial(survey_model, config, self.config, self._machine))

    async def _in_thread(self, work: Callable[[Progress], T]) -> T:
        """Run blocking work, and give up after --startup-timeout without progress."""
        timeout = self.config.startup_timeout
        result = in_daemon(partial(work, self._progress))
        try:
            while not result.done():
                ticks = self._progress.ticks, len(sys.modules)
                await asyncio.wait([result], timeout=timeout)
                if not result.done() and ticks == (self._progress.ticks, len(sys.modules)):
                    raise UnavailableError(
                        f"No progress for {timeout:g} s while reading a checkpoint's settings. "
                        "If that is only slow, raise --startup-timeout."
                    )
        finally:
            result.cancel()
        return result.result()


def _is_gone(model: ManagedModel) -> bool:
    is_at_rest = model.state == "unloaded" and model.move is None
    return model.is_retired and is_at_rest and not model.has_held_requests


def _log_placement(placement: Placement) -> None:
    log.info("Placed %r on %s", placement.demand.name, placement.describe())
