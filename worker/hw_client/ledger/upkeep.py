"""Takes checkpoints and prunes. Both first adopt into the chain what released clients have written beside it."""

import contextlib
import re
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

import sqlalchemy as sa

from hw_client.errors import LedgerError
from hw_client.ledger import chain, events, schema
from hw_client.ledger.checkpoints import Checkpoint
from hw_client.ledger.database import Database
from hw_client.ledger.events import PruneEvent, RowKey, exact_stamp
from hw_client.ledger.history import History
from hw_client.ledger.verification import Comparison, Demands, compare
from hw_spec.errors import refuse

#: Clients wait while one transaction deals with this many rows.
_BATCH_ROWS = 500
#: A client that waits for SQLite's lock tries again only this often.
_PAUSE_SECONDS = 0.1


class Taken(NamedTuple):
    checkpoint: Checkpoint
    #: How many unchained rows were adopted for it.
    adopted: int
    #: How many signs of tampering the chain and its rows had. The checkpoint does not clear them.
    fault_count: int


def checkpoint(database: Database, read_only: bool) -> Taken:
    taken_at, last_ids = exact_stamp(datetime.now(UTC)), database.read(_last_ids)
    database.wait_for_writers([table.name for table in chain.TABLES.values()])
    found = _compare(database)
    try:
        adopted = 0 if read_only else _adopt(database, found)
    except LedgerError as error:
        advice = "Rows of released clients had to be adopted. With --read-only, the checkpoint leaves them out."
        raise LedgerError(f"{error} {advice}") from None
    taken = Checkpoint(
        checkpoint_version=1,
        taken_at=taken_at,
        sequence=max(found.history.sequence, 0),
        hash=found.history.hash if _is_digest(found.history.hash) else events.NO_HASH,
        last_row_id=last_ids.get("operation", 0),
        last_call_id=last_ids.get("call", 0),
        uncovered_rows=len(found.uncovered) if read_only else 0,
    )
    return Taken(taken, adopted, len(found.faults))


def prune(database: Database, before: datetime, force: bool) -> int:
    """Deletes the rows that were settled before a time, and returns how many."""
    if before > datetime.now(UTC):
        raise refuse("before", f"{exact_stamp(before)} is in the future; name a time that has passed")
    found, end = _compare(database), exact_stamp(before)
    if found.faults and not force:
        raise LedgerError(
            f"The ledger {database.name} shows tampering, and a prune could hide it, so nothing was deleted. See "
            "`hw-sandbox ledger verify`. Once you have kept a copy, --force prunes all the same."
        )
    _adopt(database, found)
    history, faulty, count = found.history, {fault.row for fault in found.faults}, 0
    times = sorted(each for each in map(history.last_active, history.entries) if each and each < end)
    # Each step is a whole prune of its own, so the ledger is sound wherever this is interrupted.
    for number, step in enumerate([*times[_BATCH_ROWS::_BATCH_ROWS], end] if times else ()):
        with _alone(database, history, is_first=not number) as connection:
            at, faults = exact_stamp(datetime.now(UTC)), len(found.faults)
            event = PruneEvent(event_version=1, kind="pruned", at=at, before=step, fault_count=faults)
            taken = history.apply(chain.append(connection, event))
            for row_type, ids in _batches(taken):
                table = chain.TABLES[row_type]
                deleting = table.delete().where(table.c.id.in_(ids)).returning(*chain.STORED[row_type])
                for stored in connection.execute(deleting).mappings().all():
                    key = RowKey(row_type, stored["id"])
                    if events.state_of(row_type, stored) != taken[key] and key not in faulty:
                        raise LedgerError(f"In {database.name}, {key} changed during the prune. Prune again.")
            count += len(taken)
    return count


def _is_digest(text: str) -> bool:
    return bool(re.fullmatch("sha256:[0-9a-f]{64}", text))


def _compare(database: Database) -> Comparison:
    return database.read(lambda connection: compare(connection, database.name, Demands()), snapshot=True)


def _last_ids(connection: sa.Connection) -> dict[str, int]:
    return {
        row_type: connection.scalar(sa.select(sa.func.max(chain.TABLES[row_type].c.id))) or 0
        for row_type in chain.row_types(connection)
    }


def _adopt(database: Database, found: Comparison) -> int:
    """Gives each uncovered row an event, and returns how many. A replay judges the adoption as it judged the row."""
    history, count = found.history, 0
    if found.uncovered:
        with database.transaction() as connection:
            schema.migrate(connection, database.name, "events")
    for number, (row_type, ids) in enumerate(_batches(found.uncovered)):
        with _alone(database, history, is_first=not number) as connection:
            for stored in chain.stored_rows(connection, row_type, ids):
                key, state = RowKey(row_type, stored["id"]), events.state_of(row_type, stored)
                entry = history.entries.get(key)
                if not (entry and entry.state == state):
                    history.apply(chain.record(connection, "adopted", row_type, stored))
                    count += 1
    return count


@contextlib.contextmanager
def _alone(database: Database, history: History, is_first: bool) -> Iterator[sa.Connection]:
    """Gives a transaction with no writer beside it, and brings `history` up to date."""
    if not is_first:
        time.sleep(_PAUSE_SECONDS)
    with database.transaction() as connection:
        chain.exclude_writers(connection)
        for link in chain.links(connection, after=history.sequence):
            history.apply(link)
        yield connection


def _batches(keys: Iterable[RowKey]) -> Iterator[tuple[str, list[int]]]:
    ordered = sorted(keys)
    for row_type in chain.TABLES:
        ids = [key.id for key in ordered if key.type == row_type]
        for start in range(0, len(ids), _BATCH_ROWS):
            yield row_type, ids[start : start + _BATCH_ROWS]
