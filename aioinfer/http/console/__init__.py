"""GET /: a page to chat with the model and watch the server, assembled from this folder's files."""

import base64
import hashlib
from importlib.resources import files
from string import Template

from aiohttp import web
from msgspec import Struct

from aioinfer.app.assembly import Model, Task
from aioinfer.base.fairness import CLIENT
from aioinfer.http.console.feed import HealthFeed
from aioinfer.http.core.exchange import Exchange, json_response
from aioinfer.http.routes import Route

# The scripts are concatenated in this order, so each may use what the earlier ones define.
_SCRIPTS = ("dom", "api", "reply", "images", "chat", "metrics", "plots", "health", "main")


class Offer(Struct):
    """What the page needs to know about the model, beyond what /v1/models says."""

    models: list[str]
    adapters: list[str]
    tasks: list[Task]
    has_chat_template: bool
    max_length: int
    max_images: int


class Console:
    def __init__(self, root_path: str, feed: HealthFeed) -> None:
        style = _read("style.css")
        script = "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
        self._html = Template(_read("page.html")).substitute(style=style, script=script)
        policy = (
            "default-src 'none'",
            f"script-src {_hash(script)}",
            f"style-src {_hash(style)}",
            "connect-src 'self'",
            "img-src data:",  # the icon, and attached images
            "base-uri 'none'",
            "form-action 'none'",
            "frame-ancestors 'none'",
            "require-trusted-types-for 'script'",  # the browser turns no string into markup
        )
        self._headers = {"Content-Security-Policy": "; ".join(policy), "Cache-Control": "no-cache"}
        without_slash = ("",) if root_path else ()
        self.routes = [
            Route("GET", "/", "", self._page, "nothing", "text/html", aliases=without_slash),
            Route("GET", "/console.json", "", _offer, "model", Offer),
            Route("GET", "/console.events", "", feed.listen, "nothing", "text/event-stream"),
        ]

    async def _page(self, _: Exchange) -> web.Response:
        return web.Response(text=self._html, content_type="text/html", headers=self._headers)


async def _offer(_: Exchange, model: Model) -> web.Response:
    offer = Offer(
        models=list(model.config.model_names),
        adapters=[each.name for each in model.engine.adapters if CLIENT.get().may_use(each.name)],
        tasks=sorted(model.tasks),
        has_chat_template=bool(model.tokenizer.pretrained.chat_template),
        max_length=model.engine.limits.max_length,
        max_images=model.config.max_images if model.chats.has_vision else 0,
    )
    return json_response(offer)


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
