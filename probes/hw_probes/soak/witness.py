"""Sees from outside how often each operation's program started, and how long it lived.

A program is started through flock(1), which opens that operation's file here and keeps it open. The kernel reports
each opening and closing, so nothing here rests on what the daemons say.
"""

import contextlib
import ctypes
import fcntl
import os
import struct
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

_IN_CLOSE_NOWRITE, _IN_OPEN, _IN_Q_OVERFLOW = 0x10, 0x20, 0x4000
_EVENT = struct.Struct("iIII")


@dataclass(frozen=True)
class Sighting:
    """What was seen of one program. The kernel's events have no times, so these times are bounds."""

    starts: int = 0
    ends: int = 0
    #: By this time it had started, at this time it had not yet ended, and by this time it had.
    started_by: float = 0
    alive_at: float = 0
    ended_by: float = 0

    @property
    def is_running(self) -> bool:
        return self.starts > self.ends

    @property
    def least_seconds(self) -> float:
        """It lived for at least this long."""
        return max(0, self.alive_at - self.started_by)


class Witness:
    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        folder.chmod(0o755)
        self._folder = folder
        self._seen: dict[str, Sighting] = {}
        self._last_look = time.monotonic()
        self._mutex = threading.Lock()
        libc = ctypes.CDLL(None, use_errno=True)
        self._fd = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0 or libc.inotify_add_watch(self._fd, bytes(folder), _IN_OPEN | _IN_CLOSE_NOWRITE) < 0:
            raise OSError(ctypes.get_errno(), "inotify cannot watch the operations; raise its fs.inotify limits")

    def watched(self, name: str, argv: list[str]) -> list[str]:
        """The command line that runs `argv` in this witness's sight."""
        with self._mutex:
            self._seen[name] = Sighting()
        return [*_through_flock(self._new_file(name)), *argv]

    @contextlib.contextmanager
    def holding(self) -> Iterator[str]:
        """Yields the start of a command line. What follows it runs only once this block has ended."""
        with open(path := self._new_file(f"hold-{os.urandom(8).hex()}"), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield " ".join(_through_flock(path))

    def _new_file(self, name: str) -> Path:
        os.mknod(path := self._folder / name)  # which opens nothing
        path.chmod(0o644)
        return path

    def of(self, name: str) -> Sighting | None:
        """What has been seen until now. None if no program of that name is watched."""
        self.look()
        return self._seen.get(name)

    def starts(self) -> dict[str, int]:
        self.look()
        with self._mutex:
            return {name: seen.starts for name, seen in self._seen.items()}

    def look(self) -> None:
        """Takes the kernel's events. The more often this is called, the closer the bounds are."""
        with self._mutex:
            while True:
                before = time.monotonic()
                try:
                    events = os.read(self._fd, 1 << 16)
                except BlockingIOError:
                    self._last_look = before
                    return
                while events:
                    _, mask, _, size = _EVENT.unpack_from(events)
                    self._note(events[_EVENT.size : _EVENT.size + size].rstrip(b"\0").decode(), mask)
                    events = events[_EVENT.size + size :]

    def _note(self, name: str, mask: int) -> None:
        if mask & _IN_Q_OVERFLOW:
            raise OSError("the witness has missed events")
        if (seen := self._seen.get(name)) is None:
            return
        if mask & _IN_OPEN:
            self._seen[name] = replace(seen, starts=seen.starts + 1, started_by=time.monotonic())
        else:
            self._seen[name] = replace(seen, ends=seen.ends + 1, alive_at=self._last_look, ended_by=time.monotonic())

    def close(self) -> None:
        os.close(self._fd)


def _through_flock(path: Path) -> list[str]:
    return ["flock", "--shared", "--no-fork", str(path)]
