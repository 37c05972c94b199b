"""What became of each dispatch of a run, so that none runs twice.

`ops/<opId>` is a line with the format's version and the dispatchHash, written before the gate opens, and then a
line with the result. The second line is missing if a crash came between, and `expired` once the result has been
dropped. A cancel that overtook its dispatch leaves `barred` in place of the hash.
"""

import contextlib
import os
import threading
from pathlib import Path
from typing import BinaryIO, NamedTuple

from hw_spec.dispatch import OperationKey
from hw_spec.limits import KIB
from hw_supervisor import linux
from hw_supervisor.store.budget import Budget, blocks

_VERSION = b"1"
BARRED = "barred"
EXPIRED = b"expired"
_HEAD_MAX_BYTES = 128
#: A result up to this size is kept even when the stores are full; a download needs its own.
_SMALL_BYTES = 16 * KIB
_RUNS_COUNTED = 4096
#: The run's folder and its `ops`.
_FOLDERS_BYTES = 2 * linux.BLOCK_BYTES


class Outcome(NamedTuple):
    #: None where a crash came before it was written, or a newer release wrote it.
    dispatch_hash: str | None
    #: The result's JSON, EXPIRED, or None.
    result: bytes | None

    @staticmethod
    def head(file: BinaryIO) -> str | None:
        version, _, rest = file.readline(_HEAD_MAX_BYTES).partition(b" ")
        return rest[:-1].decode(errors="replace") if version == _VERSION and rest.endswith(b"\n") else None

    @classmethod
    def read(cls, file: BinaryIO) -> "Outcome":
        dispatch_hash = cls.head(file)
        rest = file.read() if dispatch_hash else b""
        if rest.startswith(EXPIRED) or os.fstat(file.fileno()).st_size < file.tell():
            return cls(dispatch_hash, EXPIRED)  # also if it was dropped while it was being read
        return cls(dispatch_hash, rest[:-1] if rest.endswith(b"\n") else None)


class Claim(NamedTuple):
    org: str
    folder: str
    fd: int
    size: int

    def flush(self) -> None:
        """Makes the claim outlast a power cut. Needed only before the operation has an effect that would."""
        os.fsync(self.fd)
        for folder in (Path(self.folder), *Path(self.folder).parents[:3]):
            linux.flush(folder)


class Outcomes:
    def __init__(self, folder: Path, budget: Budget) -> None:
        self._stores = str(folder)
        self._budget = budget
        self._kept_bytes: dict[str, int] = {}  # of the runs that were used last
        self._mutex = threading.Lock()
        self._dropping = [threading.Lock() for _ in range(64)]

    def _folder(self, key: OperationKey) -> str:
        return f"{self._stores}/{key.org}/{key.run}/ops"

    def open(self, key: OperationKey) -> BinaryIO | None:
        path = f"{self._folder(key)}/{key.op}"
        try:
            return open(os.open(path, os.O_RDONLY), "rb")
        except FileNotFoundError:
            return None

    def claim(self, key: OperationKey, dispatch_hash: str) -> Claim:
        """The caller has seen that there is no such outcome, and keeps others from making one."""
        folder, head = self._folder(key), b"%b %b\n" % (_VERSION, dispatch_hash.encode())
        path, flags = f"{folder}/{key.op}", os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            fd = os.open(path, flags, 0o600)
        except FileNotFoundError:
            if linux.make_folders(folder):
                self._budget.add(key.org, _FOLDERS_BYTES)
            fd = os.open(path, flags, 0o600)
            self._remember(folder, 0)
        try:
            os.write(fd, head)
        except OSError:
            os.close(fd)
            os.unlink(path)
            raise
        self._budget.add(key.org, blocks(len(head)))
        return Claim(key.org, folder, fd, len(head))

    def keep(self, claim: Claim, result: bytes) -> None:
        """Closes the claim. If the disk refuses the result, the claim alone still keeps it from running again."""
        if len(result) > _SMALL_BYTES and len(result) > self._budget.room(claim.org):
            result = EXPIRED
        try:
            with contextlib.suppress(OSError):
                size = claim.size + os.writev(claim.fd, (result, b"\n"))
                self._budget.add(claim.org, blocks(size) - blocks(claim.size))
        finally:
            os.close(claim.fd)

    def count(self, claim: Claim, size: int, max_bytes: int) -> None:
        """Past `max_bytes` the run's oldest results go, down to half of it, so that this is seldom slow."""
        with self._mutex:
            if (total := self._kept_bytes.pop(claim.folder, None)) is not None:
                total = self._kept_bytes[claim.folder] = total + size
        if total is None or total > max_bytes:
            total = self._drop(claim.org, claim.folder, max_bytes, max_bytes // 2, spare=1)
            self._remember(claim.folder, total)

    def _remember(self, folder: str, total: int) -> None:
        with self._mutex:
            self._kept_bytes[folder] = total
            if len(self._kept_bytes) > _RUNS_COUNTED:
                del self._kept_bytes[next(iter(self._kept_bytes))]

    def drop_all(self, claim: Claim) -> None:
        self._drop(claim.org, claim.folder, 0, 0, spare=0)

    def drop_until(self, org: str, run: Path, mtime_ns: int) -> None:
        for path, size in _results(f"{run}/ops"):
            if os.stat(path).st_mtime_ns <= mtime_ns:
                self._expire(org, path, size)

    def _expire(self, org: str, path: str, size: int) -> None:
        # Cut in place, a claim that was flushed stays so.
        with contextlib.suppress(FileNotFoundError), open(path, "r+b", buffering=0) as file:
            length = file.read(_HEAD_MAX_BYTES).find(b"\n") + 1
            os.pwrite(file.fileno(), EXPIRED + b"\n", length)
            self._budget.add(org, blocks(file.truncate(length + len(EXPIRED) + 1)) - blocks(size))

    def _drop(self, org: str, folder: str, above: int, down_to: int, spare: int) -> int:
        """Returns how many bytes of results are left."""
        with self._dropping[hash(folder) % len(self._dropping)]:
            results = _results(folder)
            total = sum(size for _, size in results)
            for path, size in results[: len(results) - spare] if total > above else ():
                if total <= down_to:
                    break
                self._expire(org, path, size)
                total -= size
            return total


def _results(folder: str) -> list[tuple[str, int]]:
    """The path and size of each outcome that holds a result, oldest first."""
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        found = sorted((entry.stat().st_mtime_ns, entry.path, entry.stat().st_size) for entry in entries)
        return [(path, size) for _, path, size in found if size > _HEAD_MAX_BYTES]
    return []


def weigh(run: Path) -> int:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(run / "ops") as entries:
        return _FOLDERS_BYTES + sum(blocks(entry.stat().st_size) for entry in entries)
    return 0
