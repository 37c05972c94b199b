"""Content that an operation has read from a lasting folder, until its caller has fetched it.

A later operation may change the folder, and only a sandbox may read from it, so a download is sent from a copy.
"""

import contextlib
import errno
import hashlib
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from hw_spec.dispatch import OperationKey
from hw_supervisor.linux.spool import Spool
from hw_supervisor.store.budget import Budget, RunKey

_KEPT_SECONDS = 120
#: Each may hold a descriptor.
_KEPT_MAX = 128


class Parcel(Spool):
    """A spool that is hashed, and counted in the stores' budget, as it grows."""

    def __init__(self, folder: Path, budget: Budget, org: str) -> None:
        super().__init__(folder)
        self._budget, self._account = budget, RunKey(org, "")
        self._hash = hashlib.sha256()
        self.is_kept = self.is_sent = False

    @property
    def sha256(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"

    def append(self, data: bytes) -> None:
        if self._budget.is_overdrawn(self._account.org):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        super().append(data)
        self._hash.update(data)
        self._budget.add(self._account, len(data))

    def uncount(self) -> None:
        self._budget.add(self._account, -self.size)


class Outbox:
    def __init__(self, folder: Path, budget: Budget) -> None:
        self._folder = folder
        self._budget = budget
        self._kept: dict[OperationKey, tuple[Parcel, float]] = {}  # oldest first
        self._mutex = threading.Lock()

    @contextlib.contextmanager
    def filling(self, key: OperationKey) -> Iterator[Parcel]:
        """A new parcel, which is dropped at the end unless `keep` has been given it."""
        parcel = Parcel(self._folder, self._budget, key.org)
        try:
            yield parcel
        finally:
            if not parcel.is_kept:
                parcel.uncount()

    def keep(self, key: OperationKey, parcel: Parcel) -> None:
        """Past the cap, the org that has the most loses its oldest."""
        with self._mutex:
            if len(self._kept) >= _KEPT_MAX:
                [(org, _)] = Counter(each.org for each in self._kept).most_common(1)
                self._drop([next(each for each in self._kept if each.org == org)])
            parcel.is_kept = True
            self._kept[key] = parcel, time.monotonic()

    def find(self, key: OperationKey) -> Parcel | None:
        return self._kept.get(key, (None,))[0]

    def note_sent(self, key: OperationKey) -> None:
        if parcel := self.find(key):
            parcel.is_sent = True

    def drop_sent(self, run: RunKey, unsent_too: bool = False) -> None:
        """The run's next operation shows that its caller has no more need of what was sent."""
        with self._mutex:
            own = [(key, parcel) for key, (parcel, _) in self._kept.items() if key[:2] == run]
            self._drop([key for key, parcel in own if parcel.is_sent or unsent_too])

    def expire(self) -> None:
        with self._mutex:
            self._drop([key for key, (_, since) in self._kept.items() if time.monotonic() - since > _KEPT_SECONDS])

    def _drop(self, keys: list[OperationKey]) -> None:
        for key in keys:
            self._kept.pop(key)[0].uncount()
