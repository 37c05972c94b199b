"""Tells systemd what state a daemon is in. This is the only module of the spec that opens a socket."""

import contextlib
import os
import socket


def notify(state: str) -> None:
    """Sends a line of sd_notify(3), such as `READY=1`. It does nothing if no service manager is listening."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel, contextlib.suppress(OSError):
            channel.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)
