"""What a sandbox holds on the host: a uid, a slot, a cgroup and quotas.

Each resource can check the host, be acquired and released, and find what a crash left. The protocols here have one
implementation that the kernel enforces (`cgroups`, `quotas`), and one for development mode (`watched`).
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from hw_spec.limits import FolderLimits, Limits
from hw_spec.manifest import StorePolicy
from hw_spec.result import Usage
from hw_supervisor.linux.launcher import Exit
from hw_supervisor.policy.caps import Caps, Tree
from hw_supervisor.policy.folder import Size
from hw_supervisor.resources.folder_walker import FolderWalker
from hw_supervisor.resources.helper import HelperCgroup
from hw_supervisor.resources.slots import Slot

#: Fields of `AppliedLimits`.
Applied = dict[str, object]


class Init(Protocol):
    """A sandbox's pid 1."""

    @property
    def pid(self) -> int: ...

    @property
    def proc(self) -> int:
        """A descriptor of the sandbox's own /proc."""

    def limit_processes(self, most: int) -> int:
        """Sets RLIMIT_NPROC, and returns what the kernel then shows."""


class ComputeLease(Protocol):
    """Limits on one sandbox's processes, memory, CPU and IO."""

    #: A descriptor of the cgroup that the sandbox is born in, and its path.
    cgroup: int | None
    name: str | None
    #: Whether cgroup.kill was used.
    killed: bool

    def share(self, among: int) -> None:
        """While the processors are all busy, `among` operations of one org together get about as much as one."""

    def limit(self, limits: Limits, init: Init) -> Applied:
        """Applies the limits to a sandbox at the gate, and reads them back."""

    def check(self, limits: Limits, init: Init | None, tmpfs_bytes: int) -> None:
        """Raises the Ending for a limit that has been hit. There is no `init` once the sandbox has ended."""

    def activity(self, init: Init) -> object:
        """A value that stays the same for as long as none of its processes runs."""

    def remark(self, limits: Limits) -> str | None:
        """A sentence for a failed program's message, about a limit that it reached without being stopped."""

    def kill(self) -> None: ...

    def is_empty(self) -> bool: ...

    def usage(self, ended: Exit | None) -> Usage: ...

    def release(self) -> None:
        """Raises OSError unless it is gone."""


class Compute(Protocol):
    unenforced: tuple[str, ...]

    def prepare(self) -> None: ...

    def acquire(self, uid: int | None) -> ComputeLease: ...

    def acquire_for_helper(self, uid: int | None) -> HelperCgroup: ...

    def acquire_for_proxy(self, uid: int) -> HelperCgroup:
        """For the egress proxy of the operation that has this uid."""

    def sweep(self) -> Iterator[tuple[int, ComputeLease]]:
        """What an earlier supervisor left, by uid."""


class Lease(Protocol):
    def release(self) -> None:
        """Raises OSError unless it is gone. Safe to repeat until it succeeds."""


class DiskLease(Lease, Protocol):
    """Limits on what one slot's output and logs may hold."""

    def limit(self, caps: Caps) -> Applied: ...

    def used_bytes(self, tree: Tree, caps: Caps) -> int:
        """Raises the Ending for a cap that has been passed."""


class FolderQuota(Protocol):
    """The limit on what one lasting folder may hold."""

    def limit(self, limits: FolderLimits) -> FolderLimits:
        """Applies the limits, and reads them back."""

    def counted(self) -> Size:
        """What the kernel has counted. Nothing, where it keeps no count."""

    def poll(self, most: Size) -> Size:
        """The folder's size while a program runs in it. It need be exact only up to `most`."""


class Disk(Protocol):
    unenforced: tuple[str, ...]
    #: The same, for an operation on a lasting folder.
    unenforced_on_folder: tuple[str, ...]

    def acquire(self, slot: Slot) -> DiskLease: ...

    def limit_store(self, folder: Path, policy: StorePolicy) -> None: ...

    def prepare_folder(self, home: Path) -> None:
        """For the empty folder that will hold a lasting one."""

    def folder_quota(self, home: Path, walker: FolderWalker) -> FolderQuota | None:
        """None if it was not prepared in this mode."""

    def sweep(self) -> Lease | None:
        """The quotas that an earlier supervisor's slots left, if there are any."""

    def release_unused_stores(self) -> None:
        """Lifts the quotas of stores and lasting folders that are gone."""
