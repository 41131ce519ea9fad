"""Hosts on one machine: network namespaces of our own, each with a cable to one switch."""

import ctypes
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.lifecycle.faults import inject

SECRET = {"AIOINFER_CLUSTER_SECRET": "a secret that is long enough"}

_ENTER = """
    import ctypes
    with open(os.environ["TESTS_NAMESPACE"]) as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
"""


def address_of(host):
    return f"10.77.0.{host + 1}"


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Network:
    def __init__(self, switch, names, folder):
        self._switch = switch
        self._files = [f"/run/netns/{name}" for name in names]
        self._entering = inject(folder, _ENTER)

    def environment(self, host):
        """Variables that put a server, and every process that it starts, on this host."""
        return SECRET | self._entering | {"TESTS_NAMESPACE": self._files[host]}

    @contextmanager
    def client_on(self, host):
        """Move this thread, and the threads that it starts. Start a server before you do."""
        with (
            Path("/proc/thread-self/ns/net").open() as home,
            Path(self._files[host]).open() as away,
        ):
            assert ctypes.CDLL(None).setns(away.fileno(), 0) == 0
            try:
                yield
            finally:
                assert ctypes.CDLL(None).setns(home.fileno(), 0) == 0

    def cut(self, host):
        """Packets vanish, and neither end is told."""
        ip("-n", self._switch, "link", "set", f"port{host}", "nomaster")

    def mend(self, host):
        ip("-n", self._switch, "link", "set", f"port{host}", "master", "switch", "up")


@contextmanager
def network_of(hosts, folder):
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    switch, *names = (f"aioinfer-{secrets.token_hex(4)}" for _ in range(hosts + 1))
    with ExitStack() as undo:
        try:
            for name in switch, *names:
                ip("netns", "add", name)
                undo.callback(ip, "netns", "delete", name)
            ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces are not allowed here: {error.stderr.decode()}")
        network = Network(switch, names, folder)
        for host, name in enumerate(names):
            far_end = ["peer", "name", f"port{host}", "netns", switch]
            ip("-n", name, "link", "add", "cable", "type", "veth", *far_end)
            ip("-n", name, "address", "add", f"{address_of(host)}/24", "dev", "cable")
            for device in "lo", "cable":
                ip("-n", name, "link", "set", device, "up")
            network.mend(host)
        yield network
