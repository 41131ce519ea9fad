"""A leader and a follower on one loop, linked over loopback, with ranks that only answer."""

import asyncio
import os
import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

import msgspec
import pytest

from aioinfer.actors import protocol
from aioinfer.actors.channel import Channel
from aioinfer.actors.hosts.follower import Follower
from aioinfer.app.assembly import App
from aioinfer.base.progress import Progress
from aioinfer.checkpoint.adapter import read_adapter
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError, FaultError, TransportError, UnavailableError
from aioinfer.loader.find import find_checkpoint
from tests.actors.hosts.network import SECRET
from tests.models.lora.making import make_adapter
from tests.servers import free_port


def unforeseen(*_):
    raise KeyError("oops")


@pytest.fixture
def hosts(monkeypatch, tiny):
    """Yields host 0's app, and the task of host 1's follower."""
    devices = [protocol.Opened("H100", True, "nccl", 1 << 30)] * 2

    class Rank:
        def __init__(self, progress, on_report, on_launch):
            self._report = on_report
            self.heartbeat = protocol.Heartbeat
            self.stop = lambda: None

        def send(self, work):
            match work:
                case protocol.Open():
                    self._report(devices[work.parallel.rank])
                case protocol.Connect():
                    hosts.variables = dict(os.environ)
                    self._report(protocol.Failed("", "wrong values", protocol.Heartbeat()))
                case protocol.Call():
                    self._report(protocol.Answer(work.id, msgspec.msgpack.encode(None)))

    @asynccontextmanager
    async def hosts():
        flags = {"pipeline_parallel_size": 2, "nnodes": 2, "master_port": free_port()}
        app = App(Config(model=str(tiny.folder), **flags))
        follower = asyncio.create_task(Follower(Config(node_rank=1, **flags), Progress()).run())
        try:
            async with asyncio.timeout(60):
                yield app, follower
        finally:
            await app.close()
            await asyncio.gather(follower, return_exceptions=True)

    hosts.devices, hosts.files = devices, SimpleNamespace()
    monkeypatch.setattr("aioinfer.actors.worker_group.Rank", Rank)
    monkeypatch.setattr("aioinfer.actors.hosts.follower.LocalFiles", lambda *_: hosts.files)
    for name, value in SECRET.items():
        monkeypatch.setenv(name, value)
    return hosts


async def test_frames_are_not_held_back_on_asyncios_own_loop(hosts, monkeypatch):
    prompt, connection_made = [], Channel.connection_made

    def spy(channel, transport):
        peer = transport.get_extra_info("socket")
        prompt.append(bool(peer.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)))
        connection_made(channel, transport)

    monkeypatch.setattr(Channel, "connection_made", spy)
    async with hosts() as (app, _):
        await app._core.lifecycle.open()
    assert prompt == [True, True]


async def test_an_unforeseen_error_on_host_0_is_no_clean_stop_on_the_others(hosts, monkeypatch):
    monkeypatch.setattr("aioinfer.replicas.core.find_checkpoint", unforeseen)
    async with hosts() as (app, follower):
        with pytest.raises(KeyError):
            await app.start()
    with pytest.raises(FaultError, match="KeyError: 'oops'"):
        await follower


async def test_a_host_with_no_gpu_is_named(hosts):
    hosts.devices[1] = protocol.Opened("CPU", False, "gloo", 1 << 30)
    async with hosts() as (app, follower):
        for ending in app.start(), follower:
            with pytest.raises(ConfigError, match="H100 on host 0 and CPU on host 1"):
                await ending


async def test_nccl_failing_between_hosts_blames_the_network_and_does_not_start_over(hosts):
    async with hosts() as (app, _):
        await app._core.lifecycle.open()
        with pytest.raises(FaultError, match="firewall") as raised:
            await app._core.lifecycle.connect()
    assert not isinstance(raised.value, TransportError)
    assert hosts.variables["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"


async def test_an_adapter_that_another_host_cannot_read_ends_nothing(hosts, tiny, tmp_path):
    make_adapter(tiny, tmp_path)
    hosts.files.adapter = unforeseen
    async with hosts() as (app, follower):
        await app._core.lifecycle.open()
        adapter = read_adapter(tmp_path, find_checkpoint(app.config, Progress()).projections, 16)
        with pytest.raises(ConfigError, match=r"on host 1, .*oops"):
            await app._core.lifecycle.adapters.read_adapter(1, adapter)
        assert app.leader.problem is None and not follower.done()

        hosts.files.adapter = lambda leaders: leaders
        await app._core.lifecycle.adapters.read_adapter(2, adapter)
        cut_short = asyncio.create_task(app._core.lifecycle.adapters.read_adapter(3, adapter))
    with pytest.raises(UnavailableError):
        await asyncio.wait_for(cut_short, 60)
