"""Step 5: export the outputs, release everything, and build the result from what was observed."""

import codecs
import contextlib
import errno
import logging
import time
from collections.abc import Iterator
from typing import Any

import hw_spec
from hw_spec.browser import BrowserAction
from hw_spec.dispatch import encode_base64
from hw_spec.reasons import Reason
from hw_spec.result import BACKENDS, Cleanup, CleanupRetry, Landlock, Result
from hw_supervisor import browser_report, linux, run, shell_report
from hw_supervisor.admit import Policy, requested_network
from hw_supervisor.endings import Ending, disk_full
from hw_supervisor.hold import Holdings
from hw_supervisor.record import Record
from hw_supervisor.root import disk_is_full
from hw_supervisor.streams import Capture
from hw_supervisor.workspace import Caps

log = logging.getLogger(__name__)


@contextlib.contextmanager
def noting_failure(record: Record, even_if_later: bool = False) -> Iterator[None]:
    """Turns any failure into the operation's ending, so that cleanup and a result always follow."""
    try:
        yield
    except Exception as error:
        ending, first = _as_ending(error, record), record.ending
        if even_if_later and first and first.reason != ending.reason:
            record.ending = Ending(first.reason, f"{first.message} Also, when its files were saved: {ending.message}")
        record.end(ending)


def _as_ending(error: Exception, record: Record) -> Ending:
    if isinstance(error, Ending):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_full()
    log.exception("%s failed", record.dispatch.key)
    cause = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
    return Ending(Reason.INTERNAL_ERROR, f"The supervisor failed ({cause}). Try again; its log has the details.")


def settle(held: Holdings, record: Record, policy: Policy | None) -> Cleanup:
    parts, sandbox = held.parts, held.sandbox
    reaped = sandbox is None or sandbox.collect(1)
    if policy and sandbox and sandbox.report and reaped:
        _harvest(held, record, policy, bytes(sandbox.report.data))
    elif not reaped:
        record.end(shell_report.died())
    if record.store:
        if record.view and reaped:
            record.store.take_back(record.view)
        parts.stores.close(record.store)
    cleanup = held.release()
    if held.failure:
        message = "The operation ran, but its cleanup failed, so it cannot count as a success. Try again."
        record.end(Ending(Reason.CLEANUP_FAILED, message))
    return cleanup


def _harvest(held: Holdings, record: Record, policy: Policy, report: bytes) -> None:
    """A cap that was passed comes before the program's own outcome, even if that is success."""
    assert held.sandbox and held.compute and held.slot and record.store
    parts, caps = held.parts, Caps(policy.limits, policy.workspace)
    outcome = _outcome(record, policy, report)
    if held.path:
        record.egress = held.path.report()
        if record.egress is None:
            outcome = Ending(Reason.PROXY_DIED, "The egress proxy stopped during the operation. Try again.")
    with noting_failure(record):
        record.usage = held.compute.usage(held.sandbox.child.exit)
        run.check_caps(held, caps)
        if outcome and disk_is_full(parts.root.path):
            raise disk_full()
    with noting_failure(record, even_if_later=True):
        if policy.writes_store:
            record.export.run(held.slot, record.store, caps)
    if outcome:
        record.end(outcome)


def _outcome(record: Record, policy: Policy, data: bytes) -> Ending | None:
    """What the inside of the sandbox says happened."""
    report = record.report = shell_report.ShellReport.read(data)
    outcome = report.ending(policy.args) if report else shell_report.died()
    if report and report.payload:
        record.payload = report.payload.model_dump(exclude_none=True)
    if isinstance(policy.args, BrowserAction) and (printed := record.stdout):
        record.stdout = None  # it was the adapter's channel, and becomes the payload
        record.payload, failed = browser_report.read(policy.args, bytes(printed.data), printed.truncated)
        if failed and (outcome is None or outcome.reason == Reason.EXIT_NONZERO):
            return failed
    return outcome


def attest(held: Holdings, record: Record, cleanup: Cleanup) -> Result:
    parts, dispatch, ending, bwrap = held.parts, record.dispatch, record.ending, record.bwrap
    report = record.report or shell_report.ShellReport()
    retry = CleanupRetry(cause=held.failure or "", ttl_seconds=parts.config.cleanup_ttl_seconds)
    return Result(
        schema_version=1,
        org_id=dispatch.org_id,
        run_id=dispatch.run_id,
        op_id=dispatch.op_id,
        mode=parts.config.mode,
        status=ending.reason.status if ending else "ok",
        reason=ending.reason if ending else None,
        message=ending.message if ending else None,
        duration_ms=round((time.monotonic() - record.started) * 1000),
        exit_code=report.exit_code,
        signal=report.signal,
        payload=record.payload,
        **_stream("stdout", record.stdout),
        **_stream("stderr", record.stderr),
        outputs=record.export.outputs,
        skipped_outputs=record.export.skipped,
        skipped_output_count=record.export.skipped_count,
        store_id=record.store.index.store_id if record.store else None,
        input_hash=record.input_hash,
        usage=record.usage,
        sandbox_backend=BACKENDS[parts.config.mode],
        supervisor_version=hw_spec.__version__,
        supervisor_build_id=parts.build_id,
        bwrap_version=bwrap.version if bwrap else None,
        bwrap_path=str(bwrap.binary.path) if bwrap else None,
        bwrap_hash=bwrap.binary.hash if bwrap else None,
        capability_shell_hash=parts.natives["capability-shell"].hash,
        operation_manifest_hash=parts.loaded.hash,
        manifest_overlay_hash=parts.loaded.overlay_hash,
        sandbox_profile_hash=record.profile_hash,
        seccomp_profile_hash=record.seccomp_hash,
        dispatch_hash=record.dispatch_hash,
        requested_network=requested_network(dispatch, parts.manifest),
        effective_network=record.network,
        proxy=record.proxy,
        egress=record.egress,
        host_uid=record.host_uid,
        limits=record.limits,
        unenforced=parts.unenforced,
        landlock=_landlock(record),
        cleanup=cleanup,
        cleanup_retry=retry if held.failure else None,
        receipt=None,
    )


def _landlock(record: Record) -> Landlock:
    if abi := record.landlock_abi:
        return Landlock(available=True, enabled=True, abi=abi, ruleset_applied=True, reason=None)
    try:
        offered = linux.landlock_abi() or None
    except OSError:
        return Landlock(available=True, enabled=False, abi=None, ruleset_applied=False, reason="apply_failed")
    failed = record.ending is not None and record.ending.reason == Reason.LANDLOCK_FAILED
    return Landlock(
        available=offered is not None,
        enabled=False,
        abi=offered,
        ruleset_applied=False,
        reason="kernel_unsupported" if offered is None else "apply_failed" if failed else "not_launched",
    )


def _stream(name: str, capture: Capture | None) -> dict[str, Any]:
    data, truncated = (bytes(capture.data), capture.truncated) if capture else (b"", False)
    fields: dict[str, Any] = {f"{name}_truncated": truncated}
    try:
        # Where the cap cut a character in two, the text ends before it.
        return fields | {name: codecs.getincrementaldecoder("utf-8")().decode(data, final=not truncated)}
    except UnicodeDecodeError:
        return fields | {name: data.decode(errors="replace"), f"{name}_base64": encode_base64(data)}
