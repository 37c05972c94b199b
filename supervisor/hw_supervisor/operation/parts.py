"""What the steps work with. `daemon/wiring.py` chooses the parts once, by the mode, so no step asks for the mode."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from hw_spec.config import SupervisorConfig
from hw_spec.dispatch import OperationKey
from hw_spec.dsse import SigningKey
from hw_supervisor.host.binaries import Binary
from hw_supervisor.host.bwrap import Bwrap
from hw_supervisor.host.readiness import Readiness
from hw_supervisor.host.reserve import Reserve
from hw_supervisor.host.root import Root
from hw_supervisor.host.sequence import Sequence
from hw_supervisor.linux.launcher import Launcher
from hw_supervisor.locks import KeyedLocks
from hw_supervisor.network.path import Network
from hw_supervisor.operation.values import AtGate, Request, Resources
from hw_supervisor.policy.profile import Profile
from hw_supervisor.resources import Compute, Disk
from hw_supervisor.resources.folders import Folders
from hw_supervisor.resources.slots import Slots
from hw_supervisor.resources.uids import LeasedUids, OwnUid
from hw_supervisor.runtimes.catalog import Catalog, CurrentCatalog
from hw_supervisor.sandbox.seccomp import Filter
from hw_supervisor.store.stores import Stores


@dataclass(frozen=True)
class Parts:
    config: SupervisorConfig
    root: Root
    #: The host key. Only `result.sign` and `session.receipt.sign` sign with it.
    key: SigningKey
    sequence: Sequence
    build_id: str
    current: CurrentCatalog
    readiness: Readiness
    reserve: Reserve
    stores: Stores

    launcher: Launcher
    #: The native programs, by name, with the hashes of their bytes.
    natives: dict[str, Binary]
    #: The argv of each program in `hw_helpers`, by name.
    helpers: dict[str, list[str]]
    #: The filter, or why there is none.
    seccomp: Filter | str
    uids: LeasedUids | OwnUid
    slots: Slots
    folders: Folders
    compute: Compute
    disk: Disk
    network: Network

    #: By org. Each piece of bulk work takes its org's turn, so that one org cannot crowd the others out of the daemon.
    turns: KeyedLocks
    #: By org. Hundreds of launches at once finish no sooner than a few at a time, and would starve everything else.
    launches: KeyedLocks

    @property
    def unenforced(self) -> list[str]:
        """The limits that the kernel does not hold in this mode."""
        return sorted((*self.uids.unenforced, *self.compute.unenforced, *self.disk.unenforced))


class SpareOrder(NamedTuple):
    """All that a sandbox on a lasting folder is launched with."""

    catalog: Catalog
    profile: Profile
    bwrap: Bwrap
    #: A waiting sandbox's mount keeps this number from going to another folder.
    folder_inode: int


class Scheduler(Protocol):
    """What an operation needs from `scheduling/`."""

    def turn(self, request: Request, is_session: bool) -> AbstractContextManager[None]:
        """Waits until the earlier operations on this run's lasting folder are over. Raises like `place`.

        Nothing waits for a session: that is a denial.
        """

    def is_clean(self, key: OperationKey) -> bool:
        """Whether nothing is left of any earlier operation that may have been this run's."""

    def place(self, request: Request, memory_bytes: int) -> AbstractContextManager[None]:
        """Waits for a place among the running operations. Raises Refusal, or the order to stop."""

    def running_for(self, org: str) -> int:
        """How many places this org has."""

    def room_for_session(self, request: Request, memory_bytes: int) -> AbstractContextManager[None]:
        """A session needs this beside its place. Raises Refusal."""

    def take_from_pool(self, catalog: Catalog, profile: Profile, bwrap: Bwrap, leaves_last: bool) -> AtGate | None:
        """A sandbox that was started ahead of time with exactly these, if one waits. It is given out only once."""

    def order_spare(self, key: OperationKey, order: SpareOrder) -> None:
        """Has a sandbox started ahead of time for the next operation on this run's lasting folder."""

    def take_spare(self, key: OperationKey, wanted: SpareOrder | None) -> AtGate | None:
        """That sandbox, if it waits and is the one that is wanted. Any other is thrown away."""

    def retry_cleanup(self, key: OperationKey | None, left: Resources, failure: str) -> None:
        """Takes over what could not be released, and goes on trying."""
