"""One operation's use of its run's lasting folder. `hold` begins it, `execute` polls it, and `collect` ends it.

The folder is scanned before the gate opens, and again when its last process is gone. The operation has the
folder's turn all that time, so nothing else can change it.
"""

import contextlib
import os
import secrets
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace

from hw_spec.limits import FolderLimits
from hw_spec.tree import Change
from hw_supervisor import linux
from hw_supervisor.policy.endings import Ending, stores_full
from hw_supervisor.policy.folder import FolderCaps, FolderUse, Found, Scan, Size
from hw_supervisor.resources.folders import Folder
from hw_supervisor.store.budget import Budget, blocks
from hw_supervisor.store.folder_notes import Notes
from hw_supervisor.store.run_store import RunStore

#: What the budget counts for an entry beside its content: its inode.
_ENTRY_BYTES = 512
#: Polls take at most one part in this many of the time, since in development mode each walks the folder.
_POLL_SHARE = 10


@dataclass(frozen=True)
class TreeEvidence:
    """What a result says of the folder. `after` is None if a process may still have been alive, or the scan failed."""

    before: str
    after: str | None = None
    changes: tuple[Change, ...] | None = None
    changes_omitted: int | None = None
    limits: FolderLimits | None = None


@dataclass(frozen=True)
class Scanner:
    """Scans one folder, and keeps its store's notes and its weight in the budget up to date."""

    folder: Folder
    store: RunStore
    budget: Budget
    index: int
    #: No scan reads more than this.
    most: Size

    def scan(self) -> tuple[Scan, str]:
        """With the tree's hash, or else the random name that stands for one."""
        scan, name = self.folder.walker.scan(self.index, self.most), None
        if scan.hash is None:
            name = self.store.notes.load().unhashed_name or f"unhashed:{secrets.token_hex(32)}"
        weight = self.count(scan.size.at_least(self.folder.quota.counted()))
        with contextlib.suppress(OSError):  # a name that is not kept is only never matched
            self.store.notes.save(Notes(weight_bytes=weight, unhashed_name=name))
        return scan, scan.hash or str(name)

    def count(self, size: Size) -> int:
        weight = size.bytes + size.entries * _ENTRY_BYTES + blocks(os.fstat(self.index).st_size)
        self.budget.set_folder(self.store.key, weight)
        return weight


@dataclass(frozen=True)
class Visit:
    scanner: Scanner
    use: FolderUse
    found: Found
    tree_hash: str
    scan_seconds: float

    @property
    def folder(self) -> Folder:
        return self.scanner.folder

    @property
    def untouched(self) -> TreeEvidence:
        """For an operation that never ran, or had the folder read-only."""
        changes = ((), 0) if self.found.scan.hash else (None, None)
        return TreeEvidence(self.tree_hash, self.tree_hash, *changes)

    def withdraw_name(self) -> None:
        """Before anything may write: a tree that cannot be hashed must not keep its name through a change."""
        if self.use is not FolderUse.READS:
            notes = self.scanner.store.notes
            notes.save(notes.load().model_copy(update={"unhashed_name": None}))

    def first_poll_at(self) -> float:
        return time.monotonic() + self.scan_seconds

    def poll(self) -> float:
        """Raises the Ending for a folder that has grown too large. Returns when to ask again.

        One that was too large already may stay so for now, because the program may be making room.
        """
        began, before, scanner = time.monotonic(), self.found.scan, self.scanner
        usual = Size(max(before.size.bytes, before.length_bytes), before.size.entries * (1 + (before.hash is None)))
        most = Size.of(self.found.limits).at_least(usual)
        size = self.folder.quota.poll(most)
        if size.exceeds(most):
            raise self.found.full(size.entries)
        if size.bytes > usual.bytes:
            scanner.count(size.at_least(before.size))
            if scanner.budget.is_overdrawn(scanner.store.key.org):
                raise stores_full()
        return began + _POLL_SHARE * (time.monotonic() - began)

    def end(self) -> tuple[TreeEvidence, Ending | None]:
        """Only after the last process is gone. The ending is for a folder that is left full, or without a hash."""
        if self.use is FolderUse.READS:
            return self.untouched, None
        (scan, tree_hash), found = self.scanner.scan(), self.found
        changes, omitted = None, None
        if scan.hash and scan.previous_hash == self.tree_hash:
            changes, omitted = scan.changes, scan.change_count - len(scan.changes)
        if not self.use.adds:
            return TreeEvidence(self.tree_hash, tree_hash, changes, omitted), None
        ending = found.objection(replace(scan, size=scan.size.at_least(self.folder.quota.counted())))
        return TreeEvidence(self.tree_hash, tree_hash, changes, omitted, found.limits), ending


def begin(folder: Folder, store: RunStore, budget: Budget, use: FolderUse, caps: FolderCaps, scope: ExitStack) -> Visit:
    """Scans the folder, and sets its quota: its own cap, or what the stores' budget has room for if that is less."""
    scope.callback(os.close, index := store.notes.open_index())
    scanner, began = Scanner(folder, store, budget, index, Size.of(caps.ceiling).with_margin()), time.monotonic()
    scan, tree_hash = scanner.scan()
    affordable = max(linux.BLOCK_BYTES, scan.size.bytes + max(0, budget.room(store.key.org)))
    max_bytes = min(caps.limits.max_bytes, affordable)
    limits = folder.quota.limit(FolderLimits(max_bytes=max_bytes, max_entries=caps.limits.max_entries))
    found = Found(scan, limits, is_short_of_budget=max_bytes < caps.limits.max_bytes)
    return Visit(scanner, use, found, tree_hash, time.monotonic() - began)
