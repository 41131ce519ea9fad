"""The plan of a server with several models: where each one goes, or why there is no plan."""

from functools import cached_property, partial

from aioinfer.app.model_list import naming
from aioinfer.app.multi_model.placement import Demand, Machine, Placement, place, pool_name, total
from aioinfer.app.multi_model.survey import cache_share, survey_machine, survey_model
from aioinfer.base.progress import Progress
from aioinfer.base.units import gib
from aioinfer.checkpoint.files import expand
from aioinfer.cli.doctor.findings import Finding
from aioinfer.config.server import Config
from aioinfer.loader.find import find_checkpoint, find_weights
from aioinfer.loader.vision import with_vision_fallback
from aioinfer.text.loading import load_tokenizer


class PlanChecks:
    """Call `model` for each model, then `plan`, and then `places`."""

    def __init__(self, config: Config, progress: Progress) -> None:
        self._config = config
        self._progress = progress
        self._demands: list[Demand] = []
        self._placements: list[Placement] = []

    @cached_property
    def _machine(self) -> Machine:
        return survey_machine(self._config)

    def model(self, config: Config) -> Finding:
        with naming(config):
            demand = survey_model(config, self._config, self._machine, self._progress)
            checkpoint = find_checkpoint(config, self._progress)
            load_tokenizer(config, checkpoint.tokenizer_folder, checkpoint.spec.vocab_size)
            if expand(config.model).is_dir():  # for a folder, this only reads headers
                find = partial(find_weights, config, progress=self._progress)
                with_vision_fallback(checkpoint, find)
        self._demands.append(demand)
        return Finding("ok", f"{demand.name} is readable, and can {', '.join(demand.tasks)}.")

    def plan(self) -> Finding:
        if not self._demands:
            return Finding("skipped", "No model is readable.")
        capacity = self._machine.capacity
        self._placements = place(self._demands, self._machine, (), cache_share(self._config))
        wanted = total(each.awake for each in self._placements)
        pools = "; ".join(
            f"{gib(wanted[pool])} of {gib(capacity[pool])} on {pool_name(pool)}"
            for pool in sorted(wanted)
        )
        turns = "On-demand models take turns." if wanted - capacity else "All fit at once."
        return Finding("ok", f"Awake, the models take {pools}. {turns}")

    def places(self) -> list[Finding]:
        return [
            Finding(
                "ok",
                f"{each.demand.name} goes on {each.describe()}.",
                figures={"weight_bytes": each.demand.weights, "kv_cache_bytes": each.cache},
            )
            for each in self._placements
        ]
