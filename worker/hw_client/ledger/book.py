"""Writes and reads the ledger."""

import functools
import importlib
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from typing import Any, Self, TypeVar

import sqlalchemy as sa

from hw_client.errors import LedgerError, WorkerError
from hw_client.ledger import call_rows, chain, metadata, rows, schema, upkeep, verification
from hw_client.ledger.call_rows import CallRow
from hw_client.ledger.checkpoints import Checkpoint
from hw_client.ledger.database import Database
from hw_client.ledger.events import Link
from hw_client.ledger.queries import checked_time, filters, period
from hw_client.ledger.rows import Outcome, Row, Standing
from hw_client.ledger.schema import CALLS, EVENTS, LEDGER
from hw_client.ledger.upkeep import Taken
from hw_client.ledger.verification import Demands, Verification
from hw_spec.calls import CallRequest, CallResult
from hw_spec.dispatch import Dispatch
from hw_spec.errors import Fault
from hw_spec.result import Result
from hw_spec.verifier import EvidenceRejected, Violation

T = TypeVar("T")

_PAGE_ROWS = 500
_BLANK = dict.fromkeys(schema.OUTCOME_COLUMNS)
_PENDING = _BLANK | {"outcome": "pending", "standing": Standing.PENDING}
# Each write returns the row as the database now has it, which is what its event must cover.
_THE_ROW = LEDGER.update().where(LEDGER.c.dispatch_hash == sa.bindparam("hash")).returning(*chain.STORED["operation"])
_UP_TO_STANDING = _THE_ROW.where(LEDGER.c.standing <= sa.bindparam("up_to"))
_SENT_AGAIN = _THE_ROW.values(may_have_run_before=LEDGER.c.may_have_run_before | (LEDGER.c.outcome != "blocked"))
_NEW_CALL = CALLS.insert().returning(*chain.STORED["call"])
_UNANSWERED_CALL = (
    CALLS.update()
    .where(CALLS.c.call_hash == sa.bindparam("hash"), CALLS.c.receipt.is_(None))
    .returning(*chain.STORED["call"])
)


