"""What the kernel shows of a sandbox that waits at the gate, before any user code has run."""

import array
import contextlib
import os
import socket
import struct
from dataclasses import dataclass
from functools import cache
from ipaddress import IPv4Network
from typing import Self

from hw_spec.reasons import Reason
from hw_supervisor import linux
from hw_supervisor.policy.caps import CAP_MARGIN_BYTES
from hw_supervisor.policy.endings import Ending

_CREDENTIALS = struct.Struct("iII")
_ANSWER_SECONDS = 30
_NO_CAPABILITIES = ["0" * 16]


@cache
def _own_status() -> dict[str, list[str]]:
    return linux.read_table("/proc/self/status")


@dataclass(frozen=True)
class Gate:
    #: The host's pid for the sandbox's pid 1, and its host uid. The kernel supplies both.
    pid: int
    uid: int
    pidfd: int
    #: The ABI at which sandbox-init has applied Landlock, or 0.
    landlock_abi: int
    #: Descriptors of the sandbox's network namespace, its /proc, and each of its tmpfs mounts.
    netns: int
    proc: int
    tmpfs: tuple[int, ...]
    #: The socket on which sandbox-init waits. It belongs to the `Sandbox`.
    orders: socket.socket

    @classmethod
    def receive(cls, control: socket.socket, orders: socket.socket, tmpfs_count: int) -> Self | None:
        """Reads `ready`. None if the sandbox ended without saying it."""
        shown = 2 + tmpfs_count
        room = socket.CMSG_SPACE(_CREDENTIALS.size) + socket.CMSG_SPACE(4 * shown)
        line, ancillary, _, _ = control.recvmsg(32, room, socket.MSG_CMSG_CLOEXEC)
        parts = {kind: data for _, kind, data in ancillary}
        fds = array.array("i", parts.get(socket.SCM_RIGHTS, b"")).tolist()
        try:
            if line.startswith(b"ready ") and len(fds) == shown:
                pid, uid, _ = _CREDENTIALS.unpack(parts[socket.SCM_CREDENTIALS])
                abi = int(line.removeprefix(b"ready "))
                gate = cls(pid, uid, linux.pidfd(pid), abi, fds[0], fds[1], tuple(fds[2:]), orders)
                fds = []
                return gate
            return None
        finally:
            for fd in fds:
                os.close(fd)

    def verify(self, leased_uid: int | None) -> None:
        """Refuses a sandbox that is not confined as planned, whatever bwrap was asked to do."""
        status = linux.read_table(f"/proc/{self.pid}/status")
        own = _own_status()
        if int(status["Seccomp_filters"][0]) != int(own["Seccomp_filters"][0]) + 2:
            raise Ending(Reason.SECCOMP_FAILED, "The sandbox lacks a seccomp filter. Run hw-supervisor doctor.")
        if self.landlock_abi != linux.landlock_abi():
            raise Ending(Reason.LANDLOCK_FAILED, "The kernel has Landlock, but the sandbox was not able to use it.")
        promises = {
            "is pid 1 of its own namespace": status["NSpid"][len(own["NSpid"]) :] == ["1"],
            "has no capability": status["CapPrm"] == status["CapEff"] == _NO_CAPABILITIES,
            "cannot gain privileges": status["NoNewPrivs"] == ["1"],
            "runs under its own uid": self.uid == (leased_uid or os.getuid()) != 0,
            "is in no group": leased_uid is None or (status["Gid"], status["Groups"]) == ([str(leased_uid)] * 4, []),
            "has its own network": os.fstat(self.netns).st_ino != os.stat("/proc/self/ns/net").st_ino,
            "has no route": not self.routes(),
            "cannot dump core": self.rlimit("Max core file size") in (0, 1),
        }
        if broken := [promise for promise, kept in promises.items() if not kept]:
            message = f"The kernel did not confirm that the sandbox {', '.join(broken)}. Run hw-supervisor doctor."
            raise Ending(Reason.LAUNCH_FAILED, message)

    def routes(self) -> list[IPv4Network]:
        def address(word: str) -> str:
            return socket.inet_ntoa(struct.pack("I", int(word, 16)))

        rows = [line.split() for line in linux.read_text(f"/proc/{self.pid}/net/route").splitlines()[1:]]
        return [IPv4Network(f"{address(row[1])}/{address(row[7])}") for row in rows]

    def limit_processes(self, most: int) -> int:
        """Has sandbox-init set RLIMIT_NPROC, and returns what the kernel then shows."""
        with contextlib.suppress(OSError):
            self.orders.sendall(b"P" + most.to_bytes(4, "little"))
            if linux.readable(self.orders.fileno(), _ANSWER_SECONDS) and self.orders.recv(1):
                shown = self.rlimit("Max processes")
                if shown is not None and shown <= most:
                    return shown
        raise Ending(
            Reason.LAUNCH_FAILED, "The kernel did not confirm the sandbox's pidsMax. Run hw-supervisor doctor."
        )

    def rlimit(self, name: str) -> int | None:
        """The hard limit on that line of /proc/PID/limits, or None if there is no limit."""
        line = next(line for line in linux.read_text(f"/proc/{self.pid}/limits").splitlines() if line.startswith(name))
        hard = line.removeprefix(name).split()[1]
        return None if hard == "unlimited" else int(hard)

    def tmpfs_cap_bytes(self) -> int:
        return max(fs.f_blocks * fs.f_frsize for fs in map(os.fstatvfs, self.tmpfs)) - CAP_MARGIN_BYTES

    def tmpfs_used_bytes(self) -> int:
        """The descriptors keep each tmpfs alive, so this works after the sandbox has ended too."""
        return sum((fs.f_blocks - fs.f_bfree) * fs.f_frsize for fs in map(os.fstatvfs, self.tmpfs))

    def close(self) -> None:
        for fd in (self.pidfd, self.netns, self.proc, *self.tmpfs):
            os.close(fd)
