"""One run's store: lending snapshots of it, and adding to it."""

import contextlib
import errno
import hashlib
import os
import secrets
import shutil
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from hw_spec.manifest import StorePolicy
from hw_spec.reasons import Reason
from hw_supervisor import linux
from hw_supervisor.endings import Ending
from hw_supervisor.resources import Disk
from hw_supervisor.root import disk_is_full
from hw_supervisor.store.budget import Budget, blocks
from hw_supervisor.store.index import Files, Index, Stored, folders

INDEX = "index.json"


@dataclass
class View:
    """A tree of hard links that shows `files`. It has one user at a time, so it never changes in use."""

    path: Path
    files: Files

    def show(self, files: Files, blobs: Path) -> None:
        if files is self.files:
            return
        had, needs = folders(self.files), folders(files)
        for name, file in self.files.items():
            if file.blob and files.get(name) != file:
                os.unlink(f"{self.path}/{name}")
        for name in sorted(had - needs, reverse=True):
            os.rmdir(f"{self.path}/{name}")
        for name in sorted(needs - had):
            os.mkdir(f"{self.path}/{name}")
        for name, file in files.items():
            if file.blob and self.files.get(name) != file:
                os.link(f"{blobs}/{file.blob}", f"{self.path}/{name}")
        self.files = files

    def move(self, path: Path) -> None:
        self.path = self.path.rename(path)


@dataclass
class Rules:
    """What every store is held to. A reload changes the policy."""

    policy: StorePolicy
    disk: Disk
    budget: Budget


