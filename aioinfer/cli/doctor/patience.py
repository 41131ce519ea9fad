"""Runs a check so that neither its hanging nor its failing ends the examination."""

import faulthandler
import logging
import sys
import threading
import time
from collections.abc import Callable

from aioinfer.base.progress import Progress
from aioinfer.cli.doctor.findings import Finding, Status
from aioinfer.errors import AioinferError

log = logging.getLogger(__name__)

_GIL_SECONDS = 120


def run_check(
    check: Callable[[], Finding], progress: Progress, timeout: float, on_error: Status
) -> Finding:
    """Give up after `timeout` seconds without progress, leaving a thread that no exit waits for."""
    found: list[Finding] = []

    def run() -> None:
        try:
            found.append(check())
        except AioinferError as error:
            found.append(Finding.of_error(error, on_error))
        except Exception as error:
            log.exception("Unforeseen error in a check")
            detail = f"The check itself failed: {type(error).__name__}: {error}"
            found.append(Finding(on_error, detail, "Report this, with the traceback."))

    thread = threading.Thread(target=run, name="check", daemon=True)
    thread.start()
    ticks = -1
    since = 0.0
    while not found:
        # If something holds the GIL for good, a thread in C prints every stack and exits with 1.
        faulthandler.dump_traceback_later(_GIL_SECONDS, exit=True)
        if (now := progress.ticks + len(sys.modules)) != ticks:  # an import is progress too
            ticks = now
            since = time.monotonic()
        elif time.monotonic() - since > timeout:
            detail = f"The check made no progress for {timeout:g} s."
            return Finding(on_error, detail, "If it is only slow, raise --startup-timeout.")
        thread.join(0.1)
    return found[0]
