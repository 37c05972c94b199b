"""One run's files: showing them to a sandbox, and adding to them."""

import contextlib
import errno
import os
import secrets
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from hw_spec.manifest import StorePolicy
from hw_spec.reasons import Reason
from hw_supervisor import linux
from hw_supervisor.locks import KeyedLocks
from hw_supervisor.policy.endings import Ending
from hw_supervisor.store import views
from hw_supervisor.store.blobs import Blobs, damaged
from hw_supervisor.store.budget import Budget, RunKey, blocks
from hw_supervisor.store.folder_notes import FolderNotes
from hw_supervisor.store.index import FEW_ENTRIES, Change, Files, Index, Stored
from hw_supervisor.store.index_file import IndexFile
from hw_supervisor.store.outbox import Outbox
from hw_supervisor.store.views import View

#: Chooses the paths that an operation is shown.
Selection = Callable[[Index], Sequence[str]]

_SPARE_VIEW_SECONDS = 10


class LastingFolders(Protocol):
    """`resources/folders.py`. A folder lives as long as its run's store."""

    def on_disk(self) -> list[tuple[str, str]]: ...

    def create(self, key: RunKey) -> None: ...

    def remove(self, key: RunKey) -> None: ...


@dataclass(frozen=True)
class Shared:
    """What all the stores have in common."""

    #: A reload can change the policy.
    policy: Callable[[], StorePolicy]
    set_quota: Callable[[Path, StorePolicy], None]
    budget: Budget
    #: By org. Each piece of bulk work takes its org's turn, so one org occupies one thread's worth of the daemon.
    turns: KeyedLocks
    folders: LastingFolders
    outbox: Outbox


@dataclass(frozen=True)
class Snapshot:
    """The run as one operation sees it."""

    #: The `inputHash`, of the run's whole list of files. None if that list is lost.
    hash: str | None
    #: The files that it is shown.
    files: Files
    #: The tree that was lent to it, unless they were linked for it alone.
    view: View | None = None


