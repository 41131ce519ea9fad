"""GET /openapi.json, generated from the API's structs, and GET /docs, which shows it as a page."""

from collections.abc import Sequence
from functools import cached_property

from aiohttp import web

from aioinfer.app.catalog import Catalog
from aioinfer.http.core.exchange import Exchange, json_response
from aioinfer.http.reference.openapi import Schema, document_of
from aioinfer.http.reference.page import page_of
from aioinfer.http.routes import Route


class Reference:
    def __init__(self, routes: Sequence[Route], root_path: str, catalog: Catalog) -> None:
        self._described = routes
        self._root_path = root_path
        self._catalog = catalog
        self._html = ""
        self._rendered_for: object = None
        self.routes = [
            Route("GET", "/openapi.json", "", self._json, "nothing", "application/json"),
            Route("GET", "/docs", "", self._page, "nothing", "text/html"),
            Route("GET", "/docs/", "", _redirect, "nothing", "text/plain"),
        ]

    async def _json(self, _: Exchange) -> web.Response:
        return json_response(self._document)

    async def _page(self, _: Exchange) -> web.Response:
        catalog = self._catalog
        state = catalog.is_ready and [
            (model.config, model.tasks, model.max_length, bool(model.app and model.app.model))
            for model in catalog.models
        ]
        if state != self._rendered_for:
            self._html = page_of(self._document, self._described, catalog)
            self._rendered_for = state
        headers = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}
        return web.Response(text=self._html, content_type="text/html", headers=headers)

    @cached_property
    def _document(self) -> Schema:
        return document_of(self._described, self._root_path)


async def _redirect(_: Exchange) -> web.Response:
    """The location is relative, since only the browser knows a proxy's prefix."""
    return web.Response(status=308, headers={"Location": "../docs"})