class RunStore:
    def __init__(self, path: Path, index: Index, rules: Rules) -> None:
        self.path = path
        self.index = index
        self.users = 0
        self._rules = rules
        self._org = path.parent.name
        self.name = self._org, path.name
        self._idle: View | None = None
        self._furnished = False
        self._mutex = threading.Lock()

    @cached_property
    def _blobs(self) -> Path:
        return self.path / "files/blobs"

    @cached_property
    def _views(self) -> Path:
        return self.path / "files/views"

    def _furnish(self) -> None:
        """Makes room for files on first need, and drops what a crash left unlisted."""
        if self._furnished:
            return
        self._blobs.parent.mkdir(exist_ok=True)
        self._rules.disk.limit_store(self._blobs.parent, self._rules.policy)
        self._blobs.mkdir(exist_ok=True)
        shutil.rmtree(self._views, ignore_errors=True)
        self._views.mkdir()
        for name in set(os.listdir(self._blobs)) - {file.blob for file in self.index.files.values()}:
            (self._blobs / name).unlink()
        self._furnished = True

    def link_into(self, place: Path) -> Index:
        """Makes the empty folder `place` a snapshot, at the cost of one link for each file."""
        with self._mutex:
            if self.index.files:
                self._furnish()
                View(place, {}).show(self.index.files, self._blobs)
            return self.index

    def unlink_from(self, place: Path, snapshot: Index) -> None:
        View(place, snapshot.files).show({}, self._blobs)

    def open_file(self, path: str, sha256: str) -> int | None:
        """A descriptor of that file, if it still has this content."""
        with self._mutex:
            file = self.index.files.get(path)
            return os.open(self._blobs / file.blob, os.O_RDONLY) if file and file.sha256 == sha256 else None

    def close_for_good(self) -> None:
        """Deletes the files. The index stays until the TTL, so that a late dispatch finds the run closed."""
        with self._mutex:
            self._furnish()
            before, after = self.index, replace(self.index, files={}, closed=True)
            self._save(after)
            linux.flush(self.path)
            self.discard(before.files.values())
            if idle := self._idle:
                self._idle = None
                shutil.rmtree(idle.path)

    def lend(self, place: Path) -> tuple[Index, View | None]:
        """Makes `place` a snapshot. The cost follows what changed, not what the store holds."""
        with self._mutex:
            if not self.index.files:
                place.mkdir()
                return self.index, None
            self._furnish()
            view, self._idle = self._idle, None
            if view is None:
                view = View(self._views / secrets.token_hex(8), {})
                view.path.mkdir()
            try:
                with self._within_quota():
                    view.show(self.index.files, self._blobs)
                view.move(place)
            except BaseException:
                shutil.rmtree(view.path, ignore_errors=True)
                raise
            return self.index, view

    def take_back(self, view: View, place: Path) -> None:
        """Keeps one view for the next operation. Any other stays at `place`, where its slot took it, and goes too."""
        view.path = place
        with self._mutex, contextlib.suppress(OSError):
            if self._idle is None and not self.index.closed:
                view.move(self._views / secrets.token_hex(8))
                self._idle = view
                try:
                    view.show(self.index.files, self._blobs)  # lets go of replaced files
                except OSError:
                    self._idle = None
                    shutil.rmtree(view.path)

    def write_blob(self, chunks: Iterable[bytes], expected_bytes: int, executable: bool) -> Stored:
        """A fresh file, with its size and hash taken from the bytes as they are written.

        The input is bound read-only, but its mode is what `cp` gives a copy, so the owner may write.
        """
        with self._mutex:
            self._furnish()
        self._rules.budget.take(self._org, blocks(expected_bytes))
        name, total, size = secrets.token_hex(12), hashlib.sha256(), 0
        path = f"{self._blobs}/{name}"
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755 if executable else 0o644
        try:
            with self._within_quota(), open(os.open(path, flags, mode), "wb") as file:
                for chunk in chunks:
                    total.update(chunk)
                    size += file.write(chunk)
                file.flush()
                linux.start_writeback(file.fileno())
        except BaseException:
            Path(path).unlink(missing_ok=True)
            self._rules.budget.add(self._org, -blocks(expected_bytes))
            raise
        return Stored(name, size, "sha256:" + total.hexdigest(), executable)

    @contextlib.contextmanager
    def _within_quota(self) -> Iterator[None]:
        """XFS answers ENOSPC for a quota too, so the disk is looked at before anything is freed."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT) and not disk_is_full(self.path):
                raise self._full() from None
            raise

    def discard(self, files: Iterable[Stored]) -> None:
        for file in files:
            if file.blob:
                (self._blobs / file.blob).unlink(missing_ok=True)
                self._rules.budget.add(self._org, -blocks(file.size))

    def commit(self, new: Files) -> None:
        """Adds all of `new` durably, or none of it."""
        with self._mutex:
            before = self.index
            try:
                if before.closed:
                    raise Ending(Reason.CANCELLED, "The run was closed meanwhile, so these files were not kept.")
                self._furnish()
                after = before.merged(new)
                size = sum(file.size for file in after.files.values())
                entries = sum(bool(file.blob) for file in after.files.values()) + len(folders(after.files))
                if size > self._rules.policy.max_bytes or entries > self._rules.policy.max_entries:
                    raise self._full()
                # Each by itself: syncfs would wait for every neighbour's throttled writes.
                for path in (*(self._blobs / file.blob for file in new.values() if file.blob), self._blobs):
                    linux.flush(path)
                self._save(after)
            except BaseException:
                self.discard(new.values())
                raise
            linux.flush(self.path)
            self.discard(file for name, file in before.files.items() if after.files.get(name) is not file)

    def _save(self, index: Index) -> None:
        growth = index.overhead_bytes - self.index.overhead_bytes
        self._rules.budget.take(self._org, growth)
        try:
            index.save(self.path / INDEX)
        except BaseException:
            self._rules.budget.add(self._org, -growth)
            raise
        self.index = index

    def _full(self) -> Ending:
        policy = self._rules.policy
        return Ending(
            Reason.RUN_STORE_FULL,
            f"A run may keep {policy.max_bytes} bytes in {policy.max_entries} files and folders, so "
            "this operation's files were not kept. Overwrite large files with empty ones, or start a new run.",
        )
