"""Both ends of a link prove that they know the secret, without sending it, before any frame.

Until then only a fixed number of bytes is read, and none is parsed.
"""

import asyncio
import hmac
import os
import secrets
import socket

from aioinfer.errors import ConfigError

VARIABLE = "AIOINFER_CLUSTER_SECRET"
TIMEOUT = 5  # seconds

_MIN_SECRET_LENGTH = 16
_GREETING = b"aioinfer link 1\n"
_SIZE = 32  # bytes in a nonce, and in a proof
_REFUSAL = bytes(_SIZE)


class WrongSecretError(ConnectionError):
    pass


def read_secret() -> bytes:
    secret = os.fsencode(os.environ.get(VARIABLE, "").strip())
    if len(secret) < _MIN_SECRET_LENGTH:
        raise ConfigError(
            f"Several hosts need {VARIABLE}, with {_MIN_SECRET_LENGTH} characters or more and the "
            "same on each. `openssl rand -hex 32` makes one."
        )
    return secret


async def admit(peer: socket.socket, secret: bytes) -> None:
    """The listening side. The peer proves the secret first, so a stranger learns nothing."""
    send = asyncio.get_running_loop().sock_sendall
    async with asyncio.timeout(TIMEOUT):
        await send(peer, _GREETING + (ours := secrets.token_bytes(_SIZE)))
        nonces = ours + await _receive(peer, _SIZE)
        if not hmac.compare_digest(await _receive(peer, _SIZE), _proof(secret, b"join", nonces)):
            await send(peer, _REFUSAL)
            raise WrongSecretError
        await send(peer, _proof(secret, b"lead", nonces))


async def join(peer: socket.socket, secret: bytes) -> None:
    async with asyncio.timeout(TIMEOUT):
        if await _receive(peer, len(_GREETING)) != _GREETING:
            raise ConnectionError("another program answers there")
        ours = secrets.token_bytes(_SIZE)
        nonces = await _receive(peer, _SIZE) + ours
        await asyncio.get_running_loop().sock_sendall(peer, ours + _proof(secret, b"join", nonces))
        if not hmac.compare_digest(await _receive(peer, _SIZE), _proof(secret, b"lead", nonces)):
            raise WrongSecretError


def _proof(secret: bytes, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, role + nonces, "sha256")


async def _receive(peer: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(peer, size - len(data))):
            raise ConnectionError("the connection was closed")
        data += more
    return data
