"""Appends to the table of events, and reads it and the rows that it covers, in the caller's transaction."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal

import sqlalchemy as sa

from hw_client.ledger import events, schema
from hw_client.ledger.events import NO_HASH, Link, PruneEvent, RowEvent, RowKey, State
from hw_client.ledger.metadata import Metadata
from hw_client.ledger.schema import CALLS, EVENTS, LEDGER

TABLES = {"operation": LEDGER, "call": CALLS}
#: The columns that a state is made from. Times are not parsed: SQLite compares their text, so its spelling counts.
STORED = {
    row_type: [
        sa.type_coerce(each, sa.types.NullType()).label(each.name) if each.name.endswith("_at") else each
        for each in table.columns
    ]
    for row_type, table in TABLES.items()
}
_PAGE_ROWS = 500
_HEAD = sa.select(EVENTS.c.sequence, EVENTS.c.hash).order_by(EVENTS.c.sequence.desc()).limit(sa.literal_column("1"))
_APPEND = EVENTS.insert()
#: Held from reading the last event to the commit. SQLite needs none, as it has one writer at a time.
_POSTGRES_LOCK = "SELECT pg_advisory_xact_lock(7528595416385349491)"


def record(
    connection: sa.Connection,
    kind: Literal["added", "changed", "adopted"],
    row_type: str,
    stored: Mapping[Any, Any],
    metadata: Metadata | None = None,
) -> Link:
    """Appends the event of a row that has just been written, and now has the columns in `stored`."""
    state = events.state_of(row_type, stored)
    at = events.exact_stamp(datetime.now(UTC))
    event = RowEvent(event_version=1, kind=kind, at=at, state=state, metadata=metadata)
    return append(connection, event, RowKey(row_type, stored["id"]))


def append(connection: sa.Connection, event: RowEvent | PruneEvent, row: RowKey | None = None) -> Link:
    """The transaction must have written already, or have called `exclude_writers`."""
    body = event.model_dump_json(exclude_none=True)
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(_POSTGRES_LOCK)
    sequence, previous = connection.execute(_HEAD).first() or (0, NO_HASH)
    link = Link(sequence + 1, row.type if row else None, row.id if row else None, body, "")
    link = link._replace(hash=link.hash_after(previous))
    connection.execute(_APPEND, link._asdict())
    return link


def exclude_writers(connection: sa.Connection) -> None:
    """Begins a transaction during which no client writes, not even a released one."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        names = ", ".join(TABLES[row_type].name for row_type in row_types(connection))
        connection.exec_driver_sql(f"LOCK TABLE {names} IN EXCLUSIVE MODE")


def row_types(connection: sa.Connection) -> list[str]:
    """Returns the types of row that have a table."""
    return [row_type for row_type, table in TABLES.items() if sa.inspect(connection).has_table(table.name)]


def has_events(connection: sa.Connection, name: str) -> bool:
    """Tells whether the table of events exists. Raises LedgerError if it is of a later version."""
    schema.version_of(connection, name, "events")
    return sa.inspect(connection).has_table(EVENTS.name)


def links(connection: sa.Connection, after: int = 0) -> Iterator[Link]:
    query = sa.select(EVENTS).where(EVENTS.c.sequence > after) if after else sa.select(EVENTS)
    return map(link_of, in_pages(connection, query, EVENTS.c.sequence))


def link_of(stored: Mapping[Any, Any]) -> Link:
    return Link(stored["sequence"], stored["row_type"], stored["row_id"], str(stored["body"]), str(stored["hash"]))


def stored_rows(connection: sa.Connection, row_type: str, ids: Sequence[int] | None = None) -> Iterator[sa.RowMapping]:
    query, column = sa.select(*STORED[row_type]), TABLES[row_type].c.id
    return in_pages(connection, query if ids is None else query.where(column.in_(ids)), column)


def states(connection: sa.Connection) -> Iterator[tuple[RowKey, State]]:
    """Yields every row as it is now."""
    for row_type in row_types(connection):
        for stored in stored_rows(connection, row_type):
            yield RowKey(row_type, stored["id"]), events.state_of(row_type, stored)


def in_pages(connection: sa.Connection, query: sa.Select[Any], by: sa.Column[Any]) -> Iterator[sa.RowMapping]:
    page = query = query.order_by(by).limit(_PAGE_ROWS)
    while True:
        found = connection.execute(page).mappings().all()
        yield from found
        if len(found) < _PAGE_ROWS:
            return
        page = query.where(by > found[-1][by.name])


def payload_metadata(connection: sa.Connection, row_type: str, ids: Sequence[int]) -> dict[int, dict[str, Any]]:
    """Returns what the events of these rows say of each one's `request`, and of its present `result`."""
    found: dict[int, dict[str, Any]] = {}
    if not (ids and sa.inspect(connection).has_table(EVENTS.name)):
        return found
    query = sa.select(EVENTS.c.row_id, EVENTS.c.body).where(EVENTS.c.row_type == row_type, EVENTS.c.row_id.in_(ids))
    for row_id, body in connection.execute(query.order_by(EVENTS.c.sequence)):
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):  # `verify` reports a damaged event
            event = json.loads(body)
            if event["kind"] == "added":
                found[row_id] = {"request": event["metadata"], "result": None}
            elif "metadata" in event:
                found.setdefault(row_id, {"request": None})["result"] = event["metadata"]
            elif event["state"]["outcome"] == "pending":
                found[row_id]["result"] = None
    return found
