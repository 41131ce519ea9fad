"""Who may call, and who is calling: API keys and TLS."""

import ssl

from aiohttp import hdrs, web
from msgspec.structs import replace

from aioinfer.base.fairness import CLIENT, Client
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError, RequestError
from aioinfer.http.core.keys import Key, KeyEntry, Keyring, digest_of

_RANK_HEADER = "X-data-parallel-rank"


class Clients:
    """Checks a request's API key, and works out which client the request belongs to."""

    def __init__(self, config: Config) -> None:
        """With `--keys-file`, nobody is admitted until the file's keys are put in `keyring`."""
        digests = dict.fromkeys(map(digest_of, config.api_key))
        self.keyring = Keyring()
        self.keyring.replace(KeyEntry(f"key-{n}", digest) for n, digest in enumerate(digests, 1))
        self._has_keys = config.has_keys
        self._has_keys_file = config.keys_file is not None
        self._keys_are_clients = self._has_keys_file or len(digests) > 1
        self._shares_cache = config.share_prefix_cache
        self._ranks = {str(rank): rank for rank in range(config.data_parallel_size)}

    def key_of(self, request: web.Request) -> Key | None:
        """Return the request's API key, if it has a valid one."""
        if not self._has_keys:
            return None
        scheme, _, bearer = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        secrets = bearer if scheme.lower() == "bearer" else None, request.headers.get("X-Api-Key")
        keys = (self.keyring.find(secret.strip()) for secret in secrets if secret is not None)
        return next(filter(None, keys), None)

    def is_authorized(self, key: Key | None) -> bool:
        return key is not None or not self._has_keys

    def identify(self, request: web.Request, key: Key | None) -> Client:
        rank = request.headers.get(_RANK_HEADER)
        if rank is not None and rank not in self._ranks:
            raise RequestError(
                f"`{_RANK_HEADER}` must be from 0 to {len(self._ranks) - 1}, since "
                f"--data-parallel-size is {len(self._ranks)}.",
                _RANK_HEADER,
            )
        client = Client(
            name=request.remote or "",
            data_parallel_rank=None if rank is None else self._ranks[rank],
            is_admin=bool(key and key.entry.admin) if self._has_keys_file else None,
        )
        if key is None:
            return client
        return replace(
            client,
            name=key.id if self._keys_are_clients else client.name,
            key=key.id,
            cache_scope="" if self._shares_cache else key.id,
            weight=key.entry.weight,
            models=key.entry.models,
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
