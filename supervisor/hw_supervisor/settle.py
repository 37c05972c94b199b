"""Step 5, first half: read what the sandbox left, export it, and release everything."""

import errno
import logging
from types import TracebackType
from typing import Any

from hw_spec import logs
from hw_spec.browser import BrowserAction
from hw_spec.dispatch import ArtifactDownload, ArtifactList, RunClose
from hw_spec.reasons import Reason
from hw_spec.result import Cleanup
from hw_supervisor import browser_report, run, shell_report
from hw_supervisor.admit import Policy
from hw_supervisor.endings import Ending, disk_full
from hw_supervisor.hold import Holdings
from hw_supervisor.record import Record
from hw_supervisor.root import disk_is_full
from hw_supervisor.shell_report import ArtifactPayload
from hw_supervisor.workspace import TREES

log = logging.getLogger(__name__)


class noting_failure:
    """Turns any failure into the operation's ending, so that cleanup and a result always follow."""

    def __init__(self, record: Record, even_if_later: bool = False, but: type[Exception] | None = None) -> None:
        self._record = record
        self._even_if_later = even_if_later
        self._but = but or ()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if not isinstance(error, Exception) or isinstance(error, self._but):
            return False
        record = self._record
        ending, first = _as_ending(error, record), record.ending
        if self._even_if_later and first and first.reason != ending.reason:
            record.ending = Ending(first.reason, f"{first.message} Also, when its files were saved: {ending.message}")
        record.end(ending)
        error.__traceback__ = None  # its frames would keep the whole operation in memory
        return True


def _as_ending(error: Exception, record: Record) -> Ending:
    if isinstance(error, Ending):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_full()
    log.error("the operation failed", exc_info=error, extra=logs.about(record.dispatch.key))
    cause = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
    return Ending(Reason.INTERNAL_ERROR, f"The supervisor failed ({cause}); its log has the details. Use a new opId.")


def settle(held: Holdings, record: Record, policy: Policy | None) -> Cleanup:
    sandbox = held.sandbox
    has_run = bool(sandbox and sandbox.report and (sandbox.is_empty or sandbox.collect(1)))
    outcome = _inspect(held, record, policy) if policy and has_run else None
    reaped = sandbox is None or sandbox.collect(run.DYING_SECONDS if sandbox.is_empty else 1)
    if not reaped:
        record.end(shell_report.died())
    elif policy and has_run:
        with noting_failure(record):
            _harvest(held, record, policy, outcome)
    if record.store and record.view and reaped:
        assert held.slot
        record.store.take_back(record.view, held.slot.path / "input")
    cleanup = held.release()
    if held.failure:
        message = "The operation ran, but its cleanup failed, so it cannot count as a success. Use a new opId."
        record.end(Ending(Reason.CLEANUP_FAILED, message))
    return cleanup


def _inspect(held: Holdings, record: Record, policy: Policy) -> Ending | None:
    """Returns the program's own outcome. No process of the sandbox is left, though bwrap may still be exiting."""
    assert held.sandbox and held.sandbox.report and held.slot and record.store
    outcome: Ending | None = shell_report.died()
    with noting_failure(record):
        outcome = _outcome(record, policy, bytes(held.sandbox.report.data))
        if record.snapshot and record.snapshot.files and not record.view:
            record.store.unlink_from(held.slot.path / "input", record.snapshot)
        for folder in TREES if record.view else (*TREES, "input"):
            held.slot.remove_if_empty(folder)  # which is also the quickest way to measure it
        held.slot.drop_links()
        run.check_caps(held, policy.terms.caps, running=False)
    held.sandbox.close()
    return outcome


def _harvest(held: Holdings, record: Record, policy: Policy, outcome: Ending | None) -> None:
    """A cap that was passed comes before the program's own outcome, even if that is success."""
    assert held.sandbox and held.compute and held.slot and record.store and record.claim
    parts, caps = held.parts, policy.terms.caps
    if held.path:
        record.egress = held.path.report()
        if record.egress is None:
            outcome = Ending(Reason.PROXY_DIED, "The egress proxy stopped during the operation. Use a new opId.")
    with noting_failure(record):
        record.usage = held.compute.usage(held.sandbox.child.exit)
        if outcome and disk_is_full(parts.root.path):
            raise disk_full()
    with noting_failure(record, even_if_later=True):
        if policy.terms.writes_store:
            record.export.run(held.slot, record.store, caps, before_commit=record.claim.flush)
    if outcome:
        record.end(outcome)
    if isinstance(policy.args, RunClose) and not record.ending:
        record.store.close_for_good()
        record.closed_store = True
        parts.stores.outcomes.drop_all(record.claim)


def _outcome(record: Record, policy: Policy, data: bytes) -> Ending | None:
    """What the inside of the sandbox says happened."""
    report = record.report = shell_report.ShellReport.read(data)
    outcome = report.ending(policy.args) if report else shell_report.died()
    if report and report.payload:
        record.payload = _payload(record, policy, report.payload)
    if isinstance(policy.args, BrowserAction) and (printed := record.stdout):
        record.stdout = None  # it was the adapter's channel, and becomes the payload
        record.payload, failed = browser_report.read(policy.args, bytes(printed.data), printed.truncated)
        if failed and (outcome is None or outcome.reason == Reason.EXIT_NONZERO):
            return failed
    return outcome


def _payload(record: Record, policy: Policy, found: ArtifactPayload) -> dict[str, Any]:
    """The handler says which files it sees. Their hashes were taken when the supervisor stored them."""
    files = record.snapshot.files if record.snapshot else {}
    match policy.args:
        case ArtifactDownload(path=path):
            return {"sizeBytes": files[path].size, "sha256": files[path].sha256}
        case ArtifactList():
            rows = [{"path": p, "sizeBytes": files[p].size, "sha256": files[p].sha256} for p in found.paths or ()]
            return {"files": rows, "more": (found.count or 0) > len(rows)}
        case RunClose():
            return {"fileCount": found.count}
    return found.model_dump(exclude_none=True)
