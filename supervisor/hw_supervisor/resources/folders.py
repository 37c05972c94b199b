"""The lasting folders. Each has a uid and a quota from its run's first operation until the run is closed or expires.

folders/<org>/<run>/       ours. Its group is the leased uid, which may only pass through it
folders/<org>/<run>/run/   that uid's, and untrusted. A sandbox sees it as /workspace/run
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hw_spec.reasons import Reason
from hw_supervisor import linux
from hw_supervisor.locks import KeyedLocks
from hw_supervisor.policy.endings import Ending, store_lost
from hw_supervisor.resources import Disk, FolderQuota
from hw_supervisor.resources.folder_walker import TOP, FolderWalker
from hw_supervisor.resources.uids import LeasedUids, NoUidLeft, OwnUid

#: An org and one of its runs.
Key = tuple[str, str]


@dataclass(frozen=True)
class Folder:
    top: Path
    uid: int | None
    walker: FolderWalker
    quota: FolderQuota


class Folders:
    """Whoever makes or removes a folder holds its run's lock in the stores."""

    def __init__(
        self,
        path: Path,
        uids: LeasedUids | OwnUid,
        disk: Disk,
        make_walker: Callable[[int, int | None], FolderWalker],
        most_per_org: int,
    ) -> None:
        self._most_per_org = most_per_org
        self._path = path
        self._uids = uids
        self._disk = disk
        self._make_walker = make_walker
        #: By org. Keeps one run from removing the org's folder while another makes its own there.
        self._parents = KeyedLocks()
        for key in self.on_disk():
            if (uid := linux.leased_group(self._path.joinpath(*key))) is not None:
                uids.reserve(uid)

    def on_disk(self) -> list[Key]:
        return [(path.parent.name, path.name) for path in self._path.glob("*/*")]

    def create(self, key: Key) -> None:
        """Replaces whatever an earlier run with these ids has left."""
        self.remove(key)
        try:
            uid = self._uids.acquire_lasting()
        except NoUidLeft:
            raise _too_many("This worker has no uid for another lasting folder") from None
        home = self._path.joinpath(*key)
        with contextlib.ExitStack() as on_failure:
            if uid is not None:
                on_failure.callback(self._uids.release, uid)
            with self._parents[key[0]]:
                for parent in (self._path, home.parent):
                    parent.mkdir(0o711, exist_ok=True)
                if len(os.listdir(home.parent)) >= self._most_per_org:
                    raise _too_many(f"This org has its share of this worker's lasting folders, {self._most_per_org}")
                home.mkdir(0o700 if uid is None else 0o710)
            on_failure.callback(home.rmdir)
            self._disk.prepare_folder(home)
            (home / TOP).mkdir()
            on_failure.callback((home / TOP).rmdir)
            if uid is not None:
                os.chown(home / TOP, uid, uid)
                os.chown(home, -1, uid)
            on_failure.pop_all()

    @contextlib.contextmanager
    def open(self, key: Key) -> Iterator[Folder]:
        """Raises the Ending for a folder that this supervisor cannot confine."""
        home = self._path.joinpath(*key)
        if linux.is_gone(home / TOP):
            raise store_lost("its lasting folder is missing")
        with self._walking(home) as (walker, uid):
            quota = self._disk.folder_quota(home, walker)
            if quota is None or (uid is None and linux.is_privileged()):
                raise store_lost("its lasting folder was made in another mode, without a quota or a uid of its own")
            if uid is not None and not self._uids.is_ours(uid):
                cause = "another supervisor on this host has leased this folder's uid"
                raise Ending(Reason.HOST_NOT_READY, f"The run cannot go on: {cause}. Give each its own firstUid.")
            yield Folder(home / TOP, uid, walker, quota)

    def remove(self, key: Key) -> None:
        """Raises OSError unless it is gone. Its quota is lifted later, with those of the stores that are gone."""
        if linux.is_gone(home := self._path.joinpath(*key)):
            return
        with self._walking(home) as (walker, uid):
            if not linux.is_gone(home / TOP):
                walker.clear()
                (home / TOP).rmdir()
        home.rmdir()
        if uid is not None:
            self._uids.release(uid)
        with self._parents[key[0]], contextlib.suppress(OSError):
            home.parent.rmdir()

    @contextlib.contextmanager
    def _walking(self, home: Path) -> Iterator[tuple[FolderWalker, int | None]]:
        uid, fd = linux.leased_group(home), os.open(home, linux.FOLDER)
        walker = self._make_walker(fd, uid)
        try:
            yield walker, uid
        finally:
            os.close(fd)


def _too_many(cause: str) -> Ending:
    advice = "Close runs that are done, or have the operator raise supervisor.uidCount."
    return Ending(Reason.HOST_DISK_FULL, f"{cause}. {advice}")
