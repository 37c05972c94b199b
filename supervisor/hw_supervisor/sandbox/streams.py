"""Bounded, non-blocking reading from a sandbox, and writing to one. `step` is False once there is no more to do."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from hw_supervisor.linux.spool import Spool

_CHUNK_BYTES = 1 << 16
#: Stands between the start and the end of output that was cut.
GAP = b"\n[...]\n"
_END_MAX_BYTES, _END_MIN_BYTES = 64 * 1024, 32
#: The rest of a UTF-8 character whose first byte came before.
_CONTINUATION = re.compile(rb"[\x80-\xbf]{0,3}")


@dataclass(frozen=True)
class Keeping:
    """What is kept of a stream: up to `max_bytes` in `spool`. That is its start, or its start and its end."""

    spool: Spool
    max_bytes: int
    with_end: bool = False
    grew: Callable[[], None] = lambda: None


class Capture:
    """Keeps a part of what a descriptor gives and drains the rest, so the writer never blocks."""

    def __init__(self, fd: int, keeping: Keeping) -> None:
        """`fd` is -1 for a stream whose bytes are handed to `take`."""
        self.fd = fd
        self.spool = keeping.spool
        self._keeping = keeping
        end_bytes = min(keeping.max_bytes // 2, _END_MAX_BYTES)
        #: How much room is held back for the end, which waits in `_end` until the stream is over.
        self._end_bytes = end_bytes if keeping.with_end and end_bytes >= _END_MIN_BYTES else 0
        self._end = bytearray()
        self._just_after_start = b""
        self._is_finished = False
        self.total = 0
        #: Why the spool took no more, if the disk refused it.
        self.failure: OSError | None = None

    @property
    def truncated(self) -> bool:
        return self.total > self._keeping.max_bytes or self.failure is not None

    @property
    def lacks_end(self) -> bool:
        return self.truncated and not self._end_bytes

    def last(self, size: int) -> bytes:
        return self.spool.read(max(0, self.spool.size - size), size)

    def step(self) -> bool:
        try:
            chunk = os.read(self.fd, _CHUNK_BYTES)
        except BlockingIOError:
            return True
        except ConnectionError:
            chunk = b""
        if chunk:
            self.take(chunk)
        else:
            self.finish()
        return bool(chunk)

    def take(self, chunk: bytes) -> None:
        if not self._is_finished:
            room = max(0, self._keeping.max_bytes - self._end_bytes - self.total)
            self.total += len(chunk)
            self._append(chunk[:room])
            if self._end_bytes and (rest := chunk[room:]):
                self._just_after_start = (self._just_after_start + rest[:3])[:3]
                self._end += rest
                del self._end[: -self._end_bytes]

    def finish(self) -> None:
        """Adds the end. Neither side of the gap is cut inside a character. Safe to repeat."""
        end, self._end, self._is_finished = bytes(self._end), bytearray(), True
        if end and self.truncated:
            opening = _continuation(self._just_after_start) + GAP
            end = end[len(opening) :]
            end = opening + end.removeprefix(_continuation(end))
        self._append(end)

    def _append(self, data: bytes) -> None:
        if data and not self.failure:
            try:
                self.spool.append(data)
            except OSError as error:
                self.failure = OSError(*error.args)
            self._keeping.grew()


def _continuation(data: bytes) -> bytes:
    return match[0] if (match := _CONTINUATION.match(data)) else b""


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
