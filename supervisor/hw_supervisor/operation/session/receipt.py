"""Builds a call's answer from what was observed, and signs it. `hw_spec.calls.CallResult` has the same fields."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from hw_spec import receipt
from hw_spec.calls import CALL_PAYLOAD_TYPE, CallRequest, call_statement
from hw_spec.hashing import digest
from hw_spec.reasons import Reason
from hw_spec.text import encodable
from hw_supervisor.operation import evidence, streamed
from hw_supervisor.operation.control import Control
from hw_supervisor.operation.parts import Parts
from hw_supervisor.operation.session.answer import Answer
from hw_supervisor.operation.values import Held, SignedResult
from hw_supervisor.policy.endings import Ending


@dataclass(frozen=True)
class Call:
    """A call as it came from the socket. Its `control` is its own: stopping it leaves the session open."""

    request: CallRequest
    hash: str
    control: Control
    received_at: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class Outcome:
    ending: Ending | None
    timeout_ms: int
    answer: Answer
    is_running: bool = False
    is_state_lost: bool = False


@dataclass(frozen=True)
class Signed:
    result: SignedResult
    #: The hash of what the receipt signs, which the next call must name.
    receipt_hash: str
    reason: Reason | None


def sign(parts: Parts, held: Held, call: Call, outcome: Outcome, idle_ms: int) -> Signed:
    session, request = held.planned.admitted.request, call.request
    ending, answer, turn = outcome.ending, outcome.answer, parts.turns[session.dispatch.org_id]
    # As in a result, a program that its timeout has ended has no exit status.
    ended = None if answer.report.timed_out else answer.report.ended
    kept = {"stdout": answer.stdout, "stderr": answer.stderr, "answer": answer.from_driver, "changes": answer.changes}
    fields = {
        "schemaVersion": 2,
        "orgId": session.dispatch.org_id,
        "runId": session.dispatch.run_id,
        "opId": session.dispatch.op_id,
        "mode": parts.config.mode,
        "dispatchHash": session.dispatch_hash,
        "callNumber": request.call_number,
        "previous": request.previous,
        "call": request.call,
        "callHash": call.hash,
        "status": ending.reason.status if ending else "ok",
        "reason": ending.reason.value if ending else None,
        "message": encodable(ending.message) if ending else None,
        "durationMs": round((time.monotonic() - call.received_at) * 1000),
        "timeoutMs": outcome.timeout_ms,
        "exitCode": ended and ended.exit_code,
        "signal": ended and ended.signal,
        "running": outcome.is_running,
        "stateLost": outcome.is_state_lost,
        "stdinBytes": answer.report.stdin_bytes,
        "stdoutTruncated": answer.stdout.truncated or answer.report.stdout_dropped,
        "stderrTruncated": answer.stderr.truncated or answer.report.stderr_dropped,
        "output": streamed.mapping({f"{name}Base64": streamed.base64_of(each.spool) for name, each in kept.items()}),
        "opening": _opening(parts, held, idle_ms) if request.call == "open" else None,
    }

    def seal(name: str, value: object, nonce: str | None) -> str:
        return receipt.seal_pieces(name, streamed.canonical(value, turn), nonce)

    statement = call_statement(fields, request.nonce, seal)
    fields["receipt"] = parts.key.sign_to_wire(CALL_PAYLOAD_TYPE, statement)
    return Signed(SignedResult(*streamed.document(fields, turn)), digest(statement), ending.reason if ending else None)


def _opening(parts: Parts, held: Held, idle_ms: int) -> dict[str, Any]:
    admitted, visit = held.planned.admitted, held.visit
    return {
        "instance": secrets.token_hex(16),
        "idleMs": idle_ms,
        "storeId": held.claimed.store.index.store_id,
        "inputHash": held.snapshot.hash if held.snapshot else None,
        "treeHashBefore": visit and visit.tree_hash,
        "folderLimits": visit and visit.found.limits.to_wire(),
        **evidence.build(parts, admitted.catalog, admitted.clearance),
        **evidence.confinement(held.confinement),
        "requestedNetwork": admitted.terms.network,
        "unenforced": evidence.unenforced(parts, visit is not None),
        "landlock": evidence.landlock(held.confinement, None),
    }
