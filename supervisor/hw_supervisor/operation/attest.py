"""Step 7: sign the result, and keep it, so that the same dispatch gets the same answer.

One dispatch has one outcome. So a final result is signed only for a dispatch that has a claim on the disk. The
exception is a denial that depends on the moment or on this worker (`NOT_KEPT`), whose reason says that it is not final.
"""

import contextlib
import logging
import time
from contextlib import ExitStack
from dataclasses import replace

from hw_spec import logs
from hw_spec.reasons import NOT_KEPT, Reason
from hw_supervisor import linux
from hw_supervisor.operation.failures import as_ending
from hw_supervisor.operation.parts import Parts
from hw_supervisor.operation.release import Released
from hw_supervisor.operation.result import sign
from hw_supervisor.operation.values import Attested, SignedResult
from hw_supervisor.policy.endings import Refusal, disk_full, stores_full
from hw_supervisor.store.outcomes import Claim

log = logging.getLogger(__name__)

#: On a full disk, a result up to this size may be written into the reserve.
_RESERVE_MAX_BYTES = 1 << 20


def attest(parts: Parts, released: Released, scope: ExitStack) -> Attested:
    """Raises Refusal if nothing has run and the outcome cannot be recorded."""
    request = released.request
    claim = released.claimed.claim if released.claimed else None
    if claim is None and _is_final(released):
        try:
            claim = _claim_now(parts, released)
            scope.callback(claim.close)
        except Exception as error:
            released = replace(released, ending=as_ending(error, request.dispatch.key))
            if _is_final(released):
                raise Refusal(
                    503, "The supervisor could not record this dispatch. Nothing ran; send it again."
                ) from None
    elif claim and not _is_final(released):
        with contextlib.suppress(OSError):
            parts.stores.outcomes.withdraw(claim)
            claim = None

    duration_ms = round((time.monotonic() - request.received_at) * 1000)
    result = replace(sign(parts, released, duration_ms), placed=claim is not None)
    if claim:
        _keep(parts, released, claim, result)
    request.control.report_progress("attest")
    return Attested(result, released.ending.reason if released.ending else None, duration_ms)


def _is_final(released: Released) -> bool:
    return released.confinement is not None or released.ending is None or released.ending.reason not in NOT_KEPT


def _claim_now(parts: Parts, released: Released) -> Claim:
    """For a dispatch that ended before `hold` had claimed it. A cancel is recorded even past the stores' cap."""
    request, is_cancel = released.request, released.ending and released.ending.reason == Reason.CANCELLED
    if not is_cancel and parts.stores.budget.room(request.dispatch.org_id) <= 0:
        raise stores_full()
    if not is_cancel and linux.disk_is_full(parts.root.path):
        raise disk_full()
    return parts.stores.claim_unopened(request.dispatch.key, request.dispatch_hash)


def _keep(parts: Parts, released: Released, claim: Claim, result: SignedResult) -> None:
    """A result that the disk will not take is still delivered. Its claim then answers `result_expired`."""

    def write() -> None:
        parts.stores.outcomes.keep(claim, result.size_bytes, result.pieces(), released.output.closed_run)

    try:
        try:
            write()
        except OSError as error:
            if not (
                linux.is_out_of_space(error) and result.size_bytes <= _RESERVE_MAX_BYTES and parts.reserve.is_ample
            ):
                raise
            with parts.reserve.lend():
                write()
    except OSError as error:
        log.error("the result could not be kept", exc_info=error, extra=logs.about(released.request.dispatch.key))
