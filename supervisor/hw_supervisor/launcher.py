"""The only way in which the supervisor starts a process: through the native launcher."""

import contextlib
import fcntl
import os
import select
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Exit:
    """The launcher's report, which it sends once the kernel says that no descendant is left."""

    #: The exit status, or minus the signal.
    code: int
    cpu_time_us: int
    largest_process_bytes: int


class Child:
    """A process tree that ends when `stop` is called, or when the supervisor dies."""

    def __init__(self, pid: int, lifeline: socket.socket) -> None:
        self._pid = pid
        self.lifeline = lifeline
        self.ended = False
        #: Stays None if the launcher itself was killed.
        self.exit: Exit | None = None

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self.lifeline.shutdown(socket.SHUT_WR)

    def wait(self, seconds: float | None = None) -> bool:
        """Collects the launcher. False if it is still running after `seconds`."""
        if not self.ended and readable(self.lifeline.fileno(), seconds):
            with self.lifeline:
                report = self.lifeline.recv(256).split()
            os.waitpid(self._pid, 0)
            self.ended = True
            if report:
                status, cpu_time_us, rss_kib = map(int, report)
                self.exit = Exit(os.waitstatus_to_exitcode(status), cpu_time_us, rss_kib * 1024)
        return self.ended


def readable(fd: int, seconds: float | None, events: int = select.POLLIN) -> bool:
    watch = select.poll()
    watch.register(fd, events)
    return bool(watch.poll(None if seconds is None else seconds * 1000))


@dataclass(frozen=True)
class Launcher:
    path: Path

    def start(
        self, argv: Sequence[str], fds: Sequence[int], folder: int, uid: int | None, cgroup: int | None = None
    ) -> Child:
        """Runs `argv` in `folder`, with `fds` as its descriptors 0, 1, 2... and no other."""
        ours, theirs = socket.socketpair()
        own = {"--lifeline": theirs.fileno(), "--dir": folder} | ({} if cgroup is None else {"--cgroup": cgroup})
        options = [word for i, flag in enumerate(own, len(fds)) for word in (flag, str(i))]
        options += [] if uid is None else ["--uid", str(uid)]
        sources = [*fds, *own.values()]
        with theirs, contextlib.ExitStack() as copies:
            try:
                for i, fd in enumerate(sources):
                    # Otherwise an earlier dup2 could overwrite it.
                    if fd < len(sources):
                        sources[i] = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, len(sources))
                        copies.callback(os.close, sources[i])
                # posix_spawn does not copy the daemon's address space, as fork would.
                pid = os.posix_spawn(
                    self.path,
                    ["launcher", *options, "--", *argv],
                    {},
                    file_actions=[(os.POSIX_SPAWN_DUP2, fd, i) for i, fd in enumerate(sources)],
                )
            except BaseException:
                ours.close()
                raise
        return Child(pid, ours)
