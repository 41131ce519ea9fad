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
        self._pages: dict[bool, str] = {}  # by whether the model has loaded
        self.routes = [
            Route("GET", "/openapi.json", "", self._json, "nothing", "application/json"),
            Route("GET", "/docs", "", self._page, "nothing", "text/html"),
        ]

    async def _json(self, _: Exchange) -> web.Response:
        return json_response(self._document)

    async def _page(self, _: Exchange) -> web.Response:
        model = self._catalog.only_model
        if (is_loaded := model is not None) not in self._pages:
            self._pages[is_loaded] = page_of(self._document, self._catalog.config, model)
        headers = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}
        return web.Response(text=self._pages[is_loaded], content_type="text/html", headers=headers)

    @cached_property
    def _document(self) -> Schema:
        return document_of(self._described, self._root_path)
