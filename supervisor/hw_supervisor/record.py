"""What has been observed about one operation so far. The steps fill it in, and `attest` reads it."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

from hw_spec.dispatch import Dispatch, Network
from hw_spec.egress import EgressReport, ProxyEvidence
from hw_spec.limits import AppliedLimits
from hw_spec.result import Usage
from hw_supervisor.endings import Ending
from hw_supervisor.export import Export
from hw_supervisor.host.bwrap import Bwrap
from hw_supervisor.shell_report import ShellReport
from hw_supervisor.store.run_store import RunStore, View
from hw_supervisor.streams import Capture


@dataclass
class Record:
    dispatch: Dispatch
    dispatch_hash: str
    started: float = field(default_factory=time.monotonic)
    #: Done once the operation must stop. Touched on the event loop alone.
    interrupt: asyncio.Future[None] = field(default_factory=asyncio.Future)
    ending: Ending | None = None

    store: RunStore | None = None
    view: View | None = None
    input_hash: str | None = None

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
    report: ShellReport | None = None
    payload: dict[str, Any] | None = None
    export: Export = field(default_factory=Export)
    usage: Usage = field(default_factory=Usage)

    def end(self, ending: Ending) -> None:
        """The first cause is the one that is reported."""
        self.ending = self.ending or ending

    def stop(self, ending: Ending) -> None:
        self.end(ending)
        if not self.interrupt.done():
            self.interrupt.set_result(None)
