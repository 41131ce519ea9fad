"""The promises of docs/reliability.md, as checks of how a round of `bench.chaos` ended."""

import os
import re
from collections.abc import Iterator, Sequence
from signal import SIGKILL

from bench.chaos.faults import Fault, Layout
from bench.chaos.traffic import Outcome


def check_exit(
    layout: Layout, faults: Sequence[Fault], host: int, code: int, log: str
) -> Iterator[str]:
    errors = "\n".join(line for line in log.splitlines() if " ERROR " in line)
    own = next((fault for fault in faults if fault.rank == layout.firsts[host]), None)
    stop = next((fault for fault in faults if fault.is_stop), None)
    stopped = os.EX_TEMPFAIL if stop and stop.rank > 0 and stop is not own else os.EX_OK
    blamed = _blames(layout, faults, errors)
    right: list[int] = [os.EX_SOFTWARE]
    if own and own.kind == "kill":
        right = [-own.signal]
    elif own and own.kind == "freeze" and layout.hosts == 1:
        right = [-SIGKILL]
    elif own and own.kind == "freeze":  # the host wakes to find the others gone
        right += [stopped] if stop else []
    elif stop and not blamed:  # beside a fault, a stop may be over before that has shown
        right = [stopped]
    elif not blamed:
        yield f"host {host} does not name what failed, and says: {errors or 'nothing'}"
    if code not in right:
        yield f"host {host} exited with {code}, and not with {' or '.join(map(str, right))}"


def check_requests(
    layout: Layout, faults: Sequence[Fault], struck: float, outcomes: Sequence[Outcome]
) -> Iterator[str]:
    """`faults` ended the server, and `struck` is their time."""
    for outcome in outcomes:
        is_late = outcome.at > struck
        if not _is_allowed(layout, faults if is_late else (), outcome):
            when = f"{'after' if is_late else 'before'} the last fault"
            yield f'{when}, a request ({outcome.kind}) ended as "{outcome.ending}": {outcome.words}'


def _is_allowed(layout: Layout, faults: Sequence[Fault], outcome: Outcome) -> bool:
    words = outcome.words
    match outcome.ending:
        case "right" | "left":
            return True
        case "503" if words.startswith("The server is starting"):
            return True
        case "503" if "shutting down" in words:  # a begun stream must not be refused
            return bool(faults)
        case "503" | "error event":
            return _blames(layout, faults, words) or _hit_rank_0(faults)
        case "not accepted":
            return bool(faults)
        case "cut":
            return _hit_rank_0(faults)
        case "wrong" | "hung":
            return False


def _hit_rank_0(faults: Sequence[Fault]) -> bool:
    """A dead or frozen rank 0 tells its clients nothing, or on waking that hosts are gone."""
    return any(fault.is_fatal and fault.rank == 0 for fault in faults)


def _blames(layout: Layout, faults: Sequence[Fault], words: str) -> bool:
    """If two faults come at once, the log may name either."""
    return any(re.search(_blame(layout, fault), words) for fault in faults if fault.is_fatal)


def _blame(layout: Layout, fault: Fault) -> str:
    rank, host = fault.rank, layout.host_of(fault.rank)
    if fault.kind == "kill":
        if rank in layout.firsts:
            return rf"Lost host {host}\b"
        return rf"Rank {rank} .*was killed by {fault.signal.name}"
    if rank == 0:
        return r"Nothing came from host 0\b"
    return rf"ranks? (\d+, )*{rank}\b.* not answering"
