"""The only way in which the supervisor starts a process: through the native launcher."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hw_supervisor import linux


@dataclass(frozen=True)
class Exit:
    """The launcher's report, which it sends once the kernel says that no descendant is left."""

    #: The exit status, or minus the signal.
    code: int
    cpu_time_us: int
    largest_process_bytes: int
    #: The deadline had passed by the time the last process was gone.
    timed_out: bool


class Child:
    """A process tree that ends when `stop` is called, or when the supervisor dies."""

    def __init__(self, pid: int, lifeline: socket.socket) -> None:
        self._pid = pid
        self.lifeline = lifeline
        self.ended = False
        #: Stays None if the launcher itself was killed.
        self.exit: Exit | None = None

    def open_gate(self, timeout_ms: int) -> None:
        """Has the launcher start its clock, and then let the sandbox go."""
        with contextlib.suppress(ConnectionError):  # the launcher has died, as `wait` will show
            self.lifeline.sendall(timeout_ms.to_bytes(4, "little"))

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self.lifeline.shutdown(socket.SHUT_WR)

    def wait(self, seconds: float | None = None) -> bool:
        """Collects the launcher. False if it is still running after `seconds`."""
        if not self.ended and linux.readable(self.lifeline.fileno(), seconds):
            report = []
            with self.lifeline, contextlib.suppress(ConnectionError):
                report = self.lifeline.recv(256).split()
            os.waitpid(self._pid, 0)
            self.ended = True
            if report:
                status, cpu_time_us, rss_kib, timed_out = map(int, report)
                self.exit = Exit(os.waitstatus_to_exitcode(status), cpu_time_us, rss_kib * 1024, bool(timed_out))
        return self.ended


@dataclass(frozen=True)
class Launcher:
    path: Path

    def start(
        self,
        argv: Sequence[str],
        fds: Sequence[int],
        folder: int,
        uid: int | None,
        cgroup: int | None = None,
        *,
        gate: int | None = None,
        denials: int | None = None,
        timeout_ms: int | None = None,
    ) -> Child:
        """Runs `argv` in `folder`, with `fds` as its descriptors 0, 1, 2... and no other.

        `timeout_ms` counts from now. A sandbox has a `gate` instead, and gets its timeout from `Child.open_gate`.
        Its refused calls are counted in the file `denials`.
        """
        ours, theirs = socket.socketpair()
        offered = {
            "--lifeline": theirs.fileno(),
            "--dir": folder,
            "--cgroup": cgroup,
            "--gate": gate,
            "--denials": denials,
        }
        own = {flag: fd for flag, fd in offered.items() if fd is not None}
        options = [word for i, flag in enumerate(own, len(fds)) for word in (flag, str(i))]
        options += [] if uid is None else ["--uid", str(uid)]
        options += [] if timeout_ms is None else ["--timeout", str(timeout_ms)]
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
