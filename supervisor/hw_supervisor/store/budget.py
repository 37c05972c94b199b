"""The bytes of all the stores together, and each org's share of them, counted in whole blocks as the disk does."""

import os
import threading
from collections import Counter
from pathlib import Path

from hw_spec.limits import MIB
from hw_spec.reasons import Reason
from hw_supervisor.endings import Ending
from hw_supervisor.linux import BLOCK_BYTES


def blocks(size: int) -> int:
    return size + -size % BLOCK_BYTES


class Budget:
    def __init__(self, folder: Path, max_bytes: int | None, org_share_percent: int) -> None:
        disk = os.statvfs(folder)
        self.max_bytes = max_bytes or disk.f_blocks * disk.f_frsize // 2
        self.used_bytes = 0
        self._org_max_bytes = self.max_bytes * org_share_percent // 100
        self._by_org: Counter[str] = Counter()
        self._mutex = threading.Lock()

    def room(self, org: str) -> int:
        return min(self.max_bytes - self.used_bytes, self._org_max_bytes - self._by_org[org])

    def is_overdrawn(self, org: str) -> bool:
        """Reads and cancels leave a few blocks each. They go on past the cap, so that a full run can be saved."""
        return self.room(org) < -max(MIB, self.max_bytes // 20)

    def take(self, org: str, size: int) -> None:
        with self._mutex:
            if size > max(self.room(org), 0):
                raise spent()
            self._add(org, size)

    def add(self, org: str, size: int) -> None:
        """Counts a change that is not refused."""
        with self._mutex:
            self._add(org, size)

    def _add(self, org: str, size: int) -> None:
        self.used_bytes += size
        self._by_org[org] += size
        if not self._by_org[org]:
            del self._by_org[org]


def spent() -> Ending:
    return Ending(
        Reason.HOST_DISK_FULL,
        "This worker's runs, or this org's, keep all that it allows. Close runs that are done, or use another worker.",
    )
