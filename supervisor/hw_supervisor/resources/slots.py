"""An operation's folder, `runs/<org>/<run>/<op>/`, which is used once and then removed.

output/ logs/   the operation's, and untrusted
input/          the run's files
etc, bin        links to the runtime's shared read-only /etc and to the native programs
"""

import contextlib
import errno
import fcntl
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from hw_spec.dispatch import OperationKey
from hw_spec.reasons import Reason
from hw_supervisor import linux
from hw_supervisor.endings import Ending
from hw_supervisor.root import Root
from hw_supervisor.workspace import TREES, Tree, WorkspaceHelper

#: Keeps one operation from removing the run's folder while another makes its slot there.
_PARENTS = threading.Lock()


class Slot:
    def __init__(self, path: Path, uid: int | None, helper: WorkspaceHelper) -> None:
        self.path = path
        self.uid = uid
        self.helper = helper
        self.fd = os.open(path, linux.FOLDER)

    def lock(self) -> None:
        """Launchers inherit the lock. After a crash it is free only once their sandboxes are gone."""
        fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def furnish(self, runtime: Path, etc_name: str) -> None:
        self.lock()
        for tree in TREES:
            os.mkdir(tree, 0o700, dir_fd=self.fd)
        os.symlink(runtime / etc_name, "etc", dir_fd=self.fd)
        os.symlink(runtime / "bin", "bin", dir_fd=self.fd)

    def hand_over(self) -> None:
        """The slot stays the supervisor's; the operation's group may only pass through it."""
        if self.uid is not None:
            os.fchown(self.fd, -1, self.uid)
            for tree in TREES:
                os.chown(tree, self.uid, self.uid, dir_fd=self.fd)

    def remove_if_empty(self, tree: Tree) -> bool:
        try:
            os.rmdir(tree, dir_fd=self.fd)
        except OSError as error:
            if error.errno == errno.ENOTEMPTY:
                return False
            if error.errno != errno.ENOENT:
                raise
        return True

    def release(self) -> None:
        self.lock()
        for tree in TREES:
            if not self.remove_if_empty(tree):
                self.helper.clear(self.fd, self.uid, tree)
                os.rmdir(tree, dir_fd=self.fd)
        for name in os.listdir(self.fd):
            if name == "input":
                shutil.rmtree(name, dir_fd=self.fd)
            else:
                os.unlink(name, dir_fd=self.fd)
        with _PARENTS:
            self.path.rmdir()
            _remove_empty_parents(self.path)
            if not linux.is_gone(self.path):
                raise OSError(f"{self.path} is still there")
        os.close(self.fd)


def _remove_empty_parents(slot: Path) -> None:
    with contextlib.suppress(OSError):
        slot.parent.rmdir()
    with contextlib.suppress(OSError):
        slot.parent.parent.rmdir()


class Slots:
    def __init__(self, root: Root, helper: WorkspaceHelper) -> None:
        self._runs = root.runs
        self._helper = helper

    def acquire(self, key: OperationKey, uid: int | None) -> Slot:
        path = self._runs.joinpath(*key)
        with _PARENTS:
            try:
                path.parent.parent.mkdir(0o711, exist_ok=True)
                path.parent.mkdir(0o711, exist_ok=True)
                path.mkdir(0o700 if uid is None else 0o710)
            except FileExistsError:
                message = "An earlier operation with these ids is still being cleaned up. Use another opId."
                raise Ending(Reason.CLEANUP_FAILED, message) from None
            except OSError:
                _remove_empty_parents(path)
                raise
        try:
            return Slot(path, uid, self._helper)
        except OSError:
            path.rmdir()
            raise

    def sweep(self) -> Iterator[Slot]:
        """What an earlier supervisor left."""
        for path in list(self._runs.glob("*/*/*")):
            group = path.lstat().st_gid
            yield Slot(path, None if group == os.getegid() or not linux.is_privileged() else group, self._helper)
        for parent in (*self._runs.glob("*/*"), *self._runs.glob("*")):
            with contextlib.suppress(OSError):
                parent.rmdir()
