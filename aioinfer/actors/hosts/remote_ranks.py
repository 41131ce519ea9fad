"""A replica's ranks on other hosts, as its leader sees them. With none, no method does any work."""

from array import array
from collections.abc import Callable
from functools import partial

from aioinfer.actors.channel import frame
from aioinfer.actors.hosts import protocol, rendezvous
from aioinfer.actors.hosts.cluster import Cluster, Link
from aioinfer.actors.hosts.placement import hosts_of
from aioinfer.actors.protocol import Connect, Report
from aioinfer.config.server import Config
from aioinfer.errors import FaultError


class RemoteRanks:
    def __init__(
        self,
        config: Config,
        replica: int,
        cluster: Cluster,
        on_report: Callable[[int, Report], None],
        on_exit: Callable[[int, str], None],
    ) -> None:
        self.hosts = hosts_of(config, replica)
        """All of the replica's hosts, the leader's first."""
        self._config = config
        self._cluster = cluster
        self._on_report = on_report
        self._on_exit = on_exit
        self._links: list[Link] = []
        self._epoch = 0
        self._outdated: set[Link] = set()
        """The followers that have yet to confirm a restart, and still speak of their old ranks."""
        for host in self.hosts[1:]:
            cluster.expect(host, partial(self._on_join, config.ranks_of(host)))

    @property
    def interface(self) -> str:
        """The network interface that tensors take."""
        return rendezvous.interface_with(self._links[0].own_address) if self._links else "lo"

    def open_store(self) -> Connect | None:
        """Listen for torch's store at a free port, so that users have to agree on only one."""
        if not self._links:
            return None
        listener = rendezvous.listen(self._config, 0)
        address = self._links[0].own_address, listener.getsockname()[1]
        return Connect(listener.detach(), address)

    def broadcast(self, message: protocol.ToHost) -> None:
        if self._links:
            framed = frame(message)
            for link in self._links:
                link.channel.send(framed)

    def store(self, prompt: int, tokens: "array[int]") -> None:
        if self._links:
            self.broadcast(protocol.Prompt(prompt, tokens.tobytes()))

    def interrupt(self) -> None:
        """Ignore all reports until the followers have confirmed `replace_workers`."""
        self._epoch += 1
        self._outdated = set(self._links)

    def replace_workers(self) -> None:
        self.broadcast(protocol.Restart(self._epoch))

    def _on_join(self, ranks: range, link: Link) -> None:
        link.on_message = partial(self._on_message, link, ranks)
        link.on_lost = self._cluster.fail
        self._links.append(link)

    def _on_message(self, link: Link, ranks: range, message: protocol.FromHost) -> None:
        match message:
            case _ if link in self._outdated:
                if message == protocol.Restart(self._epoch):
                    self._outdated.remove(link)
            case protocol.Relayed() if message.rank in ranks:
                self._on_report(message.rank, message.report)
            case protocol.Lost() if message.rank in ranks:
                self._on_exit(message.rank, message.ending)
            case _:
                self._cluster.fail(FaultError(f"A frame from {link.name} is out of turn."))
