"""Starts the egress proxy, and talks to it. See hw_egress/server.py for the other side."""

import contextlib
import os
import socket
from collections.abc import Sequence

from hw_spec.egress import EgressReport
from hw_spec.errors import InputError
from hw_supervisor import linux
from hw_supervisor.linux.launcher import Launcher

_ANSWER_SECONDS = 30
_REPORT_MAX_BYTES = 1 << 20


class ProxyProcess:
    def __init__(self, launcher: Launcher, argv: Sequence[str], uid: int) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(_ANSWER_SECONDS)
        here = os.open("/", linux.FOLDER)
        try:
            self._child = launcher.start(argv, (theirs.fileno(), 2, 2), here, uid)
        finally:
            theirs.close()
            os.close(here)

    def is_running(self) -> bool:
        return not self._child.wait(0)

    def open(self, listener: socket.socket, policy: bytes) -> socket.socket:
        """Returns the operation's channel once the proxy serves the listener."""
        ours, theirs = socket.socketpair()
        with contextlib.ExitStack() as unless_open:
            unless_open.enter_context(ours).settimeout(_ANSWER_SECONDS)
            with theirs:
                socket.send_fds(self._socket, [b"+"], [listener.fileno(), theirs.fileno()])
            ours.sendall(policy + b"\n")
            if ours.recv(1) != b"\n":
                raise OSError("the egress proxy stopped")
            unless_open.pop_all()
        return ours

    def stop(self) -> None:
        self._socket.close()
        self._child.stop()
        self._child.wait()


def close_channel(channel: socket.socket) -> EgressReport | None:
    """The proxy's report, or None if it gave none that is well-formed."""
    with channel, channel.makefile("rb") as stream, contextlib.suppress(OSError, InputError):
        channel.shutdown(socket.SHUT_WR)
        return EgressReport.from_json(stream.read(_REPORT_MAX_BYTES))
    return None
