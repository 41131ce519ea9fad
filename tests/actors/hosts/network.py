"""Two hosts on one machine: network namespaces of our own, joined by one cable."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

SECRET = {"AIOINFER_CLUSTER_SECRET": "a secret that is long enough"}
ADDRESSES = "10.77.0.1", "10.77.0.2"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Network:
    def __init__(self, names):
        self._names = names

    def launcher(self, host):
        return ["ip", "netns", "exec", self._names[host]]

    def cut(self):
        """Packets vanish, and neither end is told."""
        for name, other in zip(self._names, ADDRESSES[::-1], strict=True):
            nobody = ["lladdr", "02:00:00:00:00:99", "dev", "cable", "nud", "permanent"]
            ip("-n", name, "neighbour", "replace", other, *nobody)

    def curl(self, host, *arguments):
        command = [*self.launcher(host), "curl", "-sN", "--noproxy", "*", *arguments]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=sys.stderr, text=True)


@contextmanager
def two_hosts():
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    names = [f"aioinfer-{secrets.token_hex(4)}" for _ in ADDRESSES]
    with ExitStack() as undo:
        try:
            for name in names:
                ip("netns", "add", name)
                undo.callback(ip, "netns", "delete", name)
            far_end = ["peer", "name", "cable", "netns", names[1]]
            ip("-n", names[0], "link", "add", "cable", "type", "veth", *far_end)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces are not allowed here: {error.stderr.decode()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for device in "lo", "cable":
                ip("-n", name, "link", "set", device, "up")
        yield Network(names)
