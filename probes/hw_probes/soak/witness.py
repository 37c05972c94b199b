"""Counts from outside how often each operation's program started.

A program is started through flock(1), which opens that operation's file here and keeps it open. The kernel reports
each opening and closing, so the count does not rest on anything that the daemons say.
"""

import ctypes
import os
import struct
import threading
from collections import Counter
from pathlib import Path

_IN_CLOSE_NOWRITE, _IN_OPEN, _IN_Q_OVERFLOW = 0x10, 0x20, 0x4000
_EVENT = struct.Struct("iIII")


class Witness:
    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        folder.chmod(0o755)
        self._folder = folder
        self.starts: Counter[str] = Counter()
        self.ends: Counter[str] = Counter()
        self._mutex = threading.Lock()
        libc = ctypes.CDLL(None, use_errno=True)
        self._fd = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0 or libc.inotify_add_watch(self._fd, bytes(folder), _IN_OPEN | _IN_CLOSE_NOWRITE) < 0:
            raise OSError(ctypes.get_errno(), "inotify cannot watch the operations; raise its fs.inotify limits")

    def watched(self, name: str, argv: list[str]) -> list[str]:
        self.look()  # so that the kernel's queue stays short
        os.mknod(self._folder / name)  # which opens nothing
        os.chmod(self._folder / name, 0o644)
        return ["flock", "--shared", "--no-fork", str(self._folder / name), *argv]

    def look(self) -> "Witness":
        """Brings the counts up to date."""
        with self._mutex:
            while True:
                try:
                    events = os.read(self._fd, 1 << 16)
                except BlockingIOError:
                    return self
                while events:
                    _, mask, _, size = _EVENT.unpack_from(events)
                    if mask & _IN_Q_OVERFLOW:
                        raise OSError("the witness has missed events")
                    if name := events[_EVENT.size : _EVENT.size + size].rstrip(b"\0").decode():
                        (self.starts if mask & _IN_OPEN else self.ends)[name] += 1
                    events = events[_EVENT.size + size :]

    def close(self) -> None:
        os.close(self._fd)
