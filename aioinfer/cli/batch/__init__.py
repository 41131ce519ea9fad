"""`aioinfer batch`: runs a file in OpenAI's batch format with no server, and can resume."""

import asyncio
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from itertools import zip_longest

from aioinfer.api.waiting_room import WaitingRoom
from aioinfer.app.guest import guest_app
from aioinfer.base.bar import Bar
from aioinfer.checkpoint.files import expand
from aioinfer.cli import process
from aioinfer.cli.batch.lines import Line, read_lines
from aioinfer.cli.batch.results import Results
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError, FaultError, RequestError, UnavailableError
from aioinfer.http.local import LocalRoutes

log = logging.getLogger(__name__)

_MAX_LOGGED = 20


async def run_batch(config: Config, requests: str, results: str) -> int:
    """Return the exit code."""
    signals = process.StopSignals()
    running = asyncio.create_task(_Batch(config, requests, results).run())
    await signals.wait(running)
    if running.cancel():
        await signals.wait(running)
        raise UnavailableError("Interrupted. Run the same command again to resume.")
    return running.result()


class _Batch:
    def __init__(self, config: Config, requests: str, results: str) -> None:
        self._config = config
        self._requests = expand(requests)
        self._results = expand(results)
        self._failures = 0
        self._ids: list[str] = []
        """The id of every input line, in order."""

    async def run(self) -> int:
        valid_ids = await asyncio.to_thread(self._survey)
        total = len(self._ids)
        with Results(self._results, valid_ids) as results:
            if done := len(results.done):
                log.info("Resuming: %s already has %d of %d results", self._results, done, total)
            if valid_ids - results.done:
                async with guest_app(self._config) as (_, model):
                    process.tune_for_serving()
                    routes = LocalRoutes(model, WaitingRoom(model))
                    await self._answer_all(routes, results, model.engine.limits.max_num_seqs)
            else:
                for line in self._read_again():
                    if line.problem:
                        self._fail(results, line, RequestError(line.problem))
        log.info("%d of %d requests succeeded: %s", total - self._failures, total, self._results)
        return os.EX_DATAERR if self._failures else os.EX_OK

    def _survey(self) -> set[str]:
        """Return the ids of the lines that may succeed."""
        valid_ids = set()
        for line in read_lines(self._requests, self._config):
            self._ids.append(line.id)
            if not line.problem:
                valid_ids.add(line.id)
        if not self._ids:
            raise ConfigError(f"{self._requests} holds no requests.")
        return valid_ids

    def _read_again(self) -> Iterator[Line]:
        for line, id in zip_longest(read_lines(self._requests, self._config), self._ids):
            if line is None or line.id != id:
                raise UnavailableError(
                    f"{self._requests} changed meanwhile. Run the same command again to resume."
                )
            yield line

    async def _answer_all(self, routes: LocalRoutes, results: Results, max_num_seqs: int) -> None:
        async def work(lines: Iterable[Line]) -> None:
            for line in lines:
                await asyncio.sleep(0)  # or a long stretch of done lines would hold up the loop
                if line.problem or line.id not in results.done:
                    await self._settle(routes, results, line)
                    bar.update()

        shared = self._read_again()
        total = len(self._ids)
        bar = Bar(total=total, initial=len(results.done), unit="req", smoothing=0.05)
        # Twice max_num_seqs requests are in flight, so that the batch never waits for tokenizing.
        workers = [asyncio.create_task(work(shared)) for _ in range(2 * max_num_seqs)]
        try:
            with bar:
                await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()

    async def _settle(self, routes: LocalRoutes, results: Results, line: Line) -> None:
        try:
            if line.problem:
                raise RequestError(line.problem)
            body = await routes.post(line.url, line.body)
        except (FaultError, UnavailableError):  # the model has ended
            raise
        except Exception as error:  # even an unforeseen one, or no run would get past this line
            self._fail(results, line, error)
        else:
            results.succeed(line, body)

    def _fail(self, results: Results, line: Line, error: Exception) -> None:
        results.fail(line, error)
        self._failures += 1
        with Bar.external_write_mode(sys.stderr):
            if self._failures <= _MAX_LOGGED:
                log.warning("%s, line %d: %s", self._requests, line.number, error)
            elif self._failures == _MAX_LOGGED + 1:
                log.warning("More lines have failed. %s lists them all.", self._results)
