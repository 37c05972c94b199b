"""The content of a run's files: writing it once, and noticing when the disk no longer has it."""

import contextlib
import errno
import hashlib
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from hw_spec.reasons import Reason
from hw_spec.text import quoted
from hw_supervisor import linux
from hw_supervisor.linux.spool import Spool
from hw_supervisor.locks import Lock
from hw_supervisor.policy.endings import Ending
from hw_supervisor.store.budget import Budget, RunKey, blocks
from hw_supervisor.store.index import Files, Stored, batches

#: What the kernel says of a file that is missing, is no longer a file, or cannot be read from the disk.
DAMAGE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EPERM, errno.EIO, errno.EUCLEAN, errno.EBADMSG)
_PIECE_BYTES = 256 * 1024
_NAMED = 5


def damaged(paths: list[str], while_running: bool = False) -> Ending:
    more = f" and {len(paths) - _NAMED} more" if len(paths) > _NAMED else ""
    cause = (
        f"This worker's disk no longer holds what was stored as {', '.join(map(quoted, paths[:_NAMED]))}{more}: the "
        "content is damaged or missing. Write that again, or close this run and start a new one."
    )
    if while_running:
        return Ending(Reason.INPUT_DAMAGED, f"{cause} The program ran, and may have read the damaged content.")
    return Ending(Reason.RUN_STORE_DAMAGED, cause)


class _Stamp(NamedTuple):
    """Any write moves a file's ctime, and no process can set it back."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


def _stamp(path: str, folder: int | None = None) -> _Stamp | None:
    """None unless there is a regular file."""
    try:
        status = os.lstat(path, dir_fd=folder)
    except OSError as error:
        if error.errno not in DAMAGE:
            raise
        return None
    is_file = stat.S_ISREG(status.st_mode)
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) if is_file else None


class Blobs:
    def __init__(self, folder: Path, run: RunKey, budget: Budget, turn: Lock) -> None:
        self.folder = folder
        self._run = run
        self._budget = budget
        self._turn = turn
        #: The stamp that each blob had when its bytes were last hashed and found right.
        self._stamps: dict[str, _Stamp | None] = {}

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
            self._stamps[name] = _stamp(f"{self.folder}/{name}")
        return Stored(name, size, f"sha256:{total.hexdigest()}", executable)

    def discard(self, files: Iterable[Stored | None]) -> None:
        for file in files:
            if file and file.blob:
                with contextlib.suppress(OSError):  # what stays is unlisted, and goes when the store is next loaded
                    os.unlink(self.folder / file.blob)
                self._stamps.pop(file.blob, None)
                self._budget.add(self._run, -blocks(file.size))

    def link(self, file: Stored, path: str) -> None:
        with self._keeping_its_stamp(file):
            os.link(f"{self.folder}/{file.blob}", path)

    def unlink(self, file: Stored, path: str) -> None:
        with self._keeping_its_stamp(file):
            os.unlink(path)

    @contextlib.contextmanager
    def _keeping_its_stamp(self, file: Stored) -> Iterator[None]:
        """Adding or removing a link moves the ctime too. Our own links must not make us hash the bytes again."""
        before = _stamp(blob := f"{self.folder}/{file.blob}")
        yield
        after = _stamp(blob)
        if before and after and before == self._stamps.get(file.blob) == after._replace(ctime_ns=before.ctime_ns):
            self._stamps[file.blob] = after

    def changed(self, tree: Path, files: Files) -> list[str]:
        """The paths in `tree` that no longer have the stamp with which their bytes were found right."""
        try:
            folder = os.open(tree, linux.FOLDER)
        except (FileNotFoundError, NotADirectoryError):
            return list(files)
        found = []
        try:
            for batch in batches(files.items()):
                with self._turn:
                    for path, file in batch:
                        if (known := self._stamps.get(file.blob)) is None or _stamp(path, folder) != known:
                            found.append(path)
        finally:
            os.close(folder)
        return found

    def is_intact(self, path: str, file: Stored, part: Spool | None = None, offset: int = 0) -> bool:
        """Hashes the link at `path`. `part` is what a sandbox read from it at `offset`, and is hashed in that place."""
        stamp = _stamp(path)
        is_intact = (
            stamp is not None and stamp.size == file.size and self._hash(path, file, part, offset) == file.sha256
        )
        self._stamps[file.blob] = stamp if is_intact else None
        return is_intact

    def _hash(self, path: str, file: Stored, part: Spool | None, offset: int) -> str | None:
        total, end = hashlib.sha256(), offset + (part.size if part else 0)
        try:
            with open(path, "rb", buffering=0) as stream:
                pieces = part.pieces(length=_PIECE_BYTES) if part else iter(())
                for source in (_between(stream, 0, offset), pieces, _between(stream, end, file.size)):
                    while self._hash_next(source, total):
                        pass
        except OSError as error:
            if error.errno not in DAMAGE:
                raise
            return None
        return f"sha256:{total.hexdigest()}"

    def _hash_next(self, source: Iterator[bytes], total: "hashlib._Hash") -> bool:
        with self._turn:
            total.update(piece := next(source, b""))
        return bool(piece)


def _between(stream: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    return (os.pread(stream.fileno(), min(_PIECE_BYTES, end - at), at) for at in range(start, end, _PIECE_BYTES))
