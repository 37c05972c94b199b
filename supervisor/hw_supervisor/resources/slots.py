"""An operation's folder, `runs/<org>/<run>/<op>/`, which is used once and then removed.

It is made in `pool/`, and moves when its sandbox is let go.

output/ logs/   the operation's, and untrusted
input/          the run's files
etc, bin        links to the runtime's shared read-only /etc and to the native programs, for bwrap to bind
"""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from hw_spec.dispatch import OperationKey
from hw_supervisor import linux
from hw_supervisor.locks import KeyedLocks
from hw_supervisor.policy.caps import TREES
from hw_supervisor.policy.profile import FOLDER_LINK
from hw_supervisor.resources.workspace import Workspace

#: Takes a descriptor of a slot, and the slot's uid.
MakeWorkspace = Callable[[int, int | None], Workspace]

#: By org. Keeps one operation from removing the org's or the run's folder while another moves its slot there.
_PARENTS = KeyedLocks()
_REMOVED_MAX = 16


class RemovedFolders:
    """Descriptors of empty folders that have been removed.

    The kernel frees such a folder's block when its last descriptor is closed, and may then wait for the disk.
    No answer needs to wait for that.
    """

    def __init__(self) -> None:
        self._fds: deque[int] = deque()

    def add(self, fd: int) -> None:
        self._fds.append(fd)
        self.close(all_but=_REMOVED_MAX)

    def close(self, all_but: int = 0) -> None:
        with contextlib.suppress(IndexError):  # another thread has taken the last
            while len(self._fds) > all_but:
                os.close(self._fds.popleft())


class Slot:
    def __init__(
        self, path: Path, uid: int | None, key: OperationKey | None, make: MakeWorkspace, removed: RemovedFolders
    ) -> None:
        self.path = path
        self.uid = uid
        #: The operation whose name it has, once it has left `pool/`.
        self.key = key
        self.fd = os.open(path, linux.FOLDER)
        self.workspace = make(self.fd, uid)
        self._removed = removed

    @property
    def input(self) -> Path:
        return self.path / "input"

    def lock(self) -> None:
        """Launchers inherit the lock. So after a crash this raises OSError until their processes are gone."""
        fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def populate(self, etc: Path, programs: Path) -> None:
        self.lock()
        for tree in TREES:
            os.mkdir(tree, 0o700, dir_fd=self.fd)
        os.mkdir("input", dir_fd=self.fd)
        for name, target in (("etc", etc), ("bin", programs)):
            os.symlink(os.path.relpath(target, self.path), name, dir_fd=self.fd)

    @contextlib.contextmanager
    def linking_to(self, folder: Path) -> Iterator[None]:
        """Shows bwrap the way to a lasting folder. The link is in `input`, which every release knows how to sweep."""
        os.symlink(folder, FOLDER_LINK, dir_fd=self.fd)
        try:
            yield
        finally:
            os.unlink(FOLDER_LINK, dir_fd=self.fd)

    def hand_over(self) -> None:
        """Gives output and logs to the operation's uid. The slot stays ours; its group may only pass through it."""
        if self.uid is not None:
            os.fchown(self.fd, -1, self.uid)
            for tree in TREES:
                os.chown(tree, self.uid, self.uid, dir_fd=self.fd)

    def move(self, runs: Path, key: OperationKey) -> None:
        """Only once bwrap has bound the folders: it finds them by path, and the mounts then follow them."""
        path = runs.joinpath(*key)
        with _PARENTS[key.org]:
            try:
                for parent in reversed(_parents(path)):
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(parent, 0o711)
                if not linux.is_gone(path):
                    raise OSError(errno.EEXIST, "an earlier operation with these ids is still being cleaned up")
                os.rename(self.path, path)
            except OSError:
                self._remove_empty_parents(path)
                raise
        self.path, self.key = path, key

    def remove_if_empty(self, name: str) -> bool:
        """True if the folder is gone. This is how we learn that a tree is empty without the right to read it."""
        try:
            os.rmdir(name, dir_fd=self.fd)
        except OSError as error:
            if error.errno == errno.ENOTEMPTY:
                return False
            if error.errno != errno.ENOENT:
                raise
        return True

    def release(self) -> None:
        """Only after the last process is gone: a live one could swap a folder for a link under the walk."""
        self.workspace.helper.release()
        self.lock()
        for tree in TREES:
            if not self.remove_if_empty(tree):
                self.workspace.clear(tree)
                os.rmdir(tree, dir_fd=self.fd)
        if not self.remove_if_empty("input"):
            shutil.rmtree("input", dir_fd=self.fd)
        for link in ("etc", "bin"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(link, dir_fd=self.fd)
        os.rmdir(self.path)
        if not linux.is_gone(self.path):
            raise OSError(f"{self.path} is still there")
        self._removed.add(self.fd)
        if self.key:
            with _PARENTS[self.key.org]:
                self._remove_empty_parents(self.path)

    def _remove_empty_parents(self, slot: Path) -> None:
        for parent in _parents(slot):
            with contextlib.suppress(OSError):
                self._removed.add(os.open(parent, linux.FOLDER))
            with contextlib.suppress(OSError):
                os.rmdir(parent)


def _parents(slot: Path) -> tuple[str, str]:
    """The run's folder, and the org's."""
    return (run := os.path.dirname(slot)), os.path.dirname(run)


class Slots:
    def __init__(self, pool: Path, runs: Path, make_workspace: MakeWorkspace) -> None:
        self._pool = pool
        self._runs = runs
        self._make_workspace = make_workspace
        self.removed = RemovedFolders()

    def acquire(self, uid: int | None) -> Slot:
        path = self._pool / secrets.token_hex(8)
        path.mkdir(0o700 if uid is None else 0o710)
        try:
            return Slot(path, uid, None, self._make_workspace, self.removed)
        except OSError:
            path.rmdir()
            raise

    def sweep(self) -> Iterator[Slot]:
        """What an earlier supervisor left."""
        for path in [*self._runs.glob("*/*/*"), *self._pool.iterdir()]:
            key = None if path.parent == self._pool else OperationKey(*path.parts[-3:])
            yield Slot(path, linux.leased_group(path), key, self._make_workspace, self.removed)
        for parent in (*self._runs.glob("*/*"), *self._runs.glob("*")):
            with contextlib.suppress(OSError):
                parent.rmdir()
