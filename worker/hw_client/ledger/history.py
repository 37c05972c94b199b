"""Replays the chain, to learn what the rows should be. Pure."""

import heapq
from collections import defaultdict
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError

from hw_client.ledger import changes
from hw_client.ledger.events import NO_HASH, Link, PruneEvent, RowEvent, RowKey, State

_EVENT = TypeAdapter[RowEvent | PruneEvent](Annotated[RowEvent | PruneEvent, Field(discriminator="kind")])


class Fault(NamedTuple):
    """One sign of tampering, and the row that it is about, if any."""

    row: RowKey | None
    text: str


class Entry(NamedTuple):
    """What the chain knows of one row."""

    state: State
    #: The sequence of its first event.
    first: int
    #: The sequence of the last event that took over what was written outside the chain, or 0 if none did.
    unchained_at: int
    #: Whether its last event is an adoption.
    is_adopted: bool


class History:
    def __init__(self) -> None:
        self.sequence, self.hash = 0, NO_HASH
        self.entries: dict[RowKey, Entry] = {}
        self.faults: list[Fault] = []
        #: Each pruned row, with the sequence of its prune.
        self.pruned: dict[RowKey, int] = {}
        #: The latest time that a prune has named, and that of the newest row that one has taken.
        self.pruned_before, self.newest_pruned = "", ""
        self.forced_prunes = 0
        self._calls: defaultdict[str, list[RowKey]] = defaultdict(list)
        #: A heap of the settled operations by time. An item is stale if its row has changed since.
        self._settled: list[tuple[str, RowKey]] = []

    def apply(self, link: Link) -> dict[RowKey, State]:
        """Takes the next event, and returns the rows that it prunes. It goes on after a fault, to find the rest."""
        if link.sequence != self.sequence + 1:
            self._fault(f"event {link.sequence} comes after event {self.sequence}: some are missing or were moved")
        elif link.hash != link.hash_after(self.hash):
            self._fault(f"event {link.sequence} does not match its hash: it was edited or moved")
        self.sequence, self.hash = link.sequence, link.hash
        try:
            event = _EVENT.validate_json(link.body, by_alias=True, by_name=False)
        except ValidationError:
            event = None
        if isinstance(event, PruneEvent):
            return self._prune(event)
        if event and link.row_type in ("operation", "call") and isinstance(link.row_id, int):
            self._note(RowKey(link.row_type, link.row_id), event)
        else:
            self._fault(f"event {link.sequence} cannot be read")
        return {}

    def last_active(self, key: RowKey) -> str | None:
        """Returns the time by which an operation and its calls are pruned. A pending one has none."""
        entry = self.entries.get(key)
        if key.type != "operation" or entry is None or entry.state.settled_at is None:
            return None
        calls = self._calls.get(entry.state.dispatch_hash, ())
        return max(entry.state.added_at, entry.state.settled_at, *(self.entries[each].state.added_at for each in calls))

    def _note(self, key: RowKey, event: RowEvent) -> None:
        known, state = self.entries.get(key), event.state
        if fault := self._fault_of(key, known, event):
            self.faults.append(Fault(key, f"at event {self.sequence}, {fault}"))
        is_adopted = event.kind == "adopted"
        is_unchained = is_adopted or (known is None and event.kind != "added")
        unchained_at = self.sequence if is_unchained else known.unchained_at if known else 0
        self.entries[key] = Entry(state, known.first if known else self.sequence, unchained_at, is_adopted)
        if key.type == "call" and known is None:
            self._calls[state.dispatch_hash].append(key)
        if key.type == "operation" and state.settled_at is not None:
            heapq.heappush(self._settled, (state.settled_at, key))

    def _fault_of(self, key: RowKey, known: Entry | None, event: RowEvent) -> str | None:
        if event.kind == "added":
            return "it was added a second time" if known or key in self.pruned else None
        before = known.state if known else None
        if event.metadata is not None and before and before.result == event.state.result:
            return "its metadata was replaced"
        if event.kind == "adopted" or before is None:
            return changes.fault_of_unchained(key.type, before, event.state, bool(known and known.is_adopted))
        return changes.fault_of_change(key.type, before, event.state)

    def _prune(self, event: PruneEvent) -> dict[RowKey, State]:
        taken = {}
        while self._settled and self._settled[0][0] < event.before:
            key = heapq.heappop(self._settled)[1]
            if (time := self.last_active(key)) is None:
                continue
            if time >= event.before:
                heapq.heappush(self._settled, (time, key))
                continue
            self.newest_pruned = max(self.newest_pruned, time)
            for each in (key, *self._calls.pop(self.entries[key].state.dispatch_hash, ())):
                taken[each] = self.entries.pop(each).state
                self.pruned[each] = self.sequence
        self.pruned_before = max(self.pruned_before, event.before)
        self.forced_prunes += event.fault_count != 0
        return taken

    def _fault(self, text: str) -> None:
        self.faults.append(Fault(None, text))
