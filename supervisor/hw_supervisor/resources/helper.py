"""Runs the programs that read what a sandbox left: outside it, under its uid, in a cgroup and with a deadline."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, Protocol

from hw_supervisor import linux
from hw_supervisor.linux.launcher import Child, Launcher

#: How long a helper may run. One that writes all the time may be given longer, but may not be silent for longer.
HELPER_SECONDS = 30
_DYING_SECONDS = 5


class HelperCgroup(Protocol):
    cgroup: int | None

    def admit(self, pid: int) -> None: ...

    def release(self) -> None: ...


class HelperFailed(OSError):
    pass


class Helper:
    """Runs one program at a time in one slot, or beside one lasting folder."""

    def __init__(
        self, launcher: Launcher, make_cgroup: Callable[[int | None], HelperCgroup], slot: int, uid: int | None
    ) -> None:
        self._launcher = launcher
        self._make_cgroup = make_cgroup
        self._slot = slot
        self._uid = uid
        self._child: Child | None = None
        self._cgroup: HelperCgroup | None = None

    @contextlib.contextmanager
    def run(
        self, argv: Sequence[str], stdin: int | None = None, seconds: int | None = None, may_be_silent: bool = False
    ) -> Iterator[BinaryIO]:
        """Gives the program's stdout, which the caller reads to its end. Raises HelperFailed unless it exits 0."""
        self.release()
        with contextlib.ExitStack() as stack:
            stack.callback(self.release)
            errors = stack.enter_context(open(linux.memfd("errors"), "r+b", buffering=0)).fileno()
            ours, theirs = map(stack.enter_context, socket.socketpair())
            ours.settimeout(silence := seconds + _DYING_SECONDS if seconds and may_be_silent else HELPER_SECONDS)
            self._cgroup = self._make_cgroup(self._uid)
            fds, timeout_ms = (
                (errors if stdin is None else stdin, theirs.fileno(), errors),
                1000 * (seconds or HELPER_SECONDS),
            )
            child = self._child = self._launcher.start(
                argv, fds, self._slot, self._uid, self._cgroup.cgroup, timeout_ms=timeout_ms
            )
            theirs.close()
            try:
                with contextlib.suppress(EOFError), ours.makefile("rb") as stream:
                    yield stream
            except TimeoutError:
                raise HelperFailed(f"a helper was silent for {silence} s") from None
            ours.close()
            child.wait(timeout_ms / 1000 + _DYING_SECONDS)
            if child.exit is None or child.exit.code != 0:
                said = os.pread(errors, 500, 0).decode(errors="replace").strip()
                late = child.exit and child.exit.timed_out
                raise HelperFailed(said or ("a helper passed its deadline" if late else "a helper was killed"))

    def release(self) -> None:
        """Raises OSError unless the last program and its cgroup are gone."""
        if self._child:
            self._child.stop()
            if not self._child.wait(_DYING_SECONDS):
                raise HelperFailed("a helper has not ended")
            self._child = None
        if self._cgroup:
            self._cgroup.release()
            self._cgroup = None
