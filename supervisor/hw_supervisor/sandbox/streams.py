"""Bounded, non-blocking reading from a sandbox, and writing to one. `step` is False once there is no more to do."""

import os
from collections.abc import Callable

from hw_supervisor.linux.spool import Spool

_CHUNK_BYTES = 1 << 16


class Capture:
    """Keeps the first `keep` bytes of a descriptor and drains the rest, so the writer never blocks."""

    def __init__(self, fd: int, spool: Spool, keep: int, grew: Callable[[], None] = lambda: None) -> None:
        self.fd = fd
        self.spool = spool
        self._keep = keep
        self._grew = grew
        self.total = 0
        #: Why the spool took no more, if the disk refused it.
        self.failure: OSError | None = None

    @property
    def truncated(self) -> bool:
        return self.total > self.spool.size

    def step(self) -> bool:
        try:
            chunk = os.read(self.fd, _CHUNK_BYTES)
        except BlockingIOError:
            return True
        except ConnectionError:
            return False
        self.total += len(chunk)
        if chunk and not self.failure and (room := self._keep - self.spool.size):
            try:
                self.spool.append(chunk[:room])
            except OSError as error:
                self.failure = OSError(*error.args)
            self._grew()
        return bool(chunk)


class Feed:
    """Writes `data` as the reader takes it, then calls `done`, also if the reader has gone."""

    def __init__(self, fd: int, data: bytes | Spool, done: Callable[[], None]) -> None:
        self.fd = fd
        self._data = data
        self._size = data.size if isinstance(data, Spool) else len(data)
        self._sent = 0
        self._done = done

    def step(self) -> bool:
        data, sent = self._data, self._sent
        chunk = data.read(sent, _CHUNK_BYTES) if isinstance(data, Spool) else data[sent : sent + _CHUNK_BYTES]
        try:
            self._sent += os.write(self.fd, chunk)
        except BlockingIOError:
            return True
        except ConnectionError:
            self._sent = self._size
        if self._sent == self._size:
            self._done()
        return self._sent < self._size
