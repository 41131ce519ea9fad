"""Ports and Unix sockets, taken from real processes and kept across a real exec."""

import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from aioinfer.cli.listeners import bind, listen
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError, UnavailableError

HOLDER = """if True:
    import os, sys
    from aioinfer.cli.listeners import bind
    from aioinfer.config.server import Config
    listener = bind(Config(port=0, uds=os.environ.get("UDS")))
    print(listener.getsockname()[1], flush=True)
    sys.stdin.read()
"""
RESTARTER = """if True:
    import os, sys
    from aioinfer.cli import listeners, process
    from aioinfer.config.server import Config
    taken = listeners.listen(Config(uds=sys.argv[1]))
    if "AGAIN" in os.environ:
        taken.sockets[0].accept()[0].sendall(taken.urls[0].encode())
    else:
        print(flush=True)
        sys.stdin.readline()
        environment = os.environ | taken.environment | {"AGAIN": ""}
        process.reexec(environment, [taken.sockets[0].fileno()])
"""


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own can be too long for a socket
        yield Path(folder, "s")


@contextmanager
def running(code, *arguments, **environment):
    """The code is not on its command line, which leaves room for the arguments in a message."""
    with subprocess.Popen(
        [sys.executable, "-c", "exec(__import__('os').environ['C'])", *arguments],
        env=os.environ | environment | {"C": code},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        try:
            yield process, process.stdout.readline()
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["--api-key", "-s3cret", "s3cret", "--port", "1"], "--api-key *** --port 1"),
        (["\u2013api_key=s3cret", "--max-tokens", "5"], "\u2013api_key=*** --max-tokens 5"),
        (["HF_TOKEN=s3cret run --password --s3cret"], "HF_TOKEN=*** --password ***"),
        (["--proxy", "http://me:s3cret@host/"], "http://***@host/"),
    ],
)
def test_a_busy_port_names_its_holder_without_secrets(arguments, shown):
    with running(HOLDER, *arguments) as (holder, port), pytest.raises(UnavailableError) as caught:
        bind(Config(port=int(port)))
    message = str(caught.value)
    assert f"pid {holder.pid} " in message and shown in message and "s3cret" not in message


def test_a_busy_port_is_found_before_heavy_imports():
    with bind(Config(port=0)) as taken:
        command = ["-X", "importtime", "-m", "aioinfer", "--port", str(taken.getsockname()[1])]
        result = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert result.returncode == 75 and f"pid {os.getpid()} " in result.stderr
    imported = {line.rpartition(" ")[2] for line in result.stderr.splitlines()}
    assert "msgspec" in imported and not imported & {"torch", "numpy", "aiohttp", "transformers"}


@pytest.mark.parametrize(("certificate", "scheme"), [(None, "http"), ("a.pem", "https")])
def test_the_url(certificate, scheme):
    listeners = listen(Config(port=0, ssl_certfile=certificate))
    with listeners.sockets[0] as listener:
        assert listeners.urls == [f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"]


def test_a_live_socket_is_refused_and_a_stale_one_replaced(path):
    with running(HOLDER, "--api-key=s3cret", UDS=str(path)) as (holder, _):
        inode = path.stat().st_ino
        with pytest.raises(UnavailableError, match=rf"pid {holder.pid} .*--api-key=\*\*\*\)"):
            bind(Config(uds=str(path)))
        assert path.stat().st_ino == inode
    assert path.is_socket()
    with bind(Config(uds=str(path))), socket.socket(socket.AF_UNIX) as client:
        client.connect(str(path))


def test_a_socket_with_a_full_backlog_is_live(path):
    with socket.socket(socket.AF_UNIX) as busy, socket.socket(socket.AF_UNIX) as client:
        busy.bind(str(path))
        busy.listen(0)
        client.connect(str(path))
        with pytest.raises(UnavailableError, match="in use"):
            bind(Config(uds=str(path)))


def test_one_of_several_starters_gets_a_stale_socket(path):
    bind(Config(uds=str(path))).close()
    with ThreadPoolExecutor(4) as pool:
        attempts = [pool.submit(bind, Config(uds=str(path))) for _ in range(4)]
    [winner] = [each for each in attempts if not isinstance(each.exception(), UnavailableError)]
    winner.result().close()


@pytest.mark.parametrize("make", [Path.touch, Path.mkdir, lambda path: path.symlink_to("nowhere")])
def test_what_is_not_a_socket_is_left(path, make):
    make(path)
    before = path.lstat()
    with pytest.raises(ConfigError, match="is not a socket"):
        bind(Config(uds=str(path)))
    assert path.lstat() == before


def test_paths_that_cannot_work(path, monkeypatch):
    with pytest.raises(ConfigError, match="No such file or directory"):
        bind(Config(uds=str(path / "s")))
    longest = str(path).ljust(107, "x")
    bind(Config(uds=longest)).close()
    with pytest.raises(ConfigError, match="108 bytes long"):
        bind(Config(uds=longest + "x"))
    monkeypatch.chdir(path.parent)
    with bind(Config(uds="y" * 107)) as listener:
        assert listener.getsockname() == "y" * 107


def test_a_socket_and_its_waiting_client_survive_starting_over(path):
    with running(RESTARTER, str(path)) as (server, _), socket.socket(socket.AF_UNIX) as client:
        client.connect(str(path))
        client.settimeout(60)
        server.stdin.close()
        assert client.recv(200).decode() == f"unix:{path}"
