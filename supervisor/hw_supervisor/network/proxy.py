"""One operation's egress proxy and its dialer: their start, the check of their walls, the report, and their end."""

import contextlib
import json
import os
import signal
import socket
import struct
import threading
from collections.abc import Mapping
from typing import Any, Protocol

from hw_spec.credentials import CredentialUse
from hw_spec.egress import EgressReport
from hw_spec.errors import InputError
from hw_spec.text import quoted
from hw_spec.wire import WireModel
from hw_supervisor import linux
from hw_supervisor.network.fork_server import ANSWER_SECONDS, ForkServer
from hw_supervisor.network.order import DIALER, PROXY

_REPORT_MAX_BYTES = 1 << 20
_DYING_SECONDS = 3
_CREDENTIALS = struct.Struct("iII")


class ProxyCgroup(Protocol):
    def admit(self, pid: int) -> None:
        """Moves the process in, and raises OSError unless the kernel then lists it there."""

    def release(self) -> None: ...


class ProxyReport(WireModel):
    egress: EgressReport
    credentials: list[CredentialUse]


class Proxy:
    """Call `release` afterwards, also if a step raises."""

    def __init__(self, cgroup: ProxyCgroup) -> None:
        self._cgroup: ProxyCgroup | None = cgroup
        self._channels: dict[str, socket.socket] = {}
        self._pidfds: list[int] = []
        #: A reload writes to the channels from another thread.
        self._mutex = threading.Lock()

    def start(self, server: ForkServer, plans: Mapping[str, Any]) -> None:
        """Returns while the two are still confining themselves."""
        with contextlib.ExitStack() as stack:
            theirs = []
            for role in (DIALER, PROXY):
                self._channels[role], other = socket.socketpair()
                theirs.append(stack.enter_context(other))
                self._channels[role].setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
                self._channels[role].settimeout(ANSWER_SECONDS)
            server.fork(theirs)
        for role, channel in self._channels.items():
            channel.sendall(_line(plans[role]))

    def serve(self, listener: socket.socket, uid: int) -> None:
        """The proxy gets the listener only once the kernel has confirmed the walls of both."""
        for role, channel in self._channels.items():
            said, ancillary, _, _ = channel.recvmsg(256, socket.CMSG_SPACE(_CREDENTIALS.size))
            if said != b"ready":
                raise OSError(f"the egress {role} did not start: {quoted(said.decode(errors='replace'), 256)}")
            pid, _, _ = _CREDENTIALS.unpack(ancillary[0][2])
            self._pidfds.append(linux.pidfd(pid))
            require_confined(role, pid, uid)
            if self._cgroup:
                self._cgroup.admit(pid)
        socket.send_fds(self._channels[PROXY], [b"+"], [listener.fileno()])

    def send_secrets(self, secrets: Mapping[str, object]) -> None:
        """It never waits. A process that does not take them is ended, and its operation fails."""
        with self._mutex:
            for role, channel in self._channels.items():
                with contextlib.suppress(OSError):
                    line = _line(secrets[role])
                    if os.write(channel.fileno(), line) == len(line):
                        continue
                self._channels[DIALER].shutdown(socket.SHUT_RDWR)

    def report(self) -> ProxyReport | None:
        """Ends the service. None if the proxy gave no report that is well-formed."""
        with self._mutex:
            channel = self._channels.pop(PROXY, None)
        if channel is None:
            return None
        with channel, channel.makefile("rb") as stream, contextlib.suppress(OSError, InputError):
            channel.shutdown(socket.SHUT_WR)
            return ProxyReport.from_json(stream.read(_REPORT_MAX_BYTES))
        return None

    def stop(self) -> None:
        """The dialer exits when its channel closes, and the kernel then kills the proxy."""
        with self._mutex:
            while self._channels:
                self._channels.popitem()[1].close()
        for pidfd in self._pidfds:
            with contextlib.suppress(OSError):  # without CAP_KILL it is the cgroup that kills one that stays
                linux.send_signal(pidfd, signal.SIGKILL)

    def release(self) -> None:
        """Raises OSError unless both processes and their cgroup are gone. Safe to repeat."""
        self.stop()
        if self._cgroup:
            self._cgroup.release()
            self._cgroup = None
        while self._pidfds:
            if not linux.readable(self._pidfds[-1], _DYING_SECONDS):
                raise OSError("the egress proxy has not ended")
            os.close(self._pidfds.pop())


def require_confined(role: str, pid: int, uid: int) -> None:
    status, own = (linux.read_table(f"/proc/{each}/status") for each in (pid, "self"))
    mounts = [line.split() for line in linux.read_text(f"/proc/{pid}/mountinfo").splitlines()]
    promises = {
        "has its seccomp filter": int(status["Seccomp_filters"][0]) == int(own["Seccomp_filters"][0]) + 1,
        "has a read-only tmpfs as its only mount": [(row[4], row[5][:3], row[-3]) for row in mounts]
        == [("/", "ro,", "tmpfs")],
        "has no capability": int(status["CapPrm"][0], 16) == 0 and status["NoNewPrivs"] == ["1"],
        "runs under the proxies' uid": (status["Uid"], status["Groups"]) == ([str(uid)] * 4, []),
    }
    if broken := [promise for promise, kept in promises.items() if not kept]:
        raise OSError(f"the kernel did not confirm that the egress {role} {', '.join(broken)}")


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"
