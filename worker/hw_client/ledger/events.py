"""What an event of the chain says, and how it is tied to the one before. Pure."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from hw_client.ledger import rows
from hw_client.ledger.rows import Standing
from hw_client.ledger.schema import OUTCOME_COLUMNS
from hw_spec.hashing import digest
from hw_spec.wire import Version1, WireModel

RowType = Literal["operation", "call"]
#: What the first event follows.
NO_HASH = "sha256:" + "0" * 64
#: A state has these apart from its two digests, because each changes by a rule of its own.
_APART = ("dispatch_hash", "may_have_run_before", "violations")
_OUTCOME = frozenset(OUTCOME_COLUMNS)


class RowKey(NamedTuple):
    type: str
    id: int

    def __str__(self) -> str:
        return f"call row {self.id}" if self.type == "call" else f"row {self.id}"


@dataclass(frozen=True, slots=True)
class State:
    """A row at one moment. It covers every column, and names no org, run or operation, since it outlives the row."""

    #: A digest of the columns that never change.
    fixed: str
    #: A digest of the columns that an outcome fills.
    result: str
    dispatch_hash: str
    added_at: str
    outcome: str
    standing: int
    may_have_run_before: bool
    reason: str | None = None
    settled_at: str | None = None
    #: The `Progress` of an operation's verified result.
    progress: int | None = None
    #: A digest of that column.
    violations: str | None = None


class RowEvent(WireModel):
    """A client has added or changed a row; or a row that was written outside the chain is `adopted` as it was found."""

    event_version: Version1
    kind: Literal["added", "changed", "adopted"]
    at: str
    state: State
    #: The redacted shape of the request that was added, or of the result that changed the row.
    metadata: dict[str, bool | int | list[str]] | None = None


class PruneEvent(WireModel):
    """Every row that was settled before a time is deleted. It cannot name rows, so nobody can pick some."""

    event_version: Version1
    kind: Literal["pruned"]
    at: str
    before: str
    #: How many faults the ledger had, if the prune was forced.
    fault_count: int


class Link(NamedTuple):
    """An event as it is stored. A prune has no row."""

    sequence: int
    row_type: str | None
    row_id: int | None
    body: str
    hash: str

    def hash_after(self, previous: str) -> str:
        parts = (previous, self.sequence, self.row_type or "", "" if self.row_id is None else self.row_id, self.body)
        return digest("\n".join(map(str, parts)).encode())

    def to_wire(self) -> dict[str, Any]:
        return dict(zip(("sequence", "rowType", "rowId", "body", "hash"), self, strict=True))


def exact_stamp(moment: datetime) -> str:
    """RFC 3339 in UTC with microseconds, so that two compare as text as they do as times."""
    return moment.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def state_of(row_type: str, stored: Mapping[Any, Any]) -> State:
    """Returns the state of a row with these columns, whatever has been put in them."""
    fixed: dict[str, Any] = {}
    result: dict[str, Any] = {}
    for name, value in stored.items():
        if value is not None and name not in _APART:
            (result if name in _OUTCOME else fixed)[name] = value
    has_receipt, is_call = "receipt" in result, row_type == "call"
    standing = (Standing.FINAL if has_receipt else Standing.PENDING) if is_call else stored["standing"]
    return State(
        fixed=_digest(fixed),
        result=_digest(result),
        dispatch_hash=str(stored["dispatch_hash"]),
        added_at=_time(stored["sent_at" if is_call else "dispatched_at"]),
        outcome=str(stored["outcome"]),
        standing=int(standing) if isinstance(standing, int) else -1,
        may_have_run_before=not is_call and bool(stored["may_have_run_before"]),
        reason=str(result["reason"]) if "reason" in result else None,
        settled_at=_time(result["settled_at"]) if "settled_at" in result else None,
        progress=int(rows.progress(stored)) if has_receipt and not is_call else None,
        violations=None if stored["violations"] is None else _digest(stored["violations"]),
    )


def _as_sqlite_has_it(value: object) -> str:
    """Spells PostgreSQL's times as SQLite's text, so that a row has the same digests in either."""
    if isinstance(value, datetime):
        return value.astimezone(UTC).replace(tzinfo=None).isoformat(" ", "microseconds")
    return repr(value)


_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=_as_sqlite_has_it)


def _digest(value: object) -> str:
    return digest(_ENCODER.encode(value).encode())


def _time(value: object) -> str:
    return (value if isinstance(value, str) else _as_sqlite_has_it(value)).replace(" ", "T") + "Z"
