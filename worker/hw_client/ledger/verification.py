"""Holds the rows against the chain, the chain against checkpoints, and the rows against their receipts."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import sqlalchemy as sa

from hw_client.ledger import chain, changes
from hw_client.ledger.call_rows import CallRow, session_faults
from hw_client.ledger.checkpoints import Checkpoint
from hw_client.ledger.events import NO_HASH, RowKey, State, exact_stamp
from hw_client.ledger.history import Fault, History
from hw_client.ledger.queries import filters
from hw_client.ledger.rows import Row, row_of
from hw_client.ledger.schema import CALLS, LEDGER

_FAULTS_SHOWN = 10


@dataclass(frozen=True)
class Demands:
    """What an auditor knows, and the ledger cannot."""

    checkpoints: Sequence[Checkpoint] = ()
    #: Whether every released client is gone, so that nothing since the oldest checkpoint may be unchained.
    require_chained: bool = False
    #: No row that was settled at this time or later may have been pruned.
    kept_since: datetime | None = None


@dataclass
class Comparison:
    """How the rows stand to the chain."""

    history: History
    faults: list[Fault] = field(default_factory=list)
    #: The rows that were written or changed outside the chain, now or before they were adopted.
    unchained: set[RowKey] = field(default_factory=set)
    #: Those of them that the chain does not have as they are now.
    uncovered: list[RowKey] = field(default_factory=list)


@dataclass
class Verification:
    """What `Ledger.verify` found. The ledger is sound if `faults` is empty."""

    #: A line for each row that failed, and for each fault of the chain itself.
    faults: list[str] = field(default_factory=list)
    #: The sound rows with a receipt, by mode.
    verified: Counter[str | None] = field(default_factory=Counter)
    without_result: int = 0
    calls: int = 0
    #: Rows, and rows of calls, that a released client may have written or changed, or anybody else.
    unchained: int = 0
    #: The chained rows among them, which have changed since their last event.
    changed_outside: list[str] = field(default_factory=list)
    events: int = 0
    pruned: int = 0
    pruned_before: str | None = None
    #: How many of the pruned rows went after the oldest checkpoint.
    pruned_since_checkpoint: int = 0
    forced_prunes: int = 0


def compare(connection: sa.Connection, name: str, demands: Demands) -> Comparison:
    """`connection` must see one state of the ledger throughout."""
    history, hashes = History(), {0: NO_HASH}
    wanted = {checkpoint.sequence for checkpoint in demands.checkpoints}
    for link in chain.links(connection) if chain.has_events(connection, name) else ():
        history.apply(link)
        if link.sequence in wanted:
            hashes[link.sequence] = link.hash
    found = Comparison(history, [*history.faults, *_unmet(demands, history, hashes)])
    missing = set(history.entries)
    for key, state in chain.states(connection):
        missing.discard(key)
        found.faults += [Fault(key, text) for text in _judge(key, state, found, demands)]
    found.faults += [Fault(key, "it was deleted") for key in sorted(missing)]
    return found


def _unmet(demands: Demands, history: History, hashes: dict[int, str]) -> Iterator[Fault]:
    for checkpoint in demands.checkpoints:
        which = f"event {checkpoint.sequence} of the checkpoint of {checkpoint.taken_at}"
        if checkpoint.sequence not in hashes:
            yield Fault(None, f"{which} is gone: the chain was cut short, or this is a backup or another ledger")
        elif hashes[checkpoint.sequence] != checkpoint.hash:
            yield Fault(None, f"{which} has another hash: the chain was rewritten, or this is another ledger")
    if demands.kept_since and history.newest_pruned >= exact_stamp(demands.kept_since):
        yield Fault(None, f"rows as new as {history.newest_pruned} were pruned, and should have been kept")


def _judge(key: RowKey, state: State, found: Comparison, demands: Demands) -> Iterator[str]:
    """Yields the faults of one row, and notes in `found` whether it is unchained."""
    history = found.history
    entry = history.entries.get(key)
    is_covered = entry is not None and entry.state == state
    if key in history.pruned:
        yield f"it is still here, though event {history.pruned[key]} pruned it"
        return
    if not is_covered:
        if fault := changes.fault_of_unchained(
            key.type, entry and entry.state, state, bool(entry and entry.is_adopted)
        ):
            yield fault
            return
        found.uncovered.append(key)
    for checkpoint in demands.checkpoints:
        if not (entry and entry.first <= checkpoint.sequence) and checkpoint.should_cover(key, state):
            yield f"its id or its time is from before the checkpoint of {checkpoint.taken_at}, which does not have it"
            return
    if entry and is_covered and not entry.unchained_at:
        return
    found.unchained.add(key)
    oldest = min((checkpoint.sequence for checkpoint in demands.checkpoints), default=0)
    if demands.require_chained and not (entry and is_covered and entry.unchained_at <= oldest):
        yield "it was written or changed outside the chain"


def verify(
    connection: sa.Connection, name: str, keys: Sequence[str], demands: Demands, org_id: str | None, run_id: str | None
) -> Verification:
    """The ids choose the rows that are counted and held against receipts. An edit can hide a row from them, so the
    chain is always checked whole.
    """
    compared = compare(connection, name, demands)
    history = compared.history
    oldest = min((checkpoint.sequence for checkpoint in demands.checkpoints), default=history.sequence)
    found = Verification(
        faults=[text for row, text in compared.faults if row is None],
        changed_outside=[str(key) for key in compared.uncovered if key in history.entries],
        events=history.sequence,
        pruned=len(history.pruned),
        pruned_before=history.pruned_before or None,
        pruned_since_checkpoint=sum(sequence > oldest for sequence in history.pruned.values()),
        forced_prunes=history.forced_prunes,
    )
    of_rows = defaultdict[RowKey, list[str]](list)
    for key, text in compared.faults:
        if key:
            of_rows[key].append(text)

    sessions, has_calls = Counter[str](), "call" in chain.row_types(connection)
    calls = sa.select(CALLS.c.id, CALLS.c.dispatch_hash).where(*filters(CALLS, org_id=org_id, run_id=run_id))
    for call in chain.in_pages(connection, calls, CALLS.c.id) if has_calls else ():
        sessions[call["dispatch_hash"]] += 1
        found.unchained += RowKey("call", call["id"]) in compared.unchained
    found.calls = sessions.total()
    query = sa.select(LEDGER).where(*filters(LEDGER, org_id=org_id, run_id=run_id))
    for row in map(row_of, chain.in_pages(connection, query, LEDGER.c.id)):
        key, is_session = RowKey("operation", row.id), sessions.pop(row.dispatch_hash, 0) or row.op == "session"
        of_calls = session_faults(row, _calls_of(connection, row) if has_calls and is_session else (), keys)
        found.unchained += key in compared.unchained
        if faults := [*row.faults(keys), *itertools.islice(of_calls, _FAULTS_SHOWN), *of_rows.pop(key, ())]:
            found.faults.append(f"{key} {row.key}: {'; '.join(faults)}")
        elif row.receipt is None:
            found.without_result += 1
        else:
            found.verified[row.mode] += 1
    found.faults += [f"{count} calls name a session that has no row: {which}" for which, count in sessions.items()]
    found.faults += [f"{key}: {'; '.join(faults)}" for key, faults in of_rows.items()]
    return found


def _calls_of(connection: sa.Connection, session: Row) -> Iterator[CallRow]:
    query = sa.select(CALLS).filter_by(dispatch_hash=session.dispatch_hash)
    return (CallRow(**stored) for stored in chain.in_pages(connection, query, CALLS.c.id))