class Ledger:
    """One row for each dispatch, call and refusal, and a chain with an event for each write to a row.

    Threads and processes may share it. A write is on the disk.
    """

    def __init__(self, location: str | os.PathLike[str], *, create: bool = True) -> None:
        """`location` is an SQLite file or a PostgreSQL URL. It is opened and migrated now."""
        self._database = database = Database(location)
        self.name = database.name
        missing = LedgerError(f"There is no ledger at {self.name}. Name one with --ledger or SANDBOX_LEDGER.")
        if create:
            database.prepare_for_writing()
        elif database.file and not os.path.exists(database.file):
            raise missing
        # Looking first lets an auditor open it without the right to write.
        version = database.read(lambda connection: schema.version_of(connection, self.name))
        if not (version or create):
            raise missing
        if version < len(schema.MIGRATIONS):
            with database.transaction() as connection:
                schema.migrate(connection, self.name)
        insert = importlib.import_module(f"sqlalchemy.dialects.{database.engine.dialect.name}").insert
        self._insert = (
            insert(LEDGER)
            .on_conflict_do_nothing(index_elements=["dispatch_hash"])
            .returning(*chain.STORED["operation"])
        )
        self._parts_made: set[schema.Part] = set()

    def record_dispatch(self, dispatch: Dispatch, dispatch_hash: str, worker: str) -> bool:
        """Adds a pending row, unless the dispatch has one. Returns True if it was sent before, and may have run."""
        values = dispatch.model_dump(
            include={"org_id", "run_id", "op_id", "op", "runtime", "specialist_id"}, by_alias=False
        )
        values |= {"dispatch_hash": dispatch_hash, "worker": worker, "dispatched_at": datetime.now(UTC)}
        with self._writing() as connection:
            if added := _write(connection, self._insert, values | _PENDING):
                chain.record(connection, "added", "operation", added, metadata.of_request(dispatch))
                return False
            noted = connection.execute(_SENT_AGAIN, {"hash": dispatch_hash}).mappings().one()
            # It is being sent again, and may run this time.
            pending = _write(
                connection, _UP_TO_STANDING, _PENDING | {"hash": dispatch_hash, "up_to": Standing.NOT_FINAL}
            )
            chain.record(connection, "changed", "operation", pending or noted)
            return bool(noted["may_have_run_before"])

    def record_refusal(self, request: Mapping[str, Any], reason: str, faults: Iterable[Fault], worker: str) -> None:
        """Adds a `blocked` row for a request that the gate refused. It never became a dispatch, and has no hash."""
        now = datetime.now(UTC)
        values = _BLANK | rows.of_refusal(request, reason) | {"worker": worker, "dispatched_at": now, "settled_at": now}
        values["dispatch_hash"] = f"refused:{secrets.token_hex(16)}"
        with self._writing() as connection:
            added = connection.execute(self._insert, values).mappings().one()
            chain.record(connection, "added", "operation", added, metadata.of_refusal(request.get("args"), faults))

    def record_result(self, dispatch_hash: str, result: Result, may_have_run_before: bool = False) -> None:
        """Records a verified result. It replaces an earlier one only if it shows more of what ran."""
        values, marked = rows.of_result(result), None
        with self._writing() as connection:
            if may_have_run_before:
                marked = _write(connection, _THE_ROW, {"hash": dispatch_hash, "may_have_run_before": True})
            if settled := _settle(connection, dispatch_hash, values) or _correct(connection, dispatch_hash, values):
                chain.record(connection, "changed", "operation", settled, metadata.of_result(result))
            else:
                _record_change(connection, marked)

    def replace_unsent(self, dispatch_hash: str, replacement_hash: str) -> None:
        """Gives the row of a dispatch that never left this process to the same request in another version."""
        values = {"hash": dispatch_hash, "dispatch_hash": replacement_hash}
        with self._writing() as connection:
            _record_change(connection, _write(connection, _THE_ROW, values))

    def record_rejection(self, dispatch_hash: str, violations: Iterable[Violation]) -> None:
        """Records a rejected result. Its violations stay in the row, whatever result came before or comes after."""
        values = {"hash": dispatch_hash, "violations": rows.of_violations(violations)}
        with self._writing() as connection:
            _settle(connection, dispatch_hash, {"outcome": "unsandboxed", "standing": Standing.REJECTED})
            _record_change(connection, _write(connection, _THE_ROW, values))

    def record_no_result(self, dispatch_hash: str, outcome: Outcome, reason: str) -> None:
        values = {"outcome": outcome, "reason": reason, "standing": Standing.NO_RESULT}
        with self._writing() as connection:
            _record_change(connection, _settle(connection, dispatch_hash, values))

    def rows(
        self,
        org_id: str | None = None,
        run_id: str | None = None,
        op_id: str | None = None,
        *,
        row_id: int | None = None,
        outcome: Outcome | None = None,
        cleanup_retrying: bool = False,
        newest_first: bool = False,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Iterator[Row]:
        """Yields the matching rows. "unsandboxed" finds every row that was ever given a rejected result.

        `since` and `until` choose by `dispatched_at`: from the first, up to but without the second.
        """
        wanted = filters(LEDGER, org_id=org_id, run_id=run_id, op_id=op_id, id=row_id)
        query = sa.select(LEDGER).where(*wanted, *period(LEDGER.c.dispatched_at, since, until))
        if outcome == "unsandboxed":
            query = query.where(LEDGER.c.violations.is_not(None))
        elif outcome:
            query = query.filter_by(outcome=outcome)
        if cleanup_retrying:
            query = query.filter_by(cleanup_state="retrying")
        return self._pages(_select, query, LEDGER.c.id, newest_first)

    def record_call(self, call: CallRequest, call_hash: str, dispatch_hash: str) -> None:
        """Adds a pending row for a call that is about to be sent."""
        self._make("calls")
        values = call.model_dump(include={"org_id", "run_id", "op_id", "call_number", "call"}, by_alias=False)
        values |= {"dispatch_hash": dispatch_hash, "call_hash": call_hash, "sent_at": datetime.now(UTC)}
        with self._writing() as connection:
            added = connection.execute(_NEW_CALL, values | {"outcome": "pending"}).mappings().one()
            chain.record(connection, "added", "call", added, metadata.of_request(call))

    def record_call_result(self, result: CallResult) -> None:
        self._settle_call(result.call_hash, call_rows.of_result(result), metadata.of_call_result(result))

    def record_call_failure(self, call_hash: str, error: WorkerError | EvidenceRejected) -> None:
        """For a call whose answer did not come, or was rejected. A verified one may still follow."""
        values: dict[str, Any]
        if isinstance(error, EvidenceRejected):
            values = {"outcome": "unsandboxed", "violations": rows.of_violations(error.violations)}
        else:
            values = {"outcome": "failed", "reason": f"http_{error.problem.status}" if error.problem else "no_answer"}
        self._settle_call(call_hash, values, None)

    def calls(
        self,
        org_id: str | None = None,
        run_id: str | None = None,
        op_id: str | None = None,
        *,
        dispatch_hash: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Iterator[CallRow]:
        """Yields the rows of the matching sessions' calls, oldest first. The times choose by `sent_at`."""
        wanted = filters(CALLS, org_id=org_id, run_id=run_id, op_id=op_id, dispatch_hash=dispatch_hash)
        query = sa.select(CALLS).where(*wanted, *period(CALLS.c.sent_at, since, until))
        if self._database.read(lambda connection: schema.version_of(connection, self.name, "calls")):
            yield from self._pages(_select_calls, query, CALLS.c.id)

    def events(self) -> Iterator[Link]:
        """Yields the chain's events as they are stored, oldest first."""
        if self._database.read(lambda connection: chain.has_events(connection, self.name)):
            yield from self._pages(_select_events, sa.select(EVENTS), EVENTS.c.sequence)

    def checkpoint(self, *, read_only: bool = False) -> Taken:
        """Takes a checkpoint. Unless `read_only`, it first adopts what released clients have written."""
        return upkeep.checkpoint(self._database, read_only)

    def verify(
        self,
        trusted_keys: Sequence[str],
        checkpoints: Sequence[Checkpoint] = (),
        *,
        org_id: str | None = None,
        run_id: str | None = None,
        require_chained: bool = False,
        kept_since: datetime | None = None,
    ) -> Verification:
        """Checks one state of the whole ledger. On SQLite, this process's other threads cannot write meanwhile."""
        demands = Demands(checkpoints, require_chained, kept_since and checked_time("kept_since", kept_since))
        return self._database.read(
            lambda connection: verification.verify(connection, self.name, trusted_keys, demands, org_id, run_id),
            snapshot=True,
        )

    def prune(self, before: datetime, *, force: bool = False) -> int:
        """Deletes the rows that were settled before a time, with their calls, and returns how many. Events stay."""
        return upkeep.prune(self._database, checked_time("before", before), force)

    def close(self) -> None:
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _make(self, part: schema.Part) -> None:
        """Makes tables only when they are written to, so that opening needs no right to write."""
        if part not in self._parts_made:
            with self._database.transaction() as connection:
                schema.migrate(connection, self.name, part)
            self._parts_made.add(part)

    def _writing(self) -> AbstractContextManager[sa.Connection]:
        self._make("events")
        return self._database.transaction()

    def _settle_call(self, call_hash: str, values: dict[str, Any], shape: metadata.Metadata | None) -> None:
        values = values | {"settled_at": datetime.now(UTC), "hash": call_hash}
        with self._writing() as connection:
            if settled := _write(connection, _UNANSWERED_CALL, values):
                chain.record(connection, "changed", "call", settled, shape)

    def _pages(
        self,
        select: Callable[[sa.Select[Any], sa.Connection], list[T]],
        query: sa.Select[Any],
        by: sa.Column[Any],
        newest_first: bool = False,
    ) -> Iterator[T]:
        """Reads each page in a transaction of its own, so that a slow reader holds nobody up."""
        page = query = query.order_by(by.desc() if newest_first else by).limit(_PAGE_ROWS)
        while True:
            found = self._database.read(functools.partial(select, page))
            yield from found
            if len(found) < _PAGE_ROWS:
                return
            last = getattr(found[-1], by.name)
            page = query.where(by < last if newest_first else by > last)


def _write(connection: sa.Connection, statement: sa.Executable, values: Mapping[str, Any]) -> sa.RowMapping | None:
    """Returns the row that the statement has written, if any."""
    return connection.execute(statement, values).mappings().one_or_none()


def _record_change(connection: sa.Connection, changed: sa.RowMapping | None) -> None:
    if changed:
        chain.record(connection, "changed", "operation", changed)


def _settle(connection: sa.Connection, dispatch_hash: str, values: dict[str, Any]) -> sa.RowMapping | None:
    """Gives the row this outcome if its own has a lower standing, and then returns it."""
    which = {"hash": dispatch_hash, "up_to": values["standing"] - 1}
    return _write(connection, _UP_TO_STANDING, _BLANK | values | {"settled_at": datetime.now(UTC)} | which)


def _correct(connection: sa.Connection, dispatch_hash: str, values: dict[str, Any]) -> sa.RowMapping | None:
    """Replaces the row's verified result with another that shows more of what ran, and then returns it."""
    query = sa.select(LEDGER).filter_by(dispatch_hash=dispatch_hash).with_for_update()
    stored = connection.execute(query).mappings().first()
    if stored is None or stored["receipt"] is None or rows.progress(values) <= rows.progress(stored):
        return None
    kept = {
        "standing": stored["standing"],
        "may_have_run_before": stored["may_have_run_before"] or stored["status"] != "denied",
    }
    values = _BLANK | values | kept | {"settled_at": datetime.now(UTC), "hash": dispatch_hash}
    return _write(connection, _THE_ROW, values)


def _select(query: sa.Select[Any], connection: sa.Connection) -> list[Row]:
    found = connection.execute(query).mappings().all()
    shapes = chain.payload_metadata(connection, "operation", [stored["id"] for stored in found])
    return [rows.row_of(stored, shapes.get(stored["id"])) for stored in found]


def _select_calls(query: sa.Select[Any], connection: sa.Connection) -> list[CallRow]:
    found = connection.execute(query).mappings().all()
    shapes = chain.payload_metadata(connection, "call", [stored["id"] for stored in found])
    return [CallRow(**stored, payload_metadata=shapes.get(stored["id"])) for stored in found]


def _select_events(query: sa.Select[Any], connection: sa.Connection) -> list[Link]:
    return list(map(chain.link_of, connection.execute(query).mappings()))
