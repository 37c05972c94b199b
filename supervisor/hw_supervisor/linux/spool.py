"""A buffer for bulk bytes: what a sandbox prints, or a caller uploads."""

import os
import weakref
from collections.abc import Iterator
from pathlib import Path

from hw_supervisor import linux

#: Bulk bytes move in pieces of this size. A spool that holds no more than one piece stays in memory.
PIECE_BYTES = 16 * 1024


class Spool:
    """One thread appends while any thread reads. Its file has no name, and goes with the last reference to it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._data = b""
        self._fd: int | None = None
        self.size = 0

    def append(self, data: bytes) -> None:
        """If the disk refuses the bytes, this raises OSError and the spool keeps what it had."""
        if self._fd is None and self.size + len(data) <= PIECE_BYTES:
            self._data += data
        else:
            fd = self._file()
            os.lseek(fd, self.size, os.SEEK_SET)
            linux.write_all(fd, data)
        self.size += len(data)

    def read(self, offset: int, length: int = PIECE_BYTES) -> bytes:
        length = max(0, min(length, self.size - offset))
        return self._data[offset : offset + length] if self._fd is None else os.pread(self._fd, length, offset)

    def pieces(self, start: int = 0, length: int = PIECE_BYTES) -> Iterator[bytes]:
        return (self.read(offset, length) for offset in range(start, self.size, length))

    def open(self) -> int:
        """A new read-only descriptor of the content, for another process."""
        return os.open(f"/proc/self/fd/{self._file()}", os.O_RDONLY)

    def _file(self) -> int:
        if self._fd is None:
            fd = os.open(self._folder, os.O_TMPFILE | os.O_RDWR, 0o600)
            weakref.finalize(self, os.close, fd).atexit = False
            linux.write_all(fd, self._data)
            self._fd = fd
        return self._fd
