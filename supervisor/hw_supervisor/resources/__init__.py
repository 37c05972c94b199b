"""What an operation holds. Each resource can check the host, acquire and release, and sweep."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from hw_spec.limits import Limits
from hw_spec.manifest import StorePolicy
from hw_spec.result import Usage
from hw_supervisor.gate import Gate
from hw_supervisor.launcher import Exit
from hw_supervisor.resources.slots import Slot
from hw_supervisor.workspace import Caps, Tree

#: Fields of `AppliedLimits`.
Applied = dict[str, object]


class ComputeLease(Protocol):
    """Limits on processes, memory, CPU and IO."""

    #: The cgroup that the sandbox is born in.
    cgroup: int | None
    #: Its path.
    name: str | None
    #: Whether `kill` used cgroup.kill.
    killed: bool

    def limit(self, limits: Limits, gate: Gate) -> Applied: ...

    def rlimits(self, limits: Limits) -> dict[str, int]: ...

    def check(self, limits: Limits, gate: Gate | None, tmpfs_bytes: int) -> None:
        """Raises the Ending for a limit that has been hit. There is no gate once the sandbox has ended."""

    def kill(self) -> None: ...

    def usage(self, ended: Exit | None) -> Usage: ...

    def release(self) -> None:
        """Raises OSError unless it is gone."""


class Compute(Protocol):
    unenforced: tuple[str, ...]

    def prepare(self) -> None: ...

    def acquire(self, uid: int | None) -> ComputeLease: ...

    def sweep(self) -> Iterator[tuple[int, ComputeLease]]:
        """What an earlier supervisor left, by uid."""


class DiskLease(Protocol):
    """Limits on what output and logs may hold."""

    def limit(self, caps: Caps) -> Applied: ...

    def used_bytes(self, tree: Tree, caps: Caps) -> int:
        """Raises the Ending for a cap that has been passed."""

    def release(self) -> None:
        """Raises OSError unless it is gone."""


class Disk(Protocol):
    unenforced: tuple[str, ...]

    def acquire(self, slot: Slot) -> DiskLease: ...

    def limit_store(self, folder: Path, policy: StorePolicy) -> None: ...

    def sweep(self, after_crash: bool) -> None:
        """Releases the quotas of stores that are gone and, after a crash, of every slot."""
