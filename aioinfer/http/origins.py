"""Decides which web pages may call the server. Any page can make a browser send it a request.

CORS only keeps a page from reading the reply, so a request that is not allowed is refused outright.
"""

import asyncio
import re
import socket
from collections.abc import Sequence
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address, ip_address

from aiohttp import hdrs, web

from aioinfer.config.server import Config

_TOKENS = re.compile(r"[\w!#$%&'*+.^`|~, -]*", re.ASCII)
_ORIGIN = re.compile(
    r"(?P<scheme>[a-z-]+)://(?P<authority>(?P<host>[\w.+-]+|\[[\da-f:.]+\])(:\d+)?)", re.ASCII
)
_APP_SCHEMES = ("app", "capacitor", "tauri", "vscode-file", "vscode-webview")
"""Origin schemes of desktop applications that embed a browser. No web page can send them."""
_EXPOSED = (
    "X-Request-Id, Request-Id, Retry-After, X-RateLimit-Limit-Tokens, "
    "X-RateLimit-Remaining-Tokens, X-RateLimit-Reset-Tokens"
)


class Origins:
    def __init__(self, config: Config) -> None:
        self._origins = config.allowed_origins
        self._has_keys = config.has_keys
        self._host = config.host
        self._methods = [method.upper() for method in config.allowed_methods]
        self._headers = [name.lower() for name in (*config.allowed_headers, "content-type")]
        self._credentials = config.allow_credentials

    async def check(self, request: web.Request) -> None:
        """Refuse a request from a foreign page. Only requests without an API key are checked."""
        origin = request.headers.get(hdrs.ORIGIN)
        if origin is not None and not (self._is_allowed(origin) or await self._is_own(request)):
            raise _refusal(origin)

    def preflight(self, request: web.Request) -> web.Response | None:
        """Answer a CORS preflight, which never has an API key.

        Return None for any other request.
        """
        method = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_METHOD)
        if request.method != hdrs.METH_OPTIONS or method is None:
            return None
        if not self._may_read(origin := request.headers.get(hdrs.ORIGIN, "")):
            raise _refusal(origin)
        names = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
        if not (
            _TOKENS.fullmatch(method + names)
            and _allows(self._methods, method)
            and all(_allows(self._headers, name) for name in re.findall(r"[^, ]+", names.lower()))
        ):
            raise web.HTTPForbidden(text="--allowed-methods or --allowed-headers forbids this.")
        allowed = {
            hdrs.ACCESS_CONTROL_ALLOW_METHODS: method,
            hdrs.ACCESS_CONTROL_ALLOW_HEADERS: names,
            hdrs.ACCESS_CONTROL_MAX_AGE: "600",
        }
        return web.Response(headers=allowed)

    def mark(self, request: web.Request, response: web.StreamResponse) -> None:
        """Add the CORS headers to a response."""
        allows_all = "*" in (self._origins or ()) and not self._credentials
        if not allows_all:
            response.headers[hdrs.VARY] = hdrs.ORIGIN
        if self._may_read(origin := request.headers.get(hdrs.ORIGIN, "")):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = "*" if allows_all else origin
            response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = _EXPOSED
            if self._credentials:
                response.headers[hdrs.ACCESS_CONTROL_ALLOW_CREDENTIALS] = "true"

    def _may_read(self, origin: str) -> bool:
        """Whether CORS lets the page read responses. By default, any page may try an API key."""
        if not (origin and origin.isascii() and origin.isprintable()):
            return False
        return self._is_allowed(origin) or (self._has_keys and self._origins is None)

    def _is_allowed(self, origin: str) -> bool:
        if self._origins is not None:
            return _allows(self._origins, origin)
        parts = _ORIGIN.fullmatch(origin)
        return bool(parts and (parts["scheme"] in _APP_SCHEMES or _is_loopback(parts["host"])))

    async def _is_own(self, request: web.Request) -> bool:
        """Whether the page is this server's own, as the console is.

        An `Origin` that matches `Host` is no proof: a foreign page can point its own name at this
        machine (DNS rebinding). No page can do that with an IP address, or past a TLS certificate.
        """
        parts = _ORIGIN.fullmatch(request.headers[hdrs.ORIGIN])
        # A proxy may leave the port out of `Host`.
        if not parts or request.headers.get(hdrs.HOST) not in parts.group("authority", "host"):
            return False
        if request.secure or _address(host := parts["host"]) or _is_loopback(host):
            return True
        return host in await asyncio.to_thread(lambda: self._own_names)

    @cached_property
    def _own_names(self) -> set[str]:
        """This machine's names.

        They are looked up lazily, so that slow DNS cannot delay the start.
        """
        name = socket.gethostname()
        short = name.partition(".")[0]
        return {x.lower() for x in (name, short, f"{short}.local", socket.getfqdn(), self._host)}


def _allows(allowed: Sequence[str], value: str) -> bool:
    return "*" in allowed or value in allowed


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host.strip("[]"))
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.rpartition(".")[2] == "localhost"


def _refusal(origin: str) -> web.HTTPForbidden:
    return web.HTTPForbidden(
        text=f"A web page at {origin[:200]!a} may not call this server. To let it, name it in "
        "--allowed-origins."
    )
