"""systemd's notification protocol. Outside systemd it does nothing."""

import os
import socket
from contextlib import suppress


class Notifier:
    def __init__(self) -> None:
        # Taken out of the environment, so that no rank speaks for the service.
        self._address = os.environ.pop("NOTIFY_SOCKET", "")
        microseconds = os.environ.pop("WATCHDOG_USEC", "")
        watched = os.environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self.watchdog = int(microseconds) / 1e6 if watched and microseconds.isdigit() else None
        """The seconds that systemd allows between two feeds."""
        if self._address.startswith("@"):
            self._address = "\0" + self._address[1:]

    def notify(self, **fields: object) -> None:
        if not (self._address and fields):
            return
        lines = (f"{name}={' '.join(str(value).split())}" for name, value in fields.items())
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            message = "\n".join(lines).encode(errors="replace")
            sender.sendto(message, socket.MSG_DONTWAIT, self._address)
