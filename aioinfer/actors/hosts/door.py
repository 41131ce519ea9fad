"""Host 0's port while hosts are joining. Whatever else connects is dropped."""

import asyncio
import socket
from collections.abc import Awaitable, Callable

from aioinfer.actors.hosts import handshake
from aioinfer.actors.hosts.meeting import plain

_MOST_WAITING = 64


class Door:
    def __init__(
        self,
        listener: socket.socket,
        secret: bytes,
        on_proven: Callable[[socket.socket, str], Awaitable[None]],
    ) -> None:
        self._listener = listener
        self._secret = secret
        self._on_proven = on_proven
        self._waiting: dict[asyncio.Task[None], None] = {}  # oldest first
        self._accepting = asyncio.create_task(self._accept())
        self.last_refused: str | None = None
        """The address of the last peer that tried a wrong secret."""

    async def close(self) -> None:
        tasks = [self._accepting, *self._waiting]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        self._listener.close()

    async def _accept(self) -> None:
        while True:
            try:
                peer, address = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # the peer has gone already, or descriptors have run out
                await asyncio.sleep(0.05)
                continue
            if len(self._waiting) >= _MOST_WAITING:  # idlers cannot keep a real host out
                next(iter(self._waiting)).cancel()
            task = asyncio.create_task(self._examine(peer, plain(address)))
            self._waiting[task] = None
            task.add_done_callback(self._waiting.pop)
            await asyncio.sleep(0)  # so that it has taken charge of its socket

    async def _examine(self, peer: socket.socket, address: str) -> None:
        with peer:
            try:
                await handshake.admit(peer, self._secret)
            except handshake.WrongSecretError:
                self.last_refused = address
            except OSError:
                pass
            else:
                await self._on_proven(peer.dup(), address)
