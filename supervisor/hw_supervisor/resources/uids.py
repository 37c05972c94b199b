"""A host uid for each operation, so that two sandboxes never own anything in common."""

import contextlib
import fcntl
import os
import struct
import threading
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


class LeasedUids:
    unenforced: tuple[str, ...] = ()

    def __init__(self, uids: range) -> None:
        self._uids = uids
        self._next = 0
        self._held: set[int] = set()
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
                if uid not in self._held:
                    with contextlib.suppress(BlockingIOError):
                        self._lock(uid, fcntl.F_WRLCK)
                        self._held.add(uid)
                        return uid
        raise OSError("every uid is leased; raise supervisor.uidCount")

    def reserve(self, uid: int) -> None:
        """Keeps out of use a uid that still owns something."""
        with self._mutex, contextlib.suppress(BlockingIOError):
            self._held.add(uid)
            self._lock(uid, fcntl.F_WRLCK)

    def release(self, uid: int) -> None:
        with self._mutex:
            self._lock(uid, fcntl.F_UNLCK)
            self._held.discard(uid)


class OwnUid:
    """An unprivileged supervisor has one uid to give: its own."""

    unenforced: tuple[str, ...] = ("hostUid",)
    leased = 0

    def acquire(self) -> int | None:
        return None

    def reserve(self, uid: int) -> None:
        pass

    def release(self, uid: int) -> None:
        pass
