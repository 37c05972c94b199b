"""The value that each step returns. A field exists only from the step that made or observed it.

`Released` is in release.py, because nothing else may make one.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from hw_spec.credentials import CredentialUse
from hw_spec.dispatch import Dispatch, Network
from hw_spec.egress import EgressReport, ProxyEvidence
from hw_spec.limits import AppliedLimits
from hw_spec.reasons import Reason
from hw_spec.result import SessionEnd, Usage
from hw_supervisor.host.bwrap import Bwrap
from hw_supervisor.host.readiness import Clearance
from hw_supervisor.linux.spool import Spool
from hw_supervisor.network.path import ProxyPath
from hw_supervisor.operation.control import Control
from hw_supervisor.operation.export import Exported
from hw_supervisor.operation.kinds.base import Kind
from hw_supervisor.operation.visit import TreeEvidence, Visit
from hw_supervisor.policy.admission import Terms
from hw_supervisor.policy.endings import Ending
from hw_supervisor.policy.profile import Profile
from hw_supervisor.policy.proxy_settings import ProxySettings
from hw_supervisor.policy.shell_call import ShellCall
from hw_supervisor.resources import ComputeLease, DiskLease, Lease
from hw_supervisor.resources.slots import Slot
from hw_supervisor.runtimes.catalog import Catalog
from hw_supervisor.sandbox.gate import Gate
from hw_supervisor.sandbox.process import Sandbox, Streams
from hw_supervisor.sandbox.streams import Capture
from hw_supervisor.store.outbox import Parcel
from hw_supervisor.store.outcomes import Claim
from hw_supervisor.store.run_store import RunStore, Snapshot


class Sender(Protocol):
    """A caller who has the content of an upload."""

    def content(self, size: int) -> Iterator[bytes]: ...

    def stop_reading(self) -> None: ...


@dataclass(frozen=True)
class Request:
    """A dispatch as it came from the socket."""

    dispatch: Dispatch
    dispatch_hash: str
    control: Control = field(default_factory=Control)
    #: The size of the dispatch, which is in memory for as long as it waits.
    size_bytes: int = 0
    #: Only on the upload route.
    sender: Sender | None = None
    received_at: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class Upload:
    """An upload's content, whole and with the right hash."""

    spool: Spool
    #: Takes it out of the stores' budget. Safe to repeat.
    uncount: Callable[[], object]


@dataclass(frozen=True)
class Admitted:
    """The manifest allows it, the host is fit, and it has a place among the running operations."""

    request: Request
    #: The manifest that admitted it, which it keeps across a reload.
    catalog: Catalog
    clearance: Clearance
    kind: Kind[Any]
    terms: Terms
    upload: Upload | None


@dataclass(frozen=True)
class Planned:
    admitted: Admitted
    #: How its sandbox is built, and what is asked of that sandbox.
    profile: Profile
    call: ShellCall


@dataclass(frozen=True)
class Resources:
    """What a sandbox holds on the host. A field is None if it was never acquired, or has been seen to be gone."""

    uid: int | None = None
    slot: Slot | None = None
    quotas: Lease | None = None
    compute: ComputeLease | None = None
    processes: Lease | None = None
    proxy_path: ProxyPath | None = None


@dataclass(frozen=True, eq=False)
class AtGate:
    """A sandbox whose walls the kernel has confirmed. It belongs to no operation yet, so it may wait in the pool."""

    catalog: Catalog
    profile: Profile
    bwrap: Bwrap
    seccomp_hash: str
    slot: Slot
    quotas: DiskLease
    compute: ComputeLease
    sandbox: Sandbox
    gate: Gate
    started_at: float = field(default_factory=time.monotonic)

    @property
    def resources(self) -> Resources:
        return Resources(self.slot.uid, self.slot, self.quotas, self.compute, self.sandbox)


@dataclass(frozen=True)
class Claimed:
    """The dispatch is recorded in its run's store. From here on it is not run a second time.

    The claim is flushed before the operation uses the network, can write to a lasting folder, or has its files kept.
    So a power cut can lose only the claim of an operation that changed nothing.
    """

    store: RunStore
    claim: Claim


@dataclass(frozen=True)
class Confinement:
    """The evidence of a sandbox's walls and limits, as it was read at the gate."""

    bwrap: Bwrap
    profile_hash: str
    seccomp_hash: str
    image: str | None
    #: 0 on a kernel without Landlock.
    landlock_abi: int
    host_uid: int
    limits: AppliedLimits
    network: Network
    proxy: ProxyEvidence | None


@dataclass(frozen=True)
class Held:
    """A sandbox waits at the gate with this operation's files and limits. All that is missing is `go`."""

    planned: Planned
    claimed: Claimed
    #: None for an operation that does not read its run's files.
    snapshot: Snapshot | None
    box: AtGate
    confinement: Confinement
    #: Those of `box`, and the proxy path if there is one.
    resources: Resources
    #: What the shell is asked: the planned call, fitted to the lasting folder if there is one.
    call: ShellCall
    visit: Visit | None
    #: Takes the stdout of a kind whose content is fetched afterwards.
    parcel: Parcel | None
    #: What its programs are told about the proxy, if it has one.
    proxy: ProxySettings | None


@dataclass(frozen=True)
class Exited:
    """The sandbox was let go, and has ended or been stopped."""

    held: Held
    streams: Streams
    #: Why the supervisor stopped it, if it did.
    stopped_for: Ending | None
    #: Whether its time ran out first.
    timed_out: bool
    #: Whether the kernel has shown that no process is left. Only then may its files be read.
    is_gone: bool
    #: For a session: the last call that it has signed, after which it signs no other.
    session: SessionEnd | None = None


@dataclass(frozen=True)
class Output:
    """What a sandbox produced. The defaults are those of an operation that never ran."""

    stdout: Capture | None = None
    stderr: Capture | None = None
    exit_code: int | None = None
    signal: int | None = None
    payload: object = None
    exported: Exported = field(default_factory=Exported)
    usage: Usage = field(default_factory=Usage)
    egress: EgressReport | None = None
    credentials: list[CredentialUse] | None = None
    tree: TreeEvidence | None = None
    session: SessionEnd | None = None
    #: How often each call was refused. None if it may have run, and nothing is known.
    denials: Counter[str] | None = None
    #: Whether it closed its run.
    closed_run: bool = False


@dataclass(frozen=True)
class Finished:
    """It ran, and its files are in the store. It is `ok` if it has no ending and its cleanup succeeds."""

    held: Held
    ending: Ending | None
    output: Output


@dataclass(frozen=True)
class NeverRan:
    """It ended before `go`. The optional fields are set as far as it had come."""

    request: Request
    catalog: Catalog
    ending: Ending
    clearance: Clearance | None = None
    claimed: Claimed | None = None
    snapshot: Snapshot | None = None
    resources: Resources = field(default_factory=Resources)
    visit: Visit | None = None


@dataclass(frozen=True)
class SignedResult:
    """A result's JSON, which may be too large to hold."""

    size_bytes: int
    #: Gives the bytes from the start, each time that it is called.
    pieces: Callable[[], Iterator[bytes]]
    #: Whether its dispatch has a claim here. If not, a load balancer must not tie the run to this worker.
    is_claimed: bool = True


@dataclass(frozen=True)
class Attested:
    result: SignedResult
    #: For the log and the metrics.
    reason: Reason | None
    duration_ms: int
    denials: Counter[str] | None = None
