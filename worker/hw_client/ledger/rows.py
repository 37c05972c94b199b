"""What a row may hold, and how to check one against its receipt. Pure."""

import base64
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from enum import IntEnum
from typing import Any, Literal

from pydantic import ConfigDict, TypeAdapter
from pydantic.alias_generators import to_camel

from hw_spec.denials import Denial
from hw_spec.names import Id
from hw_spec.reasons import NOT_KEPT, OUTCOME_LOST, Reason
from hw_spec.result import Result
from hw_spec.verifier import EvidenceRejected, Violation, audit
from hw_spec.wire import WireModel

Outcome = Literal["pending", "succeeded", "blocked", "failed", "cancelled", "unsandboxed"]

OUTCOMES: dict[str, Outcome] = {
    "ok": "succeeded",
    "denied": "blocked",
    "error": "failed",
    "timeout": "failed",
    "cancelled": "cancelled",
}
WITHOUT_RECEIPT = ("pending", "blocked", "failed", "cancelled", "unsandboxed")
#: The columns that copy the field of the same name, which the receipt signs in the clear.
_COPIED = (
    "status",
    "reason",
    "exit_code",
    "signal",
    "duration_ms",
    "mode",
    "sandbox_backend",
    "supervisor_version",
    "operation_manifest_hash",
    "sandbox_profile_hash",
    "seccomp_profile_hash",
    "requested_network",
    "effective_network",
    "limits",
    "cleanup",
)
_IDENTITY = ("org_id", "run_id", "op_id", "dispatch_hash")
#: The worker does not keep these results, or they only say that it no longer has the real one.
_NOT_FINAL = (*NOT_KEPT, Reason.RESULT_EXPIRED)
#: With these, a sandbox that was being built may have failed before its program began.
_MAY_PRECEDE_THE_PROGRAM = (
    Reason.LAUNCH_FAILED,
    Reason.SECCOMP_FAILED,
    Reason.LANDLOCK_FAILED,
    Reason.SANDBOX_DIED,
    Reason.PROXY_DIED,
    Reason.HOST_DISK_FULL,
    Reason.HOST_OUT_OF_MEMORY,
    Reason.INTERNAL_ERROR,
    Reason.CANCELLED,
)
_FIELD_NAMES = frozenset(map(to_camel, Result.model_fields))
_VIOLATIONS_KEPT = 100
_ID = TypeAdapter[str](Id)


class Standing(IntEnum):
    """A dispatch that is sent again keeps its row. An outcome gives way only to one that stands higher."""

    PENDING = 0
    NO_RESULT = 1
    NOT_FINAL = 2
    REJECTED = 3
    FINAL = 4


class Progress(IntEnum):
    """How far a verified result shows that its operation got. Of two results for one dispatch, the further stays."""

    DENIED = 0
    NO_SANDBOX = 1
    MAY_HAVE_RUN = 2
    RAN = 3
    SUCCEEDED = 4


class Forensics(WireModel):
    """What was refused, and when. Each is None in a row with no receipt, or with one of version 1."""

    model_config = ConfigDict(extra="ignore")

    denials: list[Denial] | None = None
    finished_at: str | None = None
    sequence: int | None = None


