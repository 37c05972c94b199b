"""Writes and reads the ledger."""

import functools
import importlib
import os
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, Self

import sqlalchemy as sa

from hw_client.errors import LedgerError, WorkerError
from hw_client.ledger import call_rows, rows, schema
from hw_client.ledger.call_rows import CallRow
from hw_client.ledger.database import Database
from hw_client.ledger.rows import Outcome, Row, Standing
from hw_client.ledger.schema import CALLS, LEDGER
from hw_spec.calls import CallRequest, CallResult
from hw_spec.dispatch import Dispatch
from hw_spec.result import Result
from hw_spec.verifier import EvidenceRejected, Violation

_PAGE_ROWS = 500
_BLANK = dict.fromkeys(schema.OUTCOME_COLUMNS)
_PENDING = _BLANK | {"outcome": "pending", "standing": Standing.PENDING}
_THE_ROW = LEDGER.update().where(LEDGER.c.dispatch_hash == sa.bindparam("hash"))
_UP_TO_STANDING = _THE_ROW.where(LEDGER.c.standing <= sa.bindparam("up_to"))
_THE_CALL = CALLS.update().where(CALLS.c.call_hash == sa.bindparam("hash"))


class Ledger:
    """One row for each dispatch, and for each call. Threads and processes may share it. A write is on the disk."""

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
        self._insert = insert(LEDGER).on_conflict_do_nothing(index_elements=["dispatch_hash"]).returning(LEDGER.c.id)
        self._has_additions = False

    def record_dispatch(self, dispatch: Dispatch, dispatch_hash: str, worker: str) -> bool:
        """Adds a pending row, unless the dispatch has one. Returns True if it was sent before, and may have run."""
        values = dispatch.model_dump(
            include={"org_id", "run_id", "op_id", "op", "runtime", "specialist_id"}, by_alias=False
        )
        values |= {"dispatch_hash": dispatch_hash, "worker": worker, "dispatched_at": datetime.now(UTC)}
        with self._database.transaction() as connection:
            if connection.execute(self._insert, values | _PENDING).all():
                return False
            may_have_run = LEDGER.c.may_have_run_before | (LEDGER.c.outcome != "blocked")
            noting = _THE_ROW.values(may_have_run_before=may_have_run).returning(LEDGER.c.may_have_run_before)
            before = connection.execute(noting, {"hash": dispatch_hash}).scalar_one()
            # It is being sent again, and may run this time.
            connection.execute(_UP_TO_STANDING, _PENDING | {"hash": dispatch_hash, "up_to": Standing.NOT_FINAL})
            return bool(before)

    def record_result(self, dispatch_hash: str, result: Result, may_have_run_before: bool = False) -> None:
        """Records a verified result. It replaces an earlier one only if it shows more of what ran."""
        values = rows.of_result(result)
        with self._database.transaction() as connection:
            if may_have_run_before:
                connection.execute(_THE_ROW, {"hash": dispatch_hash, "may_have_run_before": True})
            if not _settle(connection, dispatch_hash, values):
                _correct(connection, dispatch_hash, values)

    def replace_unsent(self, dispatch_hash: str, replacement_hash: str) -> None:
        """Gives the row of a dispatch that never left this process to the same request in another version."""
        with self._database.transaction() as connection:
            connection.execute(_THE_ROW, {"hash": dispatch_hash, "dispatch_hash": replacement_hash})

    def record_rejection(self, dispatch_hash: str, violations: Iterable[Violation]) -> None:
        """Records a rejected result. Its violations stay in the row, whatever result came before or comes after."""
        with self._database.transaction() as connection:
            _settle(connection, dispatch_hash, {"outcome": "unsandboxed", "standing": Standing.REJECTED})
            connection.execute(_THE_ROW, {"hash": dispatch_hash, "violations": rows.of_violations(violations)})

    def record_no_result(self, dispatch_hash: str, outcome: Outcome, reason: str) -> None:
        with self._database.transaction() as connection:
            _settle(connection, dispatch_hash, {"outcome": outcome, "reason": reason, "standing": Standing.NO_RESULT})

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
    ) -> Iterator[Row]:
        """Yields the matching rows. "unsandboxed" finds every row that was ever given a rejected result."""
        if any(name and not (name.isascii() and name.isprintable()) for name in (org_id, run_id, op_id)):
            return  # no id is like that, and a driver may refuse to ask
        wanted = {"org_id": org_id, "run_id": run_id, "op_id": op_id, "id": row_id}
        query = sa.select(LEDGER).filter_by(**{name: value for name, value in wanted.items() if value is not None})
        if outcome == "unsandboxed":
            query = query.where(LEDGER.c.violations.is_not(None))
        elif outcome:
            query = query.filter_by(outcome=outcome)
        if cleanup_retrying:
            query = query.filter_by(cleanup_state="retrying")
        page = query = query.order_by(LEDGER.c.id.desc() if newest_first else LEDGER.c.id).limit(_PAGE_ROWS)
        while True:
            found = self._database.read(functools.partial(_select, page))
            yield from found
            if len(found) < _PAGE_ROWS:
                return
            page = query.where(LEDGER.c.id < found[-1].id if newest_first else LEDGER.c.id > found[-1].id)

    def record_call(self, call: CallRequest, call_hash: str, dispatch_hash: str) -> None:
        """Adds a pending row for a call that is about to be sent."""
        if not self._has_additions:
            with self._database.transaction() as connection:
                schema.migrate(connection, self.name, of_additions=True)
            self._has_additions = True
        values = call.model_dump(include={"org_id", "run_id", "op_id", "call_number", "call"}, by_alias=False)
        values |= {"dispatch_hash": dispatch_hash, "call_hash": call_hash, "sent_at": datetime.now(UTC)}
        with self._database.transaction() as connection:
            connection.execute(CALLS.insert(), values | {"outcome": "pending"})

    def record_call_result(self, result: CallResult) -> None:
        values = call_rows.of_result(result) | {"settled_at": datetime.now(UTC), "hash": result.call_hash}
        with self._database.transaction() as connection:
            connection.execute(_THE_CALL, values)

    def record_call_failure(self, call_hash: str, error: WorkerError | EvidenceRejected) -> None:
        """For a call whose answer did not come, or was rejected. A verified one may still follow."""
        values: dict[str, Any]
        if isinstance(error, EvidenceRejected):
            values = {"outcome": "unsandboxed", "violations": rows.of_violations(error.violations)}
        else:
            values = {"outcome": "failed", "reason": f"http_{error.problem.status}" if error.problem else "no_answer"}
        with self._database.transaction() as connection:
            connection.execute(_THE_CALL, values | {"settled_at": datetime.now(UTC), "hash": call_hash})

    def calls(
        self,
        org_id: str | None = None,
        run_id: str | None = None,
        op_id: str | None = None,
        *,
        dispatch_hash: str | None = None,
    ) -> Iterator[CallRow]:
        """Yields the rows of the matching sessions' calls, oldest first."""
        wanted = {"org_id": org_id, "run_id": run_id, "op_id": op_id, "dispatch_hash": dispatch_hash}
        if any(name and not (name.isascii() and name.isprintable()) for name in wanted.values()):
            return
        if not self._database.read(lambda connection: schema.version_of(connection, self.name, of_additions=True)):
            return
        query = sa.select(CALLS).filter_by(**{name: value for name, value in wanted.items() if value is not None})
        page = query = query.order_by(CALLS.c.id).limit(_PAGE_ROWS)
        while found := self._database.read(functools.partial(_select_calls, page)):
            yield from found
            page = query.where(CALLS.c.id > found[-1].id)

    def close(self) -> None:
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _settle(connection: sa.Connection, dispatch_hash: str, values: dict[str, Any]) -> bool:
    """Gives the row this outcome if its own has a lower standing, and returns whether it had."""
    which = {"hash": dispatch_hash, "up_to": values["standing"] - 1}
    return connection.execute(_UP_TO_STANDING, _BLANK | values | {"settled_at": datetime.now(UTC)} | which).rowcount > 0


def _correct(connection: sa.Connection, dispatch_hash: str, values: dict[str, Any]) -> None:
    """Replaces the row's verified result with another that shows more of what ran."""
    query = sa.select(LEDGER).filter_by(dispatch_hash=dispatch_hash).with_for_update()
    stored = connection.execute(query).mappings().first()
    if stored is None or stored["receipt"] is None or rows.progress(values) <= rows.progress(stored):
        return
    kept = {
        "standing": stored["standing"],
        "may_have_run_before": stored["may_have_run_before"] or stored["status"] != "denied",
    }
    connection.execute(_THE_ROW, _BLANK | values | kept | {"settled_at": datetime.now(UTC), "hash": dispatch_hash})


def _select(query: sa.Select[Any], connection: sa.Connection) -> list[Row]:
    found = connection.execute(query).mappings()
    return [Row(**{name: value for name, value in stored.items() if name != "standing"}) for stored in found]


def _select_calls(query: sa.Select[Any], connection: sa.Connection) -> list[CallRow]:
    return [CallRow(**stored) for stored in connection.execute(query).mappings()]
