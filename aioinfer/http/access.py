"""Who may call: API keys, CORS and TLS."""

import hashlib
import hmac
import re
import ssl
from collections.abc import Sequence

from aiohttp import hdrs, web

from aioinfer.config import Config
from aioinfer.errors import ConfigError

_TOKENS = re.compile(r"[\w!#$%&'*+.^`|~, -]*", re.ASCII)
_EXPOSED = "X-Request-Id, Request-Id, Retry-After"


class Keys:
    def __init__(self, keys: Sequence[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def check(self, request: web.Request) -> None:
        """In constant time: digests hide a key's length, and every one is compared."""
        if not self._digests:
            return
        scheme, _, key = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        keys = (key if scheme.lower() == "bearer" else None, request.headers.get("X-Api-Key"))
        offered = [_digest(key.strip()) for key in keys if key is not None]
        matches = [hmac.compare_digest(one, digest) for one in offered for digest in self._digests]
        if not any(matches):
            raise web.HTTPUnauthorized(
                text="Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`.",
                headers={hdrs.WWW_AUTHENTICATE: "Bearer"},
            )


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


class Cors:
    def __init__(self, config: Config) -> None:
        self._origins = ("*",) if config.allowed_origins is None else config.allowed_origins
        self._methods = [method.upper() for method in config.allowed_methods]
        self._headers = [name.lower() for name in (*config.allowed_headers, "content-type")]
        self._credentials = config.allow_credentials

    def preflight(self, request: web.Request) -> web.Response | None:
        """Answer a browser's question, if this is one. It comes without a key."""
        method = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_METHOD)
        if request.method != hdrs.METH_OPTIONS or method is None:
            return None
        names = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
        if not (
            self._origin(request)
            and _TOKENS.fullmatch(method + names)
            and _allows(self._methods, method)
            and all(_allows(self._headers, name) for name in re.findall(r"[^, ]+", names.lower()))
        ):
            raise web.HTTPForbidden(text="CORS does not allow this origin, method or header.")
        allowed = {
            hdrs.ACCESS_CONTROL_ALLOW_METHODS: method,
            hdrs.ACCESS_CONTROL_ALLOW_HEADERS: names,
            hdrs.ACCESS_CONTROL_MAX_AGE: "600",
        }
        return web.Response(headers=allowed)

    def mark(self, request: web.Request, response: web.StreamResponse) -> None:
        everyone = "*" in self._origins and not self._credentials
        if not everyone:
            response.headers[hdrs.VARY] = hdrs.ORIGIN
        if origin := self._origin(request):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = "*" if everyone else origin
            response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = _EXPOSED
            if self._credentials:
                response.headers[hdrs.ACCESS_CONTROL_ALLOW_CREDENTIALS] = "true"

    def _origin(self, request: web.Request) -> str | None:
        origin = request.headers.get(hdrs.ORIGIN, "")
        plain = origin.isascii() and origin.isprintable()
        return origin if origin and plain and _allows(self._origins, origin) else None


def _allows(allowed: Sequence[str], value: str) -> bool:
    return "*" in allowed or value in allowed


def tls_context(config: Config) -> ssl.SSLContext | None:
    if config.ssl_certfile is None:
        if config.ssl_keyfile or config.ssl_ca_certs or config.ssl_cert_reqs or config.ssl_ciphers:
            raise ConfigError("The other --ssl flags need --ssl-certfile.")
        return None
    if config.ssl_cert_reqs and not config.ssl_ca_certs:
        raise ConfigError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients against.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(config.ssl_cert_reqs)
    flags = "--ssl-certfile and --ssl-keyfile (PEM files that match, with no password)"
    try:
        # Without a password, OpenSSL would ask for one on the terminal, and wait.
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password="")
        flags = "--ssl-ca-certs"
        if config.ssl_ca_certs:
            context.load_verify_locations(config.ssl_ca_certs)
        flags = "--ssl-ciphers"
        if config.ssl_ciphers:
            context.set_ciphers(config.ssl_ciphers)
    except OSError as error:
        raise ConfigError(f"TLS cannot be set up: {error}. Check {flags}.") from None
    return context
