"""The `aioinfer` command. It imports little until the port is taken."""

import logging
import os
import sys
from contextlib import suppress
from functools import partial
from typing import NoReturn

from aioinfer.cli import flags, process, usage
from aioinfer.cli.listeners import listen
from aioinfer.cli.logs import configure_logging
from aioinfer.errors import AioinferError
from aioinfer.version import __version__

log = logging.getLogger(__name__)


def main() -> NoReturn:
    process.hold_stop_signals()
    environment = dict(os.environ)
    configure_logging("info", "text")
    try:
        if sys.argv[1:2] == ["bench"]:  # a client, which has none of the server's flags
            from aioinfer.cli.bench import run_bench

            process.exit_now(run_bench(sys.argv[2:]))
        invocation = flags.parse(sys.argv[1:])
        if invocation.command in ("help", "version"):
            text = usage.help_text() if invocation.command == "help" else f"aioinfer {__version__}"
            with suppress(BrokenPipeError):
                print(text)
            process.exit_now(os.EX_OK)
        config = invocation.config
        configure_logging(config.log_level, config.log_format)
        if invocation.command == "doctor":
            from aioinfer.cli.doctor import run_doctor

            process.exit_now(run_doctor(invocation))
        if invocation.command == "tune":
            from aioinfer.cli.tune import run_tune

            _announce(invocation)
            process.exit_now(run_tune(config, invocation.time_limit))
        if invocation.command == "batch" and config.node_rank == 0:
            process.exit_now(_batch(invocation, environment))
        _serve(invocation, environment)
    except AioinferError as error:
        log.error("%s", error)
        process.exit_now(process.exit_code(error))
    except Exception:
        log.exception("Unforeseen error")
        process.exit_now(os.EX_SOFTWARE)
    process.exit_now(os.EX_OK)


def _serve(invocation: flags.Invocation, environment: dict[str, str]) -> None:
    config = invocation.config
    listeners = listen(config) if config.node_rank == 0 else None
    if listeners:
        log.info("Listening on %s", ", ".join(listeners.urls))
    _announce(invocation)

    process.tune_for_start()
    if listeners:
        from aioinfer.cli.serve import serve

        process.run(partial(serve, config, invocation.models, listeners), environment, listeners)
    else:
        from aioinfer.cli.headless import run_headless

        process.run(partial(run_headless, config), environment)


def _batch(invocation: flags.Invocation, environment: dict[str, str]) -> int:
    _announce(invocation)
    process.tune_for_start()
    from aioinfer.cli.batch import run_batch

    return process.run(lambda _: run_batch(invocation.config, *invocation.files), environment)


def _announce(invocation: flags.Invocation) -> None:
    for notice in invocation.notices:
        log.info("%s", notice)
    for warning in invocation.warnings:
        log.warning("%s", warning)
