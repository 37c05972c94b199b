"""Bounded, non-blocking reading from a sandbox, and writing to one."""

import asyncio
import contextlib
import os
from collections.abc import Callable

_CHUNK_BYTES = 1 << 16


class Capture:
    """Keeps the first `keep` bytes of a descriptor and drains the rest, so the writer never blocks."""

    def __init__(self, fd: int, keep: int) -> None:
        self._fd = fd
        self._loop = asyncio.get_running_loop()
        self._flood: tuple[int, Callable[[], None]] | None = None
        self.keep = keep
        self.data = bytearray()
        self.total = 0
        os.set_blocking(fd, False)
        self._loop.add_reader(fd, self._read)

    @property
    def truncated(self) -> bool:
        return self.total > len(self.data)

    def on_flood(self, limit: int, callback: Callable[[], None]) -> None:
        self._flood = limit, callback

    def _read(self) -> bool:
        try:
            chunk = os.read(self._fd, _CHUNK_BYTES)
        except BlockingIOError:
            return False
        except ConnectionError:
            chunk = b""
        if not chunk:
            self._loop.remove_reader(self._fd)
        self.data += chunk[: max(0, self.keep - len(self.data))]
        self.total += len(chunk)
        if self._flood and self.total > self._flood[0]:
            self._flood[1]()
            return False
        return bool(chunk)

    def finish(self) -> None:
        """Takes what is already buffered. The caller closes the descriptor."""
        while self._read():
            pass
        self._loop.remove_reader(self._fd)


class Feed:
    """Writes `data` as the reader takes it, then calls `done` once, also if the reader has gone."""

    def __init__(self, fd: int, data: bytes, done: Callable[[], None]) -> None:
        self._fd = fd
        self._rest = memoryview(data)
        self._done: Callable[[], None] | None = done
        self._loop = asyncio.get_running_loop()
        os.set_blocking(fd, False)
        self._write()
        if self._rest:
            self._loop.add_writer(fd, self._write)

    def _write(self) -> None:
        with contextlib.suppress(BlockingIOError):
            try:
                self._rest = self._rest[os.write(self._fd, self._rest) :]
            except ConnectionError:
                self._rest = self._rest[:0]
        if not self._rest:
            self.finish()

    def finish(self) -> None:
        if done := self._done:
            self._done = None
            self._loop.remove_writer(self._fd)
            done()
