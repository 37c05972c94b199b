"""The content of a run's files: writing it once, and noticing when the disk no longer has it."""

import contextlib
import errno
import hashlib
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from hw_spec.reasons import Reason
from hw_spec.text import quoted
from hw_supervisor import linux
from hw_supervisor.linux.spool import Spool
from hw_supervisor.locks import Lock
from hw_supervisor.policy.endings import Ending
from hw_supervisor.store.budget import Budget, RunKey, blocks
from hw_supervisor.store.index import Stored

#: What the kernel says of a file that is missing, is no longer a file, or cannot be read from the disk.
DAMAGE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EPERM, errno.EIO, errno.EUCLEAN, errno.EBADMSG)
_PIECE_BYTES = 256 * 1024
_NAMED = 5


def damaged(paths: list[str]) -> Ending:
    more = f" and {len(paths) - _NAMED} more" if len(paths) > _NAMED else ""
    return Ending(
        Reason.RUN_STORE_DAMAGED,
        f"This worker's disk no longer holds what was stored as {', '.join(map(quoted, paths[:_NAMED]))}{more}: the "
        "content is damaged or missing. Write that again, or close this run and start a new one.",
    )


class Blobs:
    def __init__(self, folder: Path, run: RunKey, budget: Budget, turn: Lock) -> None:
        self.folder = folder
        self._run = run
        self._budget = budget
        self._turn = turn
        #: The mtime that each blob had when its bytes were last hashed and found right.
        self._hashed_at: dict[str, int] = {}

    def create(self, executable: bool) -> tuple[str, BinaryIO]:
        """The input is bound read-only, but its mode is what `cp` gives a copy, so the owner may write."""
        name, flags = secrets.token_hex(12), os.O_WRONLY | os.O_CREAT | os.O_EXCL
        return name, open(os.open(self.folder / name, flags, 0o755 if executable else 0o644), "wb")

    def fill(self, name: str, file: BinaryIO, pieces: Iterable[bytes], executable: bool) -> Stored:
        """Its size and its hash are taken from the bytes as they are written."""
        total, size = hashlib.sha256(), 0
        with file:
            for piece in pieces:
                with self._turn:
                    total.update(piece)
                    size += file.write(piece)
            file.flush()
            linux.start_writeback(file.fileno())
            self._hashed_at[name] = os.fstat(file.fileno()).st_mtime_ns
        return Stored(name, size, f"sha256:{total.hexdigest()}", executable)

    def discard(self, files: Iterable[Stored | None]) -> None:
        for file in files:
            if file and file.blob:
                with contextlib.suppress(OSError):  # what stays is unlisted, and goes when the store is next loaded
                    os.unlink(self.folder / file.blob)
                self._hashed_at.pop(file.blob, None)
                self._budget.add(self._run, -blocks(file.size))

    def is_unchanged(self, path: str, file: Stored) -> bool:
        """Whether the link at `path` still has the size and the mtime with which its bytes were found right."""
        try:
            status = os.lstat(path)
        except OSError:
            return False
        return status.st_size == file.size and status.st_mtime_ns == self._hashed_at.get(file.blob)

    def is_intact(self, path: str, file: Stored, part: Spool | None = None, offset: int = 0) -> bool:
        """Hashes the link at `path`. `part` is what a sandbox read from it at `offset`, and is hashed in that place."""
        total = hashlib.sha256()
        try:
            status = os.lstat(path)
            if stat.S_ISREG(status.st_mode) and status.st_size == file.size:
                with open(path, "rb", buffering=0) as stream:
                    end = offset + (part.size if part else 0)
                    pieces = part.pieces(length=_PIECE_BYTES) if part else iter(())
                    for source in (_between(stream, 0, offset), pieces, _between(stream, end, file.size)):
                        while self._hash_next(source, total):
                            pass
        except OSError as error:
            if error.errno not in DAMAGE:
                raise
        else:
            if f"sha256:{total.hexdigest()}" == file.sha256 and status.st_size == file.size:
                self._hashed_at[file.blob] = status.st_mtime_ns
                return stat.S_ISREG(status.st_mode)
        self._hashed_at.pop(file.blob, None)
        return False

    def _hash_next(self, source: Iterator[bytes], total: "hashlib._Hash") -> bool:
        with self._turn:
            total.update(piece := next(source, b""))
        return bool(piece)


def _between(stream: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    return (os.pread(stream.fileno(), min(_PIECE_BYTES, end - at), at) for at in range(start, end, _PIECE_BYTES))
