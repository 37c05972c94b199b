"""Project quotas on XFS and ext4, for bytes and inodes.

The kernel's quota records are the only ledger: a project id is free when it has neither a limit
nor any usage. So an id whose files could not be removed stays out of use, also across a restart.
"""

import contextlib
import ctypes
import errno
import fcntl
import itertools
import os
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hw_spec.limits import FolderLimits
from hw_spec.manifest import StorePolicy
from hw_spec.reasons import Reason
from hw_supervisor import linux
from hw_supervisor.locks import KeyedLocks
from hw_supervisor.policy.caps import CAP_MARGIN_BYTES, INODE_MARGIN, TREES, Caps, Tree, whole_blocks
from hw_supervisor.policy.endings import Ending
from hw_supervisor.policy.findings import ENFORCING, Finding
from hw_supervisor.policy.folder import Size
from hw_supervisor.resources import Applied, Lease
from hw_supervisor.resources.folder_walker import FolderWalker
from hw_supervisor.resources.slots import Slot

_SLOT_IDS, _STORE_IDS = 16_384, 1_000_000
#: A lasting folder's project also has the folder itself, and the one that holds it.
_OWN = Size(2 * linux.BLOCK_BYTES, 2)

_Q_GETQUOTA, _Q_SETQUOTA, _Q_GETNEXTQUOTA, _Q_XGETQSTAT = 0x800007, 0x800008, 0x800009, 0x5805
_PRJQUOTA = 2
_PROJECTS_COUNTED_AND_ENFORCED = 0x30
_SET_BOTH_LIMITS = 0b101
_DQBLK = struct.Struct("8QII")

_FS_IOC_FSGETXATTR, _FS_IOC_FSSETXATTR = 0x801C581F, 0x401C5820
_FSXATTR = struct.Struct("5I8x")
_PROJINHERIT, _EXTSZINHERIT = 0x200, 0x1000


class Quota(NamedTuple):
    """One project's record. The byte limits are in KiB."""

    hard_kib: int = 0
    soft_kib: int = 0
    used_bytes: int = 0
    hard_inodes: int = 0
    soft_inodes: int = 0
    used_inodes: int = 0

    @property
    def limited(self) -> bool:
        return any((self.hard_kib, self.soft_kib, self.hard_inodes, self.soft_inodes))


def _quotactl(fd: int, command: int, project: int, data: bytes = b"") -> bytes:
    buffer = ctypes.create_string_buffer(data, 256)
    linux.syscall(linux.QUOTACTL_FD, fd, command << 8 | _PRJQUOTA, project, buffer)
    return buffer.raw


def _enforced(fd: int) -> bool:
    (flags,) = struct.unpack_from("2xH", _quotactl(fd, _Q_XGETQSTAT, 0))
    return bool(flags & _PROJECTS_COUNTED_AND_ENFORCED == _PROJECTS_COUNTED_AND_ENFORCED)


def check(sandbox_root: Path) -> Iterator[Finding]:
    problem = None
    try:
        with _opened(sandbox_root) as fd:
            enforced = _enforced(fd)
        if not enforced:
            problem = f"project quotas are not enforced on the filesystem of {sandbox_root}"
        elif linux.missing_capabilities("CAP_SYS_ADMIN"):
            problem = "this process lacks CAP_SYS_ADMIN, which setting a quota needs"
    except FileNotFoundError:
        problem = f"{sandbox_root} does not exist"
    except OSError as error:
        problem = f"the filesystem of {sandbox_root} has no project quotas ({error.strerror})"
    yield Finding(
        "project_quota_unavailable",
        ENFORCING,
        "project quotas are enforced under the sandbox root",
        problem,
        "mount the sandbox root with -o prjquota, from XFS or from ext4 made with -O quota,project, "
        "and run the supervisor under the shipped systemd unit",
    )


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield fd
    finally:
        os.close(fd)


def _project_of(fd: int) -> int:
    return int(_FSXATTR.unpack(fcntl.ioctl(fd, _FS_IOC_FSGETXATTR, bytes(_FSXATTR.size)))[3])


def _join_project(fd: int, project: int) -> None:
    flags, _, _, _, cow = _FSXATTR.unpack(fcntl.ioctl(fd, _FS_IOC_FSGETXATTR, bytes(_FSXATTR.size)))
    try:
        # XFS allocates ahead of a growing file and charges that to the quota, which would put an
        # honest program over its cap. An extent size hint turns that off. ext4 knows neither.
        hinted = _FSXATTR.pack(flags | _PROJINHERIT | _EXTSZINHERIT, linux.BLOCK_BYTES, 0, project, cow)
        fcntl.ioctl(fd, _FS_IOC_FSSETXATTR, hinted)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        fcntl.ioctl(fd, _FS_IOC_FSSETXATTR, _FSXATTR.pack(flags | _PROJINHERIT, 0, 0, project, cow))


