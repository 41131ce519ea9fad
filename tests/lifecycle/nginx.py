"""A real nginx that serves the shipped configuration, with other ports and paths."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.servers import ROOT, free_port, is_gone, wait_for

CONFIG = (ROOT / "deploy/nginx.conf").read_text()
PROGRAM = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
NOBODY = 65534

# What Debian's own nginx.conf sets around conf.d.
MAIN = """
daemon off;
pid pid;
error_log stderr;
worker_processes 2;
events { worker_connections 768; }
http {
    sendfile on;
    tcp_nopush on;
    gzip on;
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
    include aioinfer.conf;
}
"""


class Nginx:
    def __init__(self, replica_ports, as_root=False):
        if as_root and os.geteuid():
            pytest.skip("not root")
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._replica_ports = replica_ports
        self._folder = Path(tempfile.mkdtemp())  # pytest's folders are closed to other users
        (self._folder / "nginx.conf").write_text(MAIN)
        self._configure()
        user = {}
        if os.geteuid() == 0:
            os.chown(self._folder, NOBODY, NOBODY)
            user = {} if as_root else {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        command = [PROGRAM, "-p", self._folder, "-c", self._folder / "nginx.conf"]
        self._master = psutil.Popen(command, stdin=subprocess.DEVNULL, **user)

    def __enter__(self):
        wait_for(lambda: self._master.poll() is not None or len(self._master.children()) == 2)
        assert self._master.poll() is None, "nginx did not start"
        return self

    def __exit__(self, *_):
        self._master.terminate()
        self._master.wait(30)
        shutil.rmtree(self._folder)

    def reload(self, down=None):
        """Return once the workers that had the old configuration have finished their requests."""
        old = self._master.children()
        self._configure(down)
        self._master.send_signal(signal.SIGHUP)
        wait_for(lambda: all(map(is_gone, old)), what="the old workers to end")

    def _configure(self, down=None):
        changes = {":8000 ": f":{self.port} ", "/var/log/nginx": str(self._folder)}
        for index, port in enumerate(self._replica_ports):
            changes[f":810{index} "] = f":{port} down " if port == down else f":{port} "
        text = CONFIG
        for old, new in changes.items():
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        (self._folder / "aioinfer.conf").write_text(text)