class RunStore:
    def __init__(self, key: RunKey, path: Path, index: Index, file: IndexFile, shared: Shared) -> None:
        self.key = key
        self.path = path
        self.index = index
        self._file = file
        self._shared = shared
        self._turn = shared.turns[key.org]
        self.blobs = Blobs(path / "files/blobs", key, shared.budget, self._turn)
        self.notes = FolderNotes(path / "files")
        self._views_folder = path / "files/views"
        self._views: weakref.WeakSet[View] = weakref.WeakSet()
        self._idle_views: list[View] = []
        self._is_prepared = False
        #: True for the empty stand-in with which a run is closed whose index cannot be read.
        self.is_stand_in = False
        self._mutex = threading.Lock()

    @property
    def is_large(self) -> bool:
        return len(self.index.files) > FEW_ENTRIES

    def link_into(self, place: Path, select: Selection | None) -> Snapshot:
        """Links the selected files, or all of them, into the empty folder `place`. Raises the Ending for damage."""
        with self._mutex:
            self._require_open()
            files = {path: self.index.files[path] for path in (select(self.index) if select else self.index.files)}
            if files:
                self._prepare()
                views.link(place, views.names_of(files), self.index, self.blobs, self._turn)
                self._require_intact(place, files)
            return Snapshot(None if self.is_stand_in else self.index.hash, files)

    def lend(self) -> Snapshot:
        """A view of all the files, for a slot to move in. Raises the Ending for damage. `take_back` must follow."""
        with self._mutex:
            self._require_open()
            self._prepare()
            is_new, home = not self._idle_views, self._views_folder / secrets.token_hex(8)
            with self._within_quota():
                view = View(home, self.index) if is_new else self._idle_views.pop()
            try:
                with self._within_quota():
                    view.update(self.index, self.blobs, self._turn, is_new)
                self._require_intact(view.home, self.index.files)
            except BaseException:
                shutil.rmtree(view.home, ignore_errors=True)
                raise
            self._views.add(view)
            return Snapshot(self.index.hash, self.index.files.copy(), view)

    def require_still_intact(self, snapshot: Snapshot, place: Path) -> None:
        """After a program has run on the files at `place`. Raises the Ending if one was damaged meanwhile."""
        if snapshot.files:
            with self._mutex:
                self._require_intact(place, snapshot.files, has_run=True)

    def take_back(self, snapshot: Snapshot, place: Path | None) -> None:
        """`place` is the slot's input, if there is a slot. Whatever cannot be taken back goes with that slot."""
        if snapshot.view:
            self._take_back_view(snapshot.view, place)
        elif place and snapshot.files:
            with self._mutex:
                views.unlink(place, snapshot.files, self.blobs, self._turn)

    def _take_back_view(self, view: View, place: Path | None) -> None:
        with self._mutex, contextlib.suppress(OSError):
            if place and linux.is_gone(view.home):
                place.rename(view.home)
            try:
                view.update(self.index, self.blobs, self._turn)  # lets go of replaced files
            except OSError:
                shutil.rmtree(view.home)
            else:
                view.idle_since = time.monotonic()
                self._idle_views.append(view)

    def drop_spare_views(self) -> None:
        """Keeps one view, and those that operations running side by side have used lately."""
        while len(self._idle_views) > 1 and self._mutex.acquire(blocking=False):
            try:
                if len(self._idle_views) < 2 or time.monotonic() - self._idle_views[0].idle_since < _SPARE_VIEW_SECONDS:
                    return
                spare = self._idle_views.pop(0)
                views.unlink(spare.home, self.index.files, self.blobs, self._turn)
                shutil.rmtree(spare.home, ignore_errors=True)
            finally:
                self._mutex.release()

    def open_file(self, path: str, sha256: str) -> int | None:
        """A descriptor of that file, if the run still lists it with this hash and it is not damaged."""
        with self._mutex:
            if (file := self.index.files.get(path)) and file.sha256 == sha256:
                blob = f"{self.blobs.folder}/{file.blob}"
                if not self.blobs.changed(self.blobs.folder, {file.blob: file}) or self.blobs.is_intact(blob, file):
                    return os.open(blob, os.O_RDONLY)
        return None

    def write_blob(self, pieces: Iterable[bytes], size: int, executable: bool) -> Stored:
        """Stores the content of a new file. It belongs to no path until `commit`."""
        self._shared.budget.take(self.key, blocks(size))
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._shared.budget.add, self.key, -blocks(size))
            with self._within_quota():
                with self._mutex:
                    self._require_open(keeping=True)
                    self._prepare()
                    name, file = self.blobs.create(executable)
                on_failure.callback((self.blobs.folder / name).unlink, missing_ok=True)
                stored = self.blobs.fill(name, file, pieces, executable)
            on_failure.pop_all()
        return stored

    def commit(self, new: Files) -> None:
        """Adds all of `new` durably, or raises and adds none of it."""
        # Each by itself: syncfs would wait for every neighbour's throttled writes.
        try:
            if names := [file.blob for file in new.values() if file.blob]:
                for path in (*(self.blobs.folder / name for name in names), self.blobs.folder):
                    linux.flush(path)
        except FileNotFoundError:
            self._require_open(keeping=True)
            raise
        with self._mutex:
            self._require_open(keeping=True)
            change = self.index.adding(new)
            replaced = self._record(change)
            for view in self._views:
                view.outdated |= views.names_of(change)
        self.blobs.discard(replaced.values())

    def close_for_good(self) -> None:
        """Deletes the files. The index stays until the TTL, so that a late dispatch finds the run closed."""
        with self._mutex:
            before, after = self.index, Index(self.index.store_id, self.index.specialist_id, closed=True)
            self._file.rewrite(after)
            self.index = after
            self._shared.budget.add(self.key, weigh_files(after) - weigh_files(before))
            self._shared.budget.set_folder(self.key, 0)
            self._shared.budget.close(self.key)
        self.delete_content()

    def delete_content(self) -> None:
        """Needs no room on the disk. Until the run is closed, its index lists the files, and they count as damaged."""
        with self._mutex:
            self._idle_views.clear()
            if not linux.is_gone(self.path / "files"):
                shutil.rmtree(self.path / "files")
            self._shared.outbox.drop_sent(self.key, unsent_too=True)
            self._shared.folders.remove(self.key)

    def save_as_version_1(self) -> None:
        with self._mutex:
            if not self._file.is_version_1:
                self._file.rewrite(self.index)

    def _record(self, change: Change) -> Change:
        """Applies the change in memory and on the disk, and returns what it replaced."""
        index, policy, budget = self.index, self._shared.policy(), self._shared.budget
        before = index.overhead_bytes
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(index.apply, replaced := index.apply(change))
            if index.size_bytes > policy.max_bytes or index.file_count + len(index.folders) > policy.max_entries:
                raise self._full()
            budget.take(self.key, growth := index.overhead_bytes - before)
            on_failure.callback(budget.add, self.key, -growth)
            self._file.record(index, change)
            on_failure.pop_all()
        return replaced

    def _prepare(self) -> None:
        """Makes the folders for files on first need, and drops what a crash left unlisted."""
        if self._is_prepared and self.blobs.folder.is_dir() and self._views_folder.is_dir():
            return
        self.blobs.folder.parent.mkdir(exist_ok=True)
        self._shared.set_quota(self.blobs.folder.parent, self._shared.policy())
        self.blobs.folder.mkdir(exist_ok=True)
        self._idle_views.clear()
        shutil.rmtree(self._views_folder, ignore_errors=True)
        self._views_folder.mkdir()
        for name in set(os.listdir(self.blobs.folder)) - {file.blob for file in self.index.files.values()}:
            with contextlib.suppress(IsADirectoryError):
                (self.blobs.folder / name).unlink()
        self._is_prepared = True

    def _require_intact(self, tree: Path, files: Files, has_run: bool = False) -> None:
        """Hashes every file of a small run. In a larger one, it hashes those that have changed since they last were."""
        suspects = list(files) if self.index.is_small else self.blobs.changed(tree, files)
        suspects = [path for path in suspects if files[path].blob]
        if paths := [path for path in suspects if not self.blobs.is_intact(f"{tree}/{path}", files[path])]:
            raise damaged(sorted(paths), has_run)

    def _require_open(self, keeping: bool = False) -> None:
        if self.index.closed:
            consequence = "these files were not kept" if keeping else "nothing ran"
            raise Ending(Reason.CANCELLED, f"The run was closed meanwhile, so {consequence}.")

    @contextlib.contextmanager
    def _within_quota(self) -> Iterator[None]:
        """XFS answers ENOSPC for a quota too, so the quota and the disk are looked at before anything is freed."""
        try:
            yield
        except OSError as error:
            if error.errno == errno.EDQUOT or (
                error.errno == errno.ENOSPC
                and linux.disk_is_full(self.path / "files")
                and not linux.disk_is_full(self.path)
            ):
                raise self._full() from None
            raise

    def _full(self) -> Ending:
        policy = self._shared.policy()
        return Ending(
            Reason.RUN_STORE_FULL,
            f"A run may keep {policy.max_bytes} bytes in {policy.max_entries} files and folders, so "
            "this operation's files were not kept. Overwrite large files with empty ones, or start a new run.",
        )


def weigh_files(index: Index) -> int:
    """What the budget counts for a run's files and their index."""
    return index.overhead_bytes + sum(blocks(file.size) for file in index.files.values())
