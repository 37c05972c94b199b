"""A network namespace with no link to the outside, in which decoy addresses stand in for real ones."""

import ctypes
import fcntl
import os
import shlex
import socket
import struct
from pathlib import Path

from hw_client.stack import DevelopmentStack

#: From the range that is reserved for documentation.
OUTSIDE = "192.0.2.10"
OUTSIDE6 = "2001:db8::10"
#: Link-local like the metadata service, and not its address.
METADATA = "169.254.77.77"
#: In place of those in /etc, so that every name is looked up at the decoy.
RESOLVER_FILES = {"resolv.conf": f"nameserver {OUTSIDE}\n", "nsswitch.conf": "passwd: files\nhosts: dns\n"}

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK = 0x8914, 0x8916, 0x891C
_UP = 1


def isolate() -> bool:
    """Moves this process, which must have one thread, into such a namespace. False if the host forbids it."""
    if (child := os.fork()) == 0:
        try:
            enter()  # there is no way back, so it is tried here first
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1] != 0:
        return False
    enter()
    return True


def enter() -> None:
    """For root this moves the calling thread alone, and it can go back."""
    uid, gid = os.getuid(), os.getgid()
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET | (_CLONE_NEWUSER if uid else 0)):
        raise OSError(ctypes.get_errno(), "unshare")
    if uid:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            Path("/proc/self", name).write_text(text)
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _UP))
        for alias, address in ((b"lo:1", OUTSIDE), (b"lo:2", METADATA)):
            for request, value in ((_SIOCSIFADDR, address), (_SIOCSIFNETMASK, "255.255.255.255")):
                packed = struct.pack("16sH2x4s16x", alias, socket.AF_INET, socket.inet_aton(value))
                fcntl.ioctl(control, request, packed)
    with socket.socket(socket.AF_INET6) as control:
        fcntl.ioctl(control, _SIOCSIFADDR, struct.pack("16sIi", socket.inet_pton(socket.AF_INET6, OUTSIDE6), 128, 1))
    group = gid if uid else 65534  # whom the wide-open control runs as
    Path("/proc/sys/net/ipv4/ping_group_range").write_text(f"{group} {group}")


class IsolatedStack(DevelopmentStack):
    """For root, inside such a namespace: a stack whose supervisor resolves names at the decoy alone."""

    def replacements(self) -> dict[str, Path]:
        """Host paths that the supervisor sees replaced, in a mount namespace of its own."""
        for name, text in RESOLVER_FILES.items():
            (self.folder / name).write_text(text)
            (self.folder / name).chmod(0o644)
        return {f"/etc/{name}": self.folder / name for name in RESOLVER_FILES}

    def command(self, daemon: str) -> list[str]:
        if daemon != "supervisor":
            return super().command(daemon)
        mounts = [shlex.join(["mount", "--bind", str(new), old]) for old, new in self.replacements().items()]
        script = " && ".join([*mounts, 'exec "$@"'])
        return ["unshare", "--mount", "sh", "-c", script, "sh", *super().command(daemon)]
