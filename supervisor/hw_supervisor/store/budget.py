"""The bytes of all the stores together, and each org's share of them, counted in whole blocks as the disk does."""

import itertools
import os
import threading
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from hw_spec.limits import MIB
from hw_supervisor.linux import BLOCK_BYTES
from hw_supervisor.policy.endings import stores_full

_CLOSED_MIN_BYTES = 64 * MIB


class RunKey(NamedTuple):
    org: str
    run: str


def blocks(size: int) -> int:
    return size + -size % BLOCK_BYTES


class Budget:
    """A closed run keeps only the record of its dispatches. That is counted apart, so closing frees all its room."""

    def __init__(self, folder: Path, max_bytes: int | None, org_share_percent: int) -> None:
        disk = os.statvfs(folder)
        self.max_bytes = max_bytes or disk.f_blocks * disk.f_frsize // 2
        self.used_bytes = 0
        self._org_max_bytes = self.max_bytes * org_share_percent // 100
        self._closed_max_bytes = max(self.max_bytes // 4, _CLOSED_MIN_BYTES)
        self._by_org: Counter[str] = Counter()
        self._open: Counter[RunKey] = Counter()
        self._closed: dict[RunKey, int] = {}  # oldest first
        self._folders: dict[RunKey, int] = {}  # counted in `_open` too
        self._mutex = threading.Lock()

    def room(self, org: str) -> int:
        return min(self.max_bytes - self.used_bytes, self._org_max_bytes - self._by_org[org])

    def is_overdrawn(self, org: str, apart_from_bytes: int = 0) -> bool:
        """Reads and cancels leave a few blocks each. They go on past the cap, so that a full run can be saved."""
        return self.room(org) + apart_from_bytes < -max(MIB, self.max_bytes // 20)

    def folder_bytes(self, run: RunKey) -> int:
        return self._folders.get(run, 0)

    def set_folder(self, run: RunKey, size: int) -> None:
        """Counts a run's lasting folder at the size that it now has."""
        with self._mutex:
            self._add(run, size - self._folders.pop(run, 0))
            if size:
                self._folders[run] = size

    def take(self, run: RunKey, size: int) -> None:
        """Counts `size` bytes, or raises the Ending that says there is no room for them."""
        with self._mutex:
            if size > max(self.room(run.org), 0):
                raise stores_full()
            self._add(run, size)

    def add(self, run: RunKey, size: int) -> None:
        """Counts a change that is not refused."""
        with self._mutex:
            self._add(run, size)

    def close(self, run: RunKey) -> None:
        with self._mutex:
            if run not in self._closed:
                size = self._open[run]
                self._add(run, -size)
                self._closed[run] = size

    def is_closed(self, run: RunKey) -> bool:
        return run in self._closed

    def forget(self, run: RunKey) -> None:
        with self._mutex:
            self._closed.pop(run, None)
            self._folders.pop(run, None)
            self._add(run, -self._open[run])

    def oldest_closed_runs(self, count: int) -> list[RunKey]:
        with self._mutex:
            return list(itertools.islice(self._closed, count))

    def surplus_closed_runs(self) -> list[RunKey]:
        """The closed runs that must go before their TTL: the oldest of each org that has more than an equal share."""
        with self._mutex:
            closed = self._closed.copy()
        by_org: Counter[str] = Counter()
        for run, size in closed.items():
            by_org[run.org] += size
        excess, surplus = by_org.total() - self._closed_max_bytes, []
        for run, size in closed.items():
            if excess > 0 and by_org[run.org] * len(by_org) > self._closed_max_bytes:
                surplus.append(run)
                by_org[run.org] -= size
                excess -= size
        return surplus

    def _add(self, run: RunKey, size: int) -> None:
        if run in self._closed:
            self._closed[run] += size
            return
        self.used_bytes += size
        self._by_org[run.org] += size
        self._open[run] += size
        if not self._by_org[run.org]:
            del self._by_org[run.org]
        if not self._open[run]:
            del self._open[run]
