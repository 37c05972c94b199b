"""Step 7: sign the result, and keep it, so that the same dispatch gets the same answer.

One dispatch has one outcome, so a final result is signed only for a dispatch that has a claim on the disk. Every
result is final, except five that depend on the moment or on this worker when nothing has run: `host_not_ready`,
`host_disk_full`, `run_store_lost`, `specialist_mismatch` and `folder_in_session`. Those are judged afresh if the
dispatch comes again.

                    `hold` had claimed it       it had not
    final           the result is kept          it is claimed now and kept; if that fails, no final result is signed
    not final       the claim is withdrawn      nothing is recorded
"""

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


def attest(parts: Parts, released: Released, scope: ExitStack) -> Attested:
    """Raises Refusal if nothing has run and the outcome cannot be recorded."""
    request = released.request
    try:
        claim = _claim_to_keep(parts, released, scope)
    except Exception as error:
        # Nothing has run. If the disk is full we can say so, because that answer is not final.
        ending = as_ending(error, request.dispatch.key)
        if ending.reason != Reason.HOST_DISK_FULL:
            raise Refusal(503, "The supervisor could not record this dispatch. Nothing ran; send it again.") from None
        claim, released = None, replace(released, ending=ending)

    duration_ms = round((time.monotonic() - request.received_at) * 1000)
    result = replace(sign(parts, released, duration_ms), is_claimed=claim is not None)
    if claim:
        _keep(parts, released, claim, result)
    request.control.report_progress("attest")
    return Attested(result, released.ending.reason if released.ending else None, duration_ms, released.output.denials)


def _claim_to_keep(parts: Parts, released: Released, scope: ExitStack) -> Claim | None:
    """The table at the top of this file."""
    if not _is_final(released):
        if released.claimed:
            parts.stores.outcomes.withdraw(released.claimed.claim)
        return None
    if released.claimed:
        return released.claimed.claim
    claim = _claim_now(parts, released)
    scope.callback(claim.close)
    return claim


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
    """A result that the disk refuses is still delivered. Its claim keeps the dispatch from running again."""
    try:
        parts.stores.outcomes.keep(claim, result.size_bytes, result.pieces, released.output.closed_run)
    except OSError as error:
        log.warning("the disk refused a result", exc_info=error, extra=logs.about(released.request.dispatch.key))
