"""Puts a fault into words: the rank, its phase, NCCL's own reason and the likely cure."""

from collections.abc import Sequence

from aioinfer.actors.hosts.cluster import Cluster
from aioinfer.actors.protocol import Failed
from aioinfer.actors.rank_group import RankGroup
from aioinfer.actors.transport import likely_cause, quote_warnings
from aioinfer.actors.watchdog import UNREACHABLE, Stall, Symptom, Watchdog
from aioinfer.config.server import Config
from aioinfer.errors import (
    AioinferError,
    CheckpointChangedError,
    FaultError,
    TransportError,
    by_name,
)


class Diagnosis:
    def __init__(
        self, config: Config, group: RankGroup, cluster: Cluster, watchdog: Watchdog
    ) -> None:
        self._config = config
        self._group = group
        self._cluster = cluster
        self._watchdog = watchdog
        self.backend = ""
        self.is_probing = False

    def describe(self, stall: Stall) -> str:
        verb = "is" if len(stall.ranks) == 1 else "are"
        symptom: str = stall.symptom
        # A follower's first rank relays for its host, so its silence is the whole host's.
        relays = range(
            self._config.ranks_per_host, self._config.world_size, self._config.ranks_per_host
        )
        if symptom is Symptom.SILENT and any(rank in relays for rank in stall.ranks):
            symptom = UNREACHABLE
        return (
            f"No progress for {stall.seconds:.0f} s: {self._names(stall.ranks)} {verb} "
            f"{symptom} while {self._phases(stall.ranks)}."
        )

    def of_stall(self, stall: Stall, serving: bool) -> AioinferError:
        flag = "--step-timeout" if serving else "--startup-timeout"
        if stall.symptom is not Symptom.WAITING:
            return FaultError(f"{self.describe(stall)} If it is only slow, raise {flag}.")
        return self._of_transfer(self.describe(stall))

    def of_failure(self, rank: int, failed: Failed) -> AioinferError:
        kind = by_name(failed.kind)
        number = self._number(rank)
        if kind is CheckpointChangedError or not issubclass(kind, FaultError):
            return kind(
                f"Rank {number}{self._where([rank])}: {failed.message}"
                if number
                else failed.message
            )
        reason = " ".join(failed.message.split()).rstrip(".")
        message = f"Rank {self._one(rank)} failed while {self._phases([rank])}: {reason}."
        if failed.heartbeat.waiting or self.is_probing:
            return self._of_transfer(message)
        if "out of memory" in reason:
            message += " Lower --gpu-memory-utilization or --max-num-batched-tokens."
        return FaultError(message)

    def of_exit(self, rank: int, ending: str) -> AioinferError:
        message = f"Rank {self._one(rank)} {ending} while {self._phases([rank])}."
        if "SIGKILL" in ending:
            message += " If nobody sent that, look for the kernel's OOM killer in `dmesg`."
        elif "SIGBUS" in ending and self.is_probing:  # how older NCCLs meet a full /dev/shm
            return self._of_transfer(f"{message} It may have run out of shared memory.")
        return FaultError(message)

    def _of_transfer(self, message: str) -> AioinferError:
        if self.backend != "nccl":
            return FaultError(message)
        message += quote_warnings(self._group.logs)
        config = self._config
        # Starting over changes only how the ranks of one host reach each other.
        kind = TransportError if self.is_probing and config.ranks_per_host > 1 else FaultError
        return kind(
            f"{message} {likely_cause(message, config.world_size // config.ranks_per_host)}"
        )

    def _names(self, ranks: Sequence[int]) -> str:
        if len(ranks) == 1:
            return f"rank {self._one(ranks[0])}"
        return f"ranks {', '.join(str(self._number(rank)) for rank in ranks)}{self._where(ranks)}"

    def _one(self, rank: int) -> str:
        pid = self._group.pids.get(rank)
        return f"{self._number(rank)}{f' (pid {pid})' if pid else ''}{self._where([rank])}"

    def _number(self, rank: int) -> int:
        return self._group.place_of(rank).global_rank

    def _where(self, ranks: Sequence[int]) -> str:
        if self._config.nnodes == 1:
            return ""
        hosts = dict.fromkeys(self._number(rank) // self._config.devices_per_host for rank in ranks)
        return f" on {' and '.join(map(self._cluster.name_of, hosts))}"

    def _phases(self, ranks: Sequence[int]) -> str:
        return " or ".join(dict.fromkeys(self._watchdog.heartbeats[rank].phase for rank in ranks))
