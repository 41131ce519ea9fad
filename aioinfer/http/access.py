"""Who may call, and who is calling: API keys and TLS."""

import hashlib
import hmac
import ssl

from aiohttp import hdrs, web

from aioinfer.base.fairness import CLIENT, Client
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError, RequestError

_RANK_HEADER = "X-data-parallel-rank"


class Clients:
    """Checks a request's API key, and works out which client the request belongs to."""

    def __init__(self, config: Config) -> None:
        self._digests = [*dict.fromkeys(map(_digest, config.api_key))]
        self._shares_cache = config.share_prefix_cache
        self._ranks = {str(rank): rank for rank in range(config.data_parallel_size)}

    def key_of(self, request: web.Request) -> str:
        """Return a label for the request's API key, or "" if it has no valid key.

        The check takes constant time: digests hide a key's length, and every digest is compared.
        """
        if not self._digests:
            return ""
        scheme, _, key = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        keys = (key if scheme.lower() == "bearer" else None, request.headers.get("X-Api-Key"))
        offered = [_digest(each.strip()) for each in keys if each is not None]
        matches = [
            number
            for offered_digest in offered
            for number, digest in enumerate(self._digests, 1)
            if hmac.compare_digest(offered_digest, digest)
        ]
        return f"key {matches[0]}" if matches else ""

    def is_authorized(self, key: str) -> bool:
        return bool(key) or not self._digests

    def identify(self, request: web.Request, key: str) -> Client:
        rank = request.headers.get(_RANK_HEADER)
        if rank is not None and rank not in self._ranks:
            raise RequestError(
                f"`{_RANK_HEADER}` must be from 0 to {len(self._ranks) - 1}, since "
                f"--data-parallel-size is {len(self._ranks)}.",
                _RANK_HEADER,
            )
        return Client(
            name=key if key and len(self._digests) > 1 else request.remote or "",
            key=key,
            cache_scope="" if self._shares_cache else key,
            data_parallel_rank=None if rank is None else self._ranks[rank],
        )


def unauthorized() -> web.HTTPUnauthorized:
    return web.HTTPUnauthorized(
        text="Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`.",
        headers={hdrs.WWW_AUTHENTICATE: "Bearer"},
    )


def require_admin(
    has_flag: bool, flag: str, refusal: type[web.HTTPClientError] = web.HTTPNotFound
) -> None:
    """Guard an administrative route. Its handler calls this before it does anything else.

    With a keys file, the route is open to administrators and to nobody else. Without one, the route
    is open to every client if the server has `flag`, and otherwise raises `refusal`.
    """
    is_admin = CLIENT.get().is_admin
    if is_admin is False:
        raise web.HTTPForbidden(text="This route needs a key with `admin: true` in the keys file.")
    if is_admin is None and not has_flag:
        raise refusal(
            text=f"This route is off. Start the server with {flag}, or with a --keys-file that has "
            "an administrator."
        )


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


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
