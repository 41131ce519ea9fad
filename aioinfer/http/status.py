"""The routes that speak of the server itself. They answer while it starts and while it drains."""

from aiohttp import web
from msgspec import Struct
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from aioinfer import __version__
from aioinfer.http.core.exchange import Exchange, json_response
from aioinfer.http.gate import Gate
from aioinfer.http.metrics import Metrics


class Version(Struct):
    version: str


class Load(Struct):
    server_load: int


class Status:
    def __init__(self, gate: Gate, metrics: Metrics) -> None:
        self._gate = gate
        self._metrics = metrics

    async def health(self, _: Exchange) -> web.Response:
        health = self._gate.health()
        return json_response(health, 200 if health.status == "ready" else 503)

    async def version(self, _: Exchange) -> web.Response:
        return json_response(Version(__version__))

    async def load(self, _: Exchange) -> web.Response:
        return json_response(Load(self._gate.load))

    async def metrics(self, _: Exchange) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=self._metrics.render(), headers=headers)
