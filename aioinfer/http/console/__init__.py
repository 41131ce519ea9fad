"""GET /: a page to try the models and watch the server, assembled from this folder's files."""

import base64
import hashlib
from importlib.resources import files
from string import Template

from aiohttp import web

from aioinfer.http.access import unauthorized
from aioinfer.http.console.feed import HealthFeed
from aioinfer.http.console.offer import Offer, offer_of
from aioinfer.http.core.exchange import Exchange, json_response
from aioinfer.http.routes import Route

# The scripts are concatenated in this order, so each may use what the earlier ones define.
_SCRIPTS = (
    *("dom", "api", "panel", "reply", "attachments", "room", "chat", "pooling", "speech"),
    *("models", "admin", "workbench", "metrics", "keys", "plots", "health", "main"),
)


class Console:
    def __init__(self, root_path: str, feed: HealthFeed) -> None:
        self._gate = feed.gate
        style = _read("style.css")
        script = "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
        self._html = Template(_read("page.html")).substitute(style=style, script=script)
        policy = (
            "default-src 'none'",
            f"script-src {_hash(script)}",
            f"style-src {_hash(style)}",
            "connect-src 'self'",
            "img-src data:",  # the icon, and attached images
            "media-src blob:",  # recordings
            "base-uri 'none'",
            "form-action 'none'",
            "frame-ancestors 'none'",
            "require-trusted-types-for 'script'",  # the browser turns no string into markup
        )
        self._headers = {"Content-Security-Policy": "; ".join(policy), "Cache-Control": "no-cache"}
        without_slash = ("",) if root_path else ()
        self.routes = [
            Route("GET", "/", "", self._page, "nothing", "text/html", aliases=without_slash),
            Route("GET", "/console.json", "", self._offer, "nothing", Offer),
            Route("GET", "/console.events", "", feed.listen, "nothing", "text/event-stream"),
        ]

    async def _page(self, _: Exchange) -> web.Response:
        return web.Response(text=self._html, content_type="text/html", headers=self._headers)

    async def _offer(self, exchange: Exchange) -> web.Response:
        """The key is checked here, since the polls of a public route stay out of the access log."""
        if not exchange.is_authorized:
            raise unauthorized()
        await self._gate.enter()
        return json_response(offer_of(self._gate.catalog))


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
