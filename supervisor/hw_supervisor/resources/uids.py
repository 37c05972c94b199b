"""A host uid for each operation and each lasting folder, so that two runs never own anything in common."""

import contextlib
import fcntl
import itertools
import os
import secrets
import struct
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from hw_supervisor import linux
from hw_supervisor.policy.findings import ENFORCING, EVERY_MODE, Finding

#: Byte N is locked while uid N is leased, by any supervisor on this host.
LOCK_FILE = Path("/run/humanwork-sandbox/uids.lock")
_FLOCK = struct.Struct("hhqqi4x")
_NEEDED = ("CAP_CHOWN", "CAP_SETGID", "CAP_SETUID")


def check(uids: range) -> Iterator[Finding]:
    privileged = linux.is_privileged()
    missing = linux.missing_capabilities(*_NEEDED)
    yield Finding(
        "uid_leases_unavailable",
        EVERY_MODE if privileged else ENFORCING,
        "each operation can get a uid of its own",
        f"this process lacks {', '.join(missing)}" if missing else None,
        "run the supervisor under the shipped systemd unit, or as root with those capabilities",
    )
    if privileged:
        mapped = all(_covers(name, uids) for name in ("uid_map", "gid_map"))
        yield Finding(
            "uid_range_unmapped",
            EVERY_MODE,
            "the leased uids exist in this user namespace",
            None if mapped else f"this container does not map the ids {uids[0]} to {uids[-1]}",
            "set supervisor.firstUid and uidCount to unused ids from /proc/self/uid_map, or run as an ordinary user",
        )


def _covers(name: str, uids: range) -> bool:
    rows = [[int(word) for word in line.split()] for line in linux.read_text(f"/proc/self/{name}").splitlines()]
    return any(first <= uids[0] and uids[-1] < first + count for first, _, count in rows)


class NoUidLeft(Exception):
    pass


class LeasedUids:
    unenforced: tuple[str, ...] = ()

    def __init__(self, uids: range) -> None:
        self._uids = uids
        self._next = 0
        #: How many holders each leased uid has: a lasting folder shares its uid with the operation on it.
        self._held: Counter[int] = Counter()
        self._mutex = threading.Lock()
        self._fd: int | None = None

    @property
    def leased(self) -> int:
        return len(self._held)

    def _lock(self, uid: int, kind: int) -> None:
        if self._fd is None:
            LOCK_FILE.parent.mkdir(exist_ok=True)
            self._fd = os.open(LOCK_FILE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        fcntl.fcntl(self._fd, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, uid, 1, 0))

    def acquire(self) -> int | None:
        """Takes them in turn, so that a uid rests for as long as it can."""
        with self._mutex:
            for _ in self._uids:
                uid = self._uids[self._next]
                self._next = (self._next + 1) % len(self._uids)
                if self._take(uid):
                    return uid
        raise OSError("every uid is leased; raise supervisor.uidCount")

    def acquire_lasting(self) -> int | None:
        """From the upper half, so that folders cannot starve operations.

        At random, because another supervisor's folder keeps its uid while that supervisor is stopped.
        """
        upper = self._uids[(len(self._uids) + 1) // 2 :]
        first = secrets.randbelow(len(upper) or 1)
        with self._mutex:
            for uid in itertools.chain(upper[first:], upper[:first]):
                if self._take(uid):
                    return uid
        raise NoUidLeft

    def _take(self, uid: int) -> bool:
        if uid not in self._held:
            with contextlib.suppress(BlockingIOError):
                self._lock(uid, fcntl.F_WRLCK)
                self._held[uid] = 1
                return True
        return False

    def share(self, uid: int | None) -> int | None:
        """Adds a holder to a folder's uid."""
        if uid is not None:
            self.reserve(uid)
        return uid

    def is_ours(self, uid: int) -> bool:
        """For a uid that is held. Another supervisor may have taken it while this one was stopped."""
        with self._mutex, contextlib.suppress(BlockingIOError):
            self._lock(uid, fcntl.F_WRLCK)
            return True
        return False

    def reserve(self, uid: int) -> None:
        """Keeps out of use a uid that still owns something."""
        with self._mutex, contextlib.suppress(BlockingIOError):
            self._held[uid] += 1
            self._lock(uid, fcntl.F_WRLCK)

    def release(self, uid: int) -> None:
        with self._mutex:
            self._held[uid] -= 1
            if self._held[uid] <= 0:
                self._lock(uid, fcntl.F_UNLCK)
                del self._held[uid]


class OwnUid:
    """An unprivileged supervisor has one uid to give: its own."""

    unenforced: tuple[str, ...] = ("hostUid",)
    leased = 0

    def acquire(self) -> int | None:
        return None

    def acquire_lasting(self) -> int | None:
        return None

    def share(self, uid: int | None) -> int | None:
        return None

    def is_ours(self, uid: int) -> bool:
        return False

    def reserve(self, uid: int) -> None:
        pass

    def release(self, uid: int) -> None:
        pass
