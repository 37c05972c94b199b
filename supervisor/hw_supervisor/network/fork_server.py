"""Starts the process that forks each operation's egress proxy. See hw_egress/server.py for the other side.

It runs under bwrap, which AppArmor may allow user namespaces where it allows them to nobody else.
"""

import os
import socket
from collections.abc import Sequence
from pathlib import Path

from hw_supervisor import linux
from hw_supervisor.linux.launcher import Launcher

ANSWER_SECONDS = 30
_ISOLATION = (
    *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--new-session", "--as-pid-1"),
    *("--ro-bind", "/", "/", "--proc", "/proc", "--"),
)


class ForkServer:
    def __init__(self, launcher: Launcher, bwrap: Path, argv: Sequence[str], uid: int) -> None:
        self.uid = uid
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(ANSWER_SECONDS)
        here = os.open("/", linux.FOLDER)
        try:
            self._child = launcher.start([str(bwrap), *_ISOLATION, *argv], (theirs.fileno(), 2, 2), here, uid)
        finally:
            theirs.close()
            os.close(here)

    def is_running(self) -> bool:
        return not self._child.wait(0)

    def fork(self, channels: Sequence[socket.socket]) -> None:
        socket.send_fds(self._socket, [b"+"], [channel.fileno() for channel in channels])

    def stop(self) -> None:
        self._socket.close()
        self._child.stop()
        self._child.wait()
