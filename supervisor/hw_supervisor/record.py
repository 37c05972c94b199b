"""What has been observed about one operation so far. The steps fill it in, and `attest` reads it."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from hw_spec.dispatch import Dispatch, Network
from hw_spec.egress import EgressReport, ProxyEvidence
from hw_spec.limits import AppliedLimits
from hw_spec.result import Usage
from hw_supervisor.endings import Ending, cancelled
from hw_supervisor.export import Export
from hw_supervisor.host.bwrap import Bwrap
from hw_supervisor.shell_report import ShellReport
from hw_supervisor.store.index import Index
from hw_supervisor.store.outcomes import Claim
from hw_supervisor.store.run_store import RunStore, View
from hw_supervisor.streams import Capture, Spooled

_UNMEASURED = Usage()


class Caller(Protocol):
    """Someone who waits for an operation's result."""

    def is_gone(self) -> bool: ...


class Sender(Protocol):
    """A caller who has content for an upload."""

    def content(self, size: int) -> Iterator[bytes]: ...

    def stop_reading(self) -> None: ...


class Control:
    """The part of an operation that other threads touch: who waits for it, and whether it must stop."""

    def __init__(self, grace_seconds: float = 0) -> None:
        self.changed = threading.Condition(threading.Lock())
        self.callers: list[Caller] = []
        #: Why it must stop.
        self.order: Ending | None = None
        self._wake: Callable[[], None] | None = None
        self._grace_seconds = grace_seconds
        self._deserted_since: float | None = None

    def stop(self, ending: Ending) -> None:
        with self.changed:
            self.order = self.order or ending
            if self._wake:
                self._wake()

    def wake_with(self, wake: Callable[[], None] | None) -> None:
        """Says how to interrupt what the operation is about to wait for. Check `order` afterwards."""
        with self.changed:
            self._wake = wake

    def announce(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def must_stop(self) -> bool:
        """Polled while the operation waits or runs, and so notices that every caller has hung up."""
        with self.changed:
            if not all(caller.is_gone() for caller in self.callers):
                self._deserted_since = None
            else:
                self._deserted_since = self._deserted_since or time.monotonic()
                if time.monotonic() - self._deserted_since >= self._grace_seconds:
                    self.order = self.order or cancelled("its caller hung up")
            return self.order is not None


@dataclass
class Record:
    dispatch: Dispatch
    dispatch_hash: str
    control: Control = field(default_factory=Control)
    #: The size of the dispatch, which is in memory for as long as it waits.
    request_bytes: int = 0
    #: Only on the upload route.
    sender: Sender | None = None
    started: float = field(default_factory=time.monotonic)
    #: When each step ended, in order.
    steps: list[tuple[str, float]] = field(default_factory=list)
    duration_ms: int = 0
    ending: Ending | None = None

    adr_hash: str | None = None
    claim: Claim | None = None
    upload: Spooled | None = None
    store: RunStore | None = None
    snapshot: Index | None = None
    #: None where the input is links that were made for this operation alone.
    view: View | None = None
    closed_store: bool = False
    #: Whether a sandbox was waiting for it. None if it needed none.
    pooled: bool | None = None

    #: What it holds, for `hw-supervisor status`.
    holds: Callable[[], dict[str, Any]] = dict
    bwrap: Bwrap | None = None
    profile_hash: str | None = None
    seccomp_hash: str | None = None
    landlock_abi: int | None = None
    host_uid: int | None = None
    network: Network | None = None
    proxy: ProxyEvidence | None = None
    egress: EgressReport | None = None
    limits: AppliedLimits | None = None

    stdout: Capture | None = None
    stderr: Capture | None = None
    #: The streams that a caller may follow while they grow.
    live: dict[str, Capture] = field(default_factory=dict)
    report: ShellReport | None = None
    payload: dict[str, Any] | None = None
    export: Export = field(default_factory=Export)
    usage: Usage = field(default_factory=lambda: _UNMEASURED)

    def end(self, ending: Ending) -> None:
        """The first cause is the one that is reported."""
        self.ending = self.ending or ending

    def passed(self, step: str) -> None:
        self.steps.append((step, time.monotonic()))

    def obey(self) -> None:
        """Raises the order to stop, if there is one."""
        if self.control.order:
            raise self.control.order
