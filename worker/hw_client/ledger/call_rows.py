"""What the row of a session's call may hold, and how to check a session's rows against their receipts. Pure."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

from pydantic.alias_generators import to_camel

from hw_client.ledger.rows import OUTCOMES, WITHOUT_RECEIPT, Outcome, Row, stamp
from hw_spec.calls import CALL_PAYLOAD_TYPE, CallResult
from hw_spec.dsse import decode_base64
from hw_spec.hashing import digest
from hw_spec.verifier import EvidenceRejected, audit

#: The columns that copy the field of the same name, which the receipt signs in the clear.
_COPIED = ("status", "reason", "mode", "exit_code", "signal", "duration_ms")
_IDENTITY = ("org_id", "run_id", "op_id", "dispatch_hash", "call_number", "call", "call_hash")


@dataclass(frozen=True)
class CallRow:
    """One call and its outcome. `dispatch_hash` is that of its session's own row."""

    id: int
    org_id: str
    run_id: str
    op_id: str
    dispatch_hash: str
    call_number: int
    call: str
    call_hash: str
    sent_at: datetime
    outcome: Outcome
    settled_at: datetime | None
    violations: list[dict[str, str]] | None
    status: str | None
    reason: str | None
    mode: str | None
    exit_code: int | None
    signal: int | None
    duration_ms: int | None
    stdout_bytes: int | None
    stderr_bytes: int | None
    receipt: dict[str, Any] | None
    payload_metadata: dict[str, Any] | None = None

    @property
    def key(self) -> str:
        return f"{self.org_id}/{self.run_id}/{self.op_id}"

    def to_wire(self) -> dict[str, Any]:
        return {
            to_camel(name): stamp(each) if isinstance(each, datetime) else each for name, each in asdict(self).items()
        }


def of_result(result: CallResult) -> dict[str, Any]:
    """Returns the columns that a verified answer fills."""
    sizes = {"stdout_bytes": len(result.stdout_bytes), "stderr_bytes": len(result.stderr_bytes)}
    copied = result.model_dump(mode="json", include=set(_COPIED), by_alias=False)
    return copied | sizes | {"outcome": OUTCOMES[result.status], "receipt": result.receipt.to_wire()}


def session_faults(session: Row, calls: Iterable[CallRow], trusted_keys: Sequence[str]) -> Iterator[str]:
    """How one session's rows, oldest first, differ from the chain that a trusted supervisor signed.

    A call whose answer never came leaves a gap only at the end, where the session's own receipt names its hash.
    """
    head, length, unanswered = None, 0, set()
    for row in calls:
        if row.receipt is None:
            unanswered.add(row.call_hash)
            if row.outcome not in WITHOUT_RECEIPT or row.status is not None:
                yield f"call {row.call_number} has no receipt for its outcome"
            continue
        try:
            signed = audit(row.receipt, trusted_keys, CALL_PAYLOAD_TYPE)
        except EvidenceRejected as rejection:
            yield f"call {row.call_number}: {'; '.join(map(str, rejection.violations))}"
            return
        columns = {name: signed[to_camel(name)] for name in (*_COPIED, *_IDENTITY)} | {
            "outcome": OUTCOMES[signed["status"]]
        }
        for name in [name for name, value in columns.items() if getattr(row, name) != value]:
            yield f"call {row.call_number}: {to_camel(name)} differs from the receipt's"
        if (signed["callNumber"], signed["previous"]) != (length + 1, head or row.dispatch_hash):
            yield f"call {row.call_number} does not follow call {length}: one is missing, or they are out of order"
        head, length = digest(decode_base64(row.receipt["payload"])), signed["callNumber"]

    if end := _signed_end(session, trusted_keys):
        is_unanswered = end["callCount"] == length + 1 and end["lastCallHash"] in unanswered
        if not is_unanswered and (end["callCount"], end["lastReceiptHash"]) != (length, head):
            yield f"its result names {end['callCount']} calls, and the rows end otherwise, at call {length}"


def _signed_end(session: Row, trusted_keys: Sequence[str]) -> Any:
    try:
        return session.receipt and audit(session.receipt, trusted_keys).get("session")
    except EvidenceRejected:
        return None  # the row's own check says so
