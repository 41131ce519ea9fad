"""The routes about the server itself. They answer while it starts and while it drains."""

from aiohttp import web
from msgspec import Struct
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from aioinfer.http.access import unauthorized
from aioinfer.http.core.exchange import Exchange, json_response
from aioinfer.http.gate import Gate
from aioinfer.http.metrics import Metrics
from aioinfer.version import __version__


class Version(Struct):
    version: str


class Load(Struct):
    server_load: int


class Status:
    def __init__(self, gate: Gate, metrics: Metrics) -> None:
        self._gate = gate
        self._metrics = metrics

    async def health(self, exchange: Exchange) -> web.Response:
        """With `?model=`, a server with several models answers for that one."""
        health = self._gate.health_for(exchange.is_authorized)
        is_ready = health.status == "ready"
        name = exchange.http.query.get("model")
        if not (name and self._gate.health().models):
            return json_response(health, 200 if is_ready else 503)
        if not exchange.is_authorized:
            raise unauthorized()
        report = self._gate.catalog.find(name).report()
        assert report is not None
        is_well = report.status not in ("recovering", "failing", "failed")
        return json_response(report, 200 if is_ready and is_well else 503)

    async def live(self, exchange: Exchange) -> web.Response:
        """Always 200, for a supervisor that kills on a failed probe: our deadlines end a hang."""
        return json_response(self._gate.health_for(exchange.is_authorized))

    async def version(self, _: Exchange) -> web.Response:
        return json_response(Version(__version__))

    async def load(self, _: Exchange) -> web.Response:
        return json_response(Load(self._gate.load))

    async def metrics(self, exchange: Exchange) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        body = await self._metrics.render(shows_adapter_names=exchange.is_authorized)
        return web.Response(body=body, headers=headers)