class Quotas:
    unenforced: tuple[str, ...] = ()
    unenforced_on_folder: tuple[str, ...] = ()

    def __init__(self, sandbox_root: Path, first_id: int) -> None:
        self._fd = os.open(sandbox_root, linux.FOLDER)
        self._slot_ids = range(first_id, first_id + _SLOT_IDS)
        self._store_ids = range(self._slot_ids.stop, self._slot_ids.stop + _STORE_IDS)
        self._turns = {self._slot_ids: itertools.count(), self._store_ids: itertools.count()}
        self._locks = KeyedLocks()  # by project id

    def require_enforced(self) -> None:
        """Limits can still be set, and read back, where they are only counted."""
        if not _enforced(self._fd):
            raise Ending(Reason.LAUNCH_FAILED, "Project quotas are no longer enforced. Run hw-supervisor doctor.")

    def read(self, project: int) -> Quota:
        try:
            return Quota(*_DQBLK.unpack_from(_quotactl(self._fd, _Q_GETQUOTA, project))[:6])
        except FileNotFoundError:
            return Quota()

    def write(self, project: int, limits: Quota) -> None:
        _quotactl(self._fd, _Q_SETQUOTA, project, _DQBLK.pack(*limits, 0, 0, _SET_BOTH_LIMITS, 0))

    def _claim(self, folder: int, ids: range) -> int:
        """The folder's own inode is usage, and so marks the id as taken."""
        for turn in itertools.islice(self._turns[ids], len(ids)):
            project = ids[turn % len(ids)]
            with self._locks[project]:
                if not any(self.read(project)):
                    _join_project(folder, project)
                    return project
        raise OSError("every project id is in use; restart the supervisor, which sweeps them")

    def acquire(self, slot: Slot) -> "SlotQuotas":
        projects = {}
        for tree in TREES:
            with _opened(slot.path / tree) as fd:
                projects[tree] = self._claim(fd, self._slot_ids)
        return SlotQuotas(self, projects)

    def limit_store(self, folder: Path, policy: StorePolicy) -> None:
        """A backstop for the store's own count, with room for a replaced file beside its successor."""
        with _opened(folder) as fd:
            project = _project_of(fd)
            if project not in self._store_ids:
                if os.listdir(fd):
                    return  # made in development mode: its files could not be linked across projects
                project = self._claim(fd, self._store_ids)
        inodes = 2 * policy.max_entries + INODE_MARGIN
        size = 2 * policy.max_bytes + inodes * linux.BLOCK_BYTES
        self.write(project, Quota(hard_kib=size // 1024, hard_inodes=inodes))

    def prepare_folder(self, home: Path) -> None:
        with _opened(home) as fd:
            self._claim(fd, self._store_ids)

    def folder_quota(self, home: Path, walker: FolderWalker) -> "FolderProject | None":
        with _opened(home) as fd:
            project = _project_of(fd)
        return FolderProject(self, project) if project in self._store_ids else None

    def lift(self, projects: Iterable[int]) -> None:
        """Raises OSError unless the kernel then shows no limit for any of them."""
        for project in projects:
            self.write(project, Quota())
            if self.read(project).limited:
                raise OSError(f"project {project} still has a quota")

    def sweep(self) -> Lease | None:
        projects = list(self._limited(self._slot_ids))
        return _LeftQuotas(self, projects) if projects else None

    def release_unused_stores(self) -> None:
        with contextlib.suppress(OSError):
            for project in self._limited(self._store_ids):
                with self._locks[project]:
                    if not self.read(project).used_inodes:
                        self.lift([project])

    def _limited(self, ids: range) -> Iterator[int]:
        project = ids.start
        with contextlib.suppress(OSError):  # ENOENT ends the list; without quotas there is none
            while True:
                *record, _, _, _, project = _DQBLK.unpack_from(_quotactl(self._fd, _Q_GETNEXTQUOTA, project))
                if project not in ids:
                    return
                if Quota(*record).limited:
                    yield project
                project += 1


@dataclass(frozen=True)
class _LeftQuotas:
    quotas: Quotas
    projects: list[int]

    def release(self) -> None:
        while self.projects:  # an id that has been lifted may be another slot's by the next try
            self.quotas.lift(self.projects[-1:])
            self.projects.pop()


class SlotQuotas:
    """Projects do not nest, so output and logs have one each."""

    def __init__(self, quotas: Quotas, projects: dict[Tree, int]) -> None:
        self._quotas = quotas
        self._projects = projects
        self._empty = {tree: quotas.read(project) for tree, project in projects.items()}

    def limit(self, caps: Caps) -> Applied:
        self._quotas.require_enforced()
        applied: Applied = {}
        for tree, project in self._projects.items():
            cap, inodes = whole_blocks(caps.max_bytes(tree)), caps.workspace.max_entries + 1
            hard = cap + CAP_MARGIN_BYTES
            self._quotas.write(project, Quota(hard // 1024, cap // 1024, 0, inodes + INODE_MARGIN, inodes))
            applied[f"workspace_{tree}_max_bytes"] = self._quotas.read(project).soft_kib * 1024
        return applied

    def used_bytes(self, tree: Tree, caps: Caps) -> int:
        quota = self._quotas.read(self._projects[tree])
        used = quota.used_bytes - self._empty[tree].used_bytes
        if quota.used_inodes > quota.soft_inodes:
            raise caps.too_many(tree)
        if used > caps.max_bytes(tree):
            raise caps.too_large(tree)
        return used

    def release(self) -> None:
        for tree, project in list(self._projects.items()):
            self._quotas.lift([project])
            del self._projects[tree]


@dataclass(frozen=True)
class FolderProject:
    quotas: Quotas
    project: int

    def limit(self, limits: FolderLimits) -> FolderLimits:
        """There is no soft limit, since one that stayed passed for a week would begin to refuse."""
        self.quotas.require_enforced()
        hard = Size(whole_blocks(limits.max_bytes), limits.max_entries + _OWN.entries).with_margin()
        self.quotas.write(self.project, Quota(hard_kib=hard.bytes // 1024, hard_inodes=hard.entries))
        quota = self.quotas.read(self.project)
        return FolderLimits(
            max_bytes=quota.hard_kib * 1024 - CAP_MARGIN_BYTES,
            max_entries=quota.hard_inodes - INODE_MARGIN - _OWN.entries,
        )

    def counted(self) -> Size:
        quota = self.quotas.read(self.project)
        return Size(max(0, quota.used_bytes - _OWN.bytes), quota.used_inodes - _OWN.entries)

    def poll(self, most: Size) -> Size:
        return self.counted()
