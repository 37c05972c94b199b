"""An operation's folder, `runs/<org>/<run>/<op>/`, which is used once and then removed.

It is made in `pool/`, and moves once its sandbox belongs to an operation.

output/ logs/   the operation's, and untrusted
input/          the run's files
etc, bin        links to the runtime's shared read-only /etc and to the native programs, until bwrap has bound them
"""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from hw_spec.dispatch import OperationKey
from hw_supervisor import linux
from hw_supervisor.root import Root
from hw_supervisor.workspace import TREES, WorkspaceHelper

#: Keeps one operation from removing the run's folder while another makes its slot there.
_PARENTS = threading.Lock()


class Slot:
    def __init__(
        self, path: Path, uid: int | None, helper: WorkspaceHelper, husks: deque[int], is_claimed: bool
    ) -> None:
        self.path = path
        self.is_claimed = is_claimed
        self.uid = uid
        self.helper = helper
        self.fd = os.open(path, linux.FOLDER)
        self.removed: set[str] = set()
        self._husks = husks

    def lock(self) -> None:
        """Launchers inherit the lock. After a crash it is free only once their sandboxes are gone."""
        fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def furnish(self, etc: Path, programs: Path) -> None:
        self.lock()
        for tree in TREES:
            os.mkdir(tree, 0o700, dir_fd=self.fd)
        # Relative, and so short enough to lie in the inode. Freeing a block can wait for the disk.
        root = f"{self.path.parent.parent}/"
        os.symlink(f"../../{str(etc).removeprefix(root)}", "etc", dir_fd=self.fd)
        os.symlink(f"../../{str(programs).removeprefix(root)}", "bin", dir_fd=self.fd)

    def drop_links(self) -> None:
        for name in {"etc", "bin"} - self.removed:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=self.fd)
            self.removed.add(name)

    def hand_over(self) -> None:
        """The slot stays the supervisor's; the operation's group may only pass through it."""
        if self.uid is not None:
            os.fchown(self.fd, -1, self.uid)
            for tree in TREES:
                os.chown(tree, self.uid, self.uid, dir_fd=self.fd)

    def _remove(self, folder: str, parent: int | None = None) -> None:
        """Freeing a removed folder's block can wait for the disk, so a descriptor puts that off."""
        husk = os.open(folder, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
        try:
            os.rmdir(folder, dir_fd=parent)
        except OSError:
            os.close(husk)
            raise
        self._husks.append(husk)

    def remove_if_empty(self, name: str) -> bool:
        if name not in self.removed:
            try:
                self._remove(name, self.fd)
            except OSError as error:
                if error.errno == errno.ENOTEMPTY:
                    return False
                if error.errno != errno.ENOENT:
                    raise
            self.removed.add(name)
        return True

    def release(self) -> None:
        self.lock()
        for tree in TREES:
            if not self.remove_if_empty(tree):
                self.helper.clear(self.fd, self.uid, tree)
                os.rmdir(tree, dir_fd=self.fd)
        if not self.remove_if_empty("input"):
            shutil.rmtree("input", dir_fd=self.fd)
        self.drop_links()
        path = str(self.path)
        with _PARENTS:
            os.rmdir(path)
            if self.is_claimed:
                with contextlib.suppress(OSError):
                    self._remove(run := os.path.dirname(path))
                    self._remove(os.path.dirname(run))
            if not linux.is_gone(path):
                raise OSError(f"{path} is still there")
        self._husks.append(self.fd)


def _remove_empty_parents(slot: Path) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(slot.parent)
    with contextlib.suppress(OSError):
        os.rmdir(slot.parent.parent)


class Slots:
    def __init__(self, root: Root, helper: WorkspaceHelper) -> None:
        self._runs = root.runs
        self._pool = root.pool
        self._helper = helper
        self._husks: deque[int] = deque()

    def drop_husks(self) -> None:
        """Closes the descriptors of folders that have been emptied and removed. No answer needs to wait for that."""
        with contextlib.suppress(IndexError):
            while True:
                os.close(self._husks.pop())

    def acquire(self, uid: int | None) -> Slot:
        path = self._pool / secrets.token_hex(8)
        path.mkdir(0o700 if uid is None else 0o710)
        try:
            return Slot(path, uid, self._helper, self._husks, is_claimed=False)
        except OSError:
            path.rmdir()
            raise

    def assign(self, slot: Slot, key: OperationKey) -> None:
        """Only once bwrap has bound the folders: it finds them by path, and the mounts then follow them."""
        org = f"{self._runs}/{key.org}"
        path = Path(f"{org}/{key.run}/{key.op}")
        with _PARENTS:
            try:
                for parent in (org, f"{org}/{key.run}"):
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(parent, 0o711)
                if not linux.is_gone(path):
                    raise OSError(errno.EEXIST, "an earlier operation with these ids is still being cleaned up")
                os.rename(slot.path, path)
            except OSError:
                _remove_empty_parents(path)
                raise
            slot.path, slot.is_claimed = path, True

    def sweep(self) -> Iterator[Slot]:
        """What an earlier supervisor left."""
        for path in [*self._runs.glob("*/*/*"), *self._pool.iterdir()]:
            group = path.lstat().st_gid
            uid = None if group == os.getegid() or not linux.is_privileged() else group
            yield Slot(path, uid, self._helper, self._husks, is_claimed=path.parent != self._pool)
        for parent in (*self._runs.glob("*/*"), *self._runs.glob("*")):
            with contextlib.suppress(OSError):
                parent.rmdir()
