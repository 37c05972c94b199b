"""What became of each dispatch of a run, so that none runs twice.

`ops/<opId>` is a line with the format's version and the dispatchHash, written before the gate opens, and then a
line with the result. The second line is missing if a crash came between, and `expired` once the result has been
dropped. A cancel that overtook its dispatch leaves `barred` in place of the hash. A result's CRC-32 is kept in an
extended attribute, where the file system has them.
"""

import contextlib
import os
import re
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from hw_spec.dispatch import OperationKey
from hw_spec.limits import KIB, MIB
from hw_supervisor import linux
from hw_supervisor.locks import KeyedLocks, Lock
from hw_supervisor.store.budget import Budget, RunKey, blocks

BARRED = "barred"
#: A result up to this size is kept even when the stores are full; a download needs its own.
SMALL_BYTES = 16 * KIB

_HEAD = re.compile(rb"1 (sha256:[0-9a-f]{64}|barred)\n")
_HEAD_MAX_BYTES = 128
_EXPIRED = b"expired\n"
_CHECKSUM = "user.humanwork.crc32"
_PIECE_BYTES = 256 * KIB
_RUNS_COUNTED = 4096
#: Results that the disk has refused wait in memory: each up to this size, and all together.
_UNWRITTEN_EACH_BYTES, _UNWRITTEN_MAX_BYTES = MIB, 32 * MIB
#: The run's folder and its `ops`.
_FOLDERS_BYTES = 2 * linux.BLOCK_BYTES


class Outcome:
    """One open outcome file. It is closed with the last reference to it."""

    def __init__(self, fd: int, turn: Lock, unwritten: bytes | None = None) -> None:
        """`unwritten` is its result, if the disk has not taken that yet."""
        self._fd = fd
        self._unwritten = unwritten
        self._turn = turn
        weakref.finalize(self, os.close, fd).atexit = False
        head = _HEAD.match(os.pread(fd, _HEAD_MAX_BYTES, 0))
        #: None where a crash came before it was written, or it is damaged, or a newer release wrote it.
        self.dispatch_hash = head[1].decode() if head else None
        self._start = head.end() if head else 0
        self.size_bytes = len(unwritten) if unwritten else os.fstat(fd).st_size - self._start - 1

    def state(self) -> Literal["kept", "unfinished", "expired", "damaged"]:
        """Reads the whole result, in pieces."""
        if self._unwritten:
            return "kept"
        checksum, has_hole = 0, False
        for piece in self.pieces():
            checksum, has_hole = zlib.crc32(piece, checksum), has_hole or b"\0" in piece
        if self.dispatch_hash and os.pread(self._fd, len(_EXPIRED), self._start) == _EXPIRED:
            return "expired"  # also if it was dropped while it was being read
        expected = None
        with contextlib.suppress(OSError):
            expected = os.getxattr(self._fd, _CHECKSUM)
        is_whole = self.size_bytes > 0 and os.pread(self._fd, 2, self._start + self.size_bytes - 1) == b"}\n"
        if not (self.dispatch_hash and is_whole):
            return "damaged" if expected else "unfinished"  # a checksum shows that a result was once here
        return "kept" if not has_hole and expected in (None, checksum.to_bytes(4)) else "damaged"

    def pieces(self) -> Iterator[bytes]:
        """The result's JSON. It ends early if the result is dropped meanwhile."""
        if self._unwritten:
            yield self._unwritten
            return
        for offset in range(0, self.size_bytes, _PIECE_BYTES):
            with self._turn:
                piece = os.pread(self._fd, min(_PIECE_BYTES, self.size_bytes - offset), self._start + offset)
            yield piece


@dataclass(frozen=True)
class Claim:
    """An outcome that has no result yet. While it exists, its dispatch is not run again."""

    run: RunKey
    path: Path
    fd: int
    size: int

    def flush(self) -> None:
        """Makes the claim outlast a power cut. Needed only before the operation has an effect that would."""
        os.fsync(self.fd)
        for folder in self.path.parents[:4]:
            linux.flush(folder)

    def close(self) -> None:
        os.close(self.fd)


