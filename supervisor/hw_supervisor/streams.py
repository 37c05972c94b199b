"""Bounded, non-blocking reading from a sandbox, and writing to one. `step` is False once there is no more to do."""

import os
from collections.abc import Callable
from typing import NamedTuple

_CHUNK_BYTES = 1 << 16


class Spooled(NamedTuple):
    """Content that is too large for memory, in a file with no name."""

    fd: int
    size: int


class Capture:
    """Keeps the first `keep` bytes of a descriptor and drains the rest, so the writer never blocks."""

    def __init__(self, fd: int, keep: int, grew: Callable[[], None] | None = None) -> None:
        self.fd = fd
        self._keep = keep
        self._grew = grew
        self.data = bytearray()
        self.total = 0

    @property
    def truncated(self) -> bool:
        return self.total > len(self.data)

    def step(self) -> bool:
        try:
            chunk = os.read(self.fd, _CHUNK_BYTES)
        except BlockingIOError:
            return True
        except ConnectionError:
            return False
        self.total += len(chunk)
        if chunk and (room := self._keep - len(self.data)):
            self.data += chunk[:room]
            if self._grew:
                self._grew()
        return bool(chunk)


class Feed:
    """Writes `data` as the reader takes it, then calls `done`, also if the reader has gone."""

    def __init__(self, fd: int, data: bytes | Spooled, done: Callable[[], None]) -> None:
        self.fd = fd
        self._data = data
        self._size = data.size if isinstance(data, Spooled) else len(data)
        self._sent = 0
        self._done = done

    def step(self) -> bool:
        try:
            if isinstance(self._data, Spooled):
                self._sent += os.sendfile(self.fd, self._data.fd, self._sent, self._size - self._sent)
            elif self._size:
                self._sent += os.write(self.fd, memoryview(self._data)[self._sent :])
        except BlockingIOError:
            return True
        except ConnectionError:
            self._sent = self._size
        if self._sent == self._size:
            self._done()
        return self._sent < self._size