@dataclass(frozen=True)
class Row:
    """One dispatch and its outcome. docs/ledger.md explains each column."""

    id: int
    org_id: str
    run_id: str
    op_id: str
    dispatch_hash: str
    op: str
    runtime: str | None
    specialist_id: str | None
    worker: str
    dispatched_at: datetime
    outcome: Outcome
    settled_at: datetime | None
    violations: list[dict[str, str]] | None
    may_have_run_before: bool
    status: str | None
    reason: str | None
    exit_code: int | None
    signal: int | None
    duration_ms: int | None
    stdout_bytes: int | None
    stderr_bytes: int | None
    output_count: int | None
    mode: str | None
    sandbox_backend: str | None
    supervisor_version: str | None
    operation_manifest_hash: str | None
    sandbox_profile_hash: str | None
    seccomp_profile_hash: str | None
    requested_network: str | None
    effective_network: str | None
    limits: dict[str, Any] | None
    cleanup: dict[str, bool] | None
    cleanup_state: Literal["complete", "retrying"] | None
    cleanup_retry_seconds: int | None
    receipt: dict[str, Any] | None
    #: The redacted shape of its `request` and its `result`. A released client records none.
    payload_metadata: dict[str, Any] | None = None

    @property
    def key(self) -> str:
        return f"{self.org_id}/{self.run_id}/{self.op_id}"

    @property
    def forensics(self) -> "Forensics":
        """Read from the receipt, which `faults` checks. A column would keep a released client from the table."""
        try:
            return Forensics.model_validate_json(base64.b64decode((self.receipt or {})["payload"]))
        except (KeyError, TypeError, ValueError):  # no receipt, or one that was tampered with
            return Forensics()

    def to_wire(self) -> dict[str, Any]:
        values = asdict(self) | self.forensics.model_dump(by_alias=False)
        if isinstance(self.settled_at, datetime) and isinstance(self.cleanup_retry_seconds, int):
            with contextlib.suppress(OverflowError):  # in a row that was tampered with
                values["cleanup_retry_until"] = self.settled_at + timedelta(seconds=self.cleanup_retry_seconds)
        return {to_camel(name): stamp(each) if isinstance(each, datetime) else each for name, each in values.items()}

    def faults(self, trusted_keys: Sequence[str]) -> list[str]:
        """Lists how the row differs from what a trusted supervisor signed. With no receipt it may claim no result."""
        if not isinstance(self.dispatched_at, datetime) or not isinstance(self.settled_at, datetime | None):
            return ["one of its times is damaged"]
        if self.receipt is None:
            claims = [
                name for name in (*_COPIED, "cleanup_state") if name != "reason" and getattr(self, name) is not None
            ]
            claims += ["outcome"] * (self.outcome not in WITHOUT_RECEIPT)
            return [f"it has no receipt for its {', '.join(map(to_camel, claims))}"] if claims else []
        try:
            statement = audit(self.receipt, trusted_keys)
        except EvidenceRejected as rejection:
            return list(map(str, rejection.violations))
        signed = _signed_columns(statement) | {name: statement[to_camel(name)] for name in _IDENTITY}
        wrong = [name for name, value in signed.items() if getattr(self, name) != value]
        return [f"{to_camel(name)} differs from the receipt's" for name in wrong]


def row_of(stored: Mapping[Any, Any], payload_metadata: dict[str, Any] | None = None) -> Row:
    columns = {name: value for name, value in stored.items() if name != "standing"}
    return Row(**columns, payload_metadata=payload_metadata)


def stamp(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _signed_columns(signed: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the signed columns of a result in wire form, or of the statement in its receipt."""
    # The verifier accepts an incomplete cleanup only while it is being retried.
    retry = signed["cleanupRetry"]
    return {name: signed[to_camel(name)] for name in _COPIED} | {
        "outcome": OUTCOMES[signed["status"]],
        "cleanup_state": "retrying" if retry else "complete",
        "cleanup_retry_seconds": retry and retry["ttlSeconds"],
    }


def progress(columns: Mapping[Any, Any]) -> Progress:
    """Returns how far the result in these columns shows that its operation got."""
    if columns["status"] in ("ok", "denied"):
        return Progress.SUCCEEDED if columns["status"] == "ok" else Progress.DENIED
    if columns["limits"] is None:
        return Progress.MAY_HAVE_RUN if columns["reason"] in OUTCOME_LOST else Progress.NO_SANDBOX
    has_ended = columns["exit_code"] is not None or columns["signal"] is not None
    return Progress.RAN if has_ended or columns["reason"] not in _MAY_PRECEDE_THE_PROGRAM else Progress.MAY_HAVE_RUN


def of_result(result: Result) -> dict[str, Any]:
    """Returns the columns that a verified result fills."""
    signed = result.model_dump(mode="json", include={*_COPIED, "cleanup_retry", "receipt"})
    return _signed_columns(signed) | {
        "standing": Standing.NOT_FINAL if result.reason in _NOT_FINAL and not result.limits else Standing.FINAL,
        "stdout_bytes": len(result.stdout_bytes),
        "stderr_bytes": len(result.stderr_bytes),
        "output_count": len(result.outputs),
        "receipt": signed["receipt"],
    }


def of_refusal(request: Mapping[str, Any], reason: str) -> dict[str, Any]:
    """Returns the columns of a request that the gate refused. Of its text they keep only well-formed ids."""

    def named(column: str) -> str | None:
        try:
            return _ID.validate_python(request.get(to_camel(column)), strict=True)
        except ValueError:
            return None

    return {
        **{column: named(column) or "" for column in ("org_id", "run_id", "op_id", "op")},
        **{column: named(column) for column in ("runtime", "specialist_id")},
        "outcome": "blocked",
        "reason": reason,
        "standing": Standing.FINAL,
    }


def of_violations(violations: Iterable[Violation]) -> list[dict[str, str]]:
    """Returns the violations' codes and known field names. All else in a rejected result is an attacker's text."""
    named = ((str(violation.code), violation.field.partition(".")[0]) for violation in violations)
    kept = sorted({(code, field if field in _FIELD_NAMES else "") for code, field in named})
    return [{"code": code, "field": field} for code, field in kept[:_VIOLATIONS_KEPT]]