class Outcomes:
    def __init__(self, folder: Path, budget: Budget, turns: KeyedLocks, max_bytes: Callable[[], int]) -> None:
        """`max_bytes` says how much each run's results may take."""
        self._stores = folder
        self._budget = budget
        self._turns = turns
        self._max_bytes = max_bytes
        self._locks = KeyedLocks()  # by run
        self._kept_bytes: dict[RunKey, int] = {}  # of the runs that were used last
        self._unwritten: dict[OperationKey, bytes] = {}
        self._mutex = threading.Lock()

    def _folder(self, run: RunKey) -> Path:
        return self._stores.joinpath(*run, "ops")

    def find(self, key: OperationKey) -> Outcome | None:
        unwritten = None if self._budget.is_closed(RunKey(key.org, key.run)) else self._unwritten.get(key)
        try:
            fd = os.open(f"{self._stores}/{key.org}/{key.run}/ops/{key.op}", os.O_RDONLY | os.O_NONBLOCK)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Outcome(fd, self._turns[key.org], unwritten)

    def claim(self, key: OperationKey, dispatch_hash: str) -> Claim:
        """The caller has seen that there is no such outcome, and keeps others from making one."""
        run, head = RunKey(key.org, key.run), f"1 {dispatch_hash}\n".encode()
        path = self._folder(run) / key.op
        if linux.make_folders(str(path.parent)):
            self._budget.add(run, _FOLDERS_BYTES)
            self._remember(run, 0)
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            linux.write_all(fd, head)
        except OSError:
            os.close(fd)
            os.unlink(path)
            raise
        self._budget.add(run, blocks(len(head)))
        return Claim(run, path, fd, len(head))

    def withdraw(self, claim: Claim) -> None:
        """For a dispatch that did not run, and is to be judged afresh if it is sent again."""
        claim.path.unlink()
        self._budget.add(claim.run, -blocks(claim.size))

    def keep(self, claim: Claim, size: int, pieces: Callable[[], Iterable[bytes]], closes_run: bool = False) -> None:
        """Adds the result to its claim. Raises OSError if the disk refuses it.

        The file then says `expired`. A result that is not too large stays in memory, until `write_unwritten` succeeds.
        """
        with self._locks[claim.run]:
            if closes_run:
                self._drop_oldest(claim.run, above=0, down_to=0, spare=0)
            has_room = size <= max(SMALL_BYTES, self._budget.room(claim.run.org))
            # A closed run keeps no output.
            if not has_room or (self._budget.is_closed(claim.run) and not closes_run):
                _mark_expired(claim.fd, claim.size)
                return
            try:
                _write_result(claim, pieces())
            except OSError:
                if size <= _UNWRITTEN_EACH_BYTES:
                    self._hold_unwritten(OperationKey(*claim.run, claim.path.name), b"".join(pieces()))
                _mark_expired(claim.fd, claim.size)
                raise
            self._budget.add(claim.run, blocks(claim.size + size + 1) - blocks(claim.size))
            self._count(claim.run, size)

    def write_unwritten(self) -> None:
        """Offers the disk once more each result that it has refused."""
        for key, result in self._unwritten.copy().items():
            run = RunKey(key.org, key.run)
            try:
                with open(path := self._folder(run) / key.op, "r+b", buffering=0) as file:
                    if head := _HEAD.match(file.read(_HEAD_MAX_BYTES)):
                        self.keep(Claim(run, path, file.fileno(), head.end()), len(result), partial(list, [result]))
            except FileNotFoundError:  # its run has expired
                pass
            except OSError:
                return
            with self._mutex:
                del self._unwritten[key]

    def _hold_unwritten(self, key: OperationKey, result: bytes) -> None:
        with self._mutex:
            if sum(map(len, self._unwritten.values())) + len(result) <= _UNWRITTEN_MAX_BYTES:
                self._unwritten[key] = result

    def drop_older_than(self, run: RunKey, mtime_ns: int) -> None:
        for written, path, size in _results(self._folder(run)):
            if written < mtime_ns:
                self._drop(run, path, size)

    def weigh(self, run: RunKey) -> int:
        """What the budget counts for a run's outcomes."""
        with contextlib.suppress(OSError), os.scandir(self._folder(run)) as entries:
            return _FOLDERS_BYTES + sum(blocks(entry.stat().st_size) for entry in entries)
        return 0

    def _count(self, run: RunKey, size: int) -> None:
        """Past the cap the run's oldest results go, down to half of it, so that this is seldom slow."""
        most, total = self._max_bytes(), self._kept_bytes.get(run)
        if total is None or (total := total + size) > most:
            total = self._drop_oldest(run, above=most, down_to=most // 2, spare=1)
        self._remember(run, total)

    def _remember(self, run: RunKey, total: int) -> None:
        with self._mutex:
            self._kept_bytes.pop(run, None)
            self._kept_bytes[run] = total
            if len(self._kept_bytes) > _RUNS_COUNTED:
                del self._kept_bytes[next(iter(self._kept_bytes))]

    def _drop_oldest(self, run: RunKey, above: int, down_to: int, spare: int) -> int:
        """Returns how many bytes of results are left."""
        results = _results(self._folder(run))
        total = sum(size for _, _, size in results)
        for _, path, size in results[: len(results) - spare] if total > above else ():
            if total <= down_to:
                break
            self._drop(run, path, size)
            total -= size
        return total

    def _drop(self, run: RunKey, path: str, size: int) -> None:
        """The file is cut in place, which needs no room, and leaves a claim that was flushed on the disk."""
        with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
            head = _HEAD.match(file.read(_HEAD_MAX_BYTES))
            _mark_expired(file.fileno(), head.end() if head else 0)
            self._budget.add(run, linux.BLOCK_BYTES - blocks(size))


def _write_result(claim: Claim, pieces: Iterable[bytes]) -> None:
    checksum = 0
    os.lseek(claim.fd, claim.size, os.SEEK_SET)
    for piece in pieces:
        linux.write_all(claim.fd, piece)
        checksum = zlib.crc32(piece, checksum)
    linux.write_all(claim.fd, b"\n")
    with contextlib.suppress(OSError):
        os.setxattr(claim.fd, _CHECKSUM, checksum.to_bytes(4))


def _mark_expired(fd: int, head_bytes: int) -> None:
    os.pwrite(fd, _EXPIRED, head_bytes)
    os.ftruncate(fd, head_bytes + len(_EXPIRED))


def _results(folder: Path) -> list[tuple[int, str, int]]:
    """The mtime, path and size of each outcome that holds a result, oldest first."""
    found = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if (status := entry.stat()).st_size > _HEAD_MAX_BYTES:
                    found.append((status.st_mtime_ns, entry.path, status.st_size))
    return sorted(found)
