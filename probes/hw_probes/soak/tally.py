"""What all the soak's threads share: which faults are under way, what was sent, and what was found wrong."""

import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from hw_probes.soak import truth
from hw_probes.soak.truth import Outcome
from hw_probes.soak.witness import Witness
from hw_spec.dispatch import Dispatch, OperationKey
from hw_spec.result import Result

#: The org of the hostile neighbour.
HOSTILE_ORG = "hostile"


class Fault(StrEnum):
    """What the soak does to a stack."""

    KILL = "kill"
    STOPPED_SUPERVISOR = "stopped supervisor"
    STOPPED_WORKER = "stopped worker"
    CHANGED_FILE = "changed file"
    DELETED_FILE = "deleted file"
    DAMAGED_INDEX = "damaged index"
    DAMAGED_RESULT = "damaged result"
    DELETED_RESULT = "deleted result"
    FULL_DISK = "full disk"
    FLOOD = "flood of NUL bytes"
    UNREAD_RESENDS = "unread resends"
    BUSY_LARGE_RUN = "busy large run"


@dataclass
class Sent:
    """One dispatch."""

    version: int
    #: It was first sent at this time or later.
    at: float
    #: How often it has been sent, the client's own retries apart.
    copies: int = 0
    #: Its first final result, or else its last one.
    outcome: Outcome | None = None
    #: The endings that a resend may get in place of that result, once the supervisor may have lost it.
    excused: frozenset[str] = frozenset()
    met: set[Fault] = field(default_factory=set)


class Tally:
    def __init__(self, witness: Witness, root: Path) -> None:
        self.witness = witness
        self.root = root
        #: By opId.
        self.sent: dict[str, Sent] = {}
        self.kinds: Counter[str] = Counter()
        #: How many starts the witness saw in all. It is set when the stack has stopped.
        self.starts = 0
        #: The cells that sessions were sent. A session counts as one operation.
        self.cells = 0
        #: Each begins with its kind and a colon.
        self.findings: list[str] = []
        self._fault_ends: dict[Fault, float] = {}
        self._mutex = threading.Lock()

    @contextlib.contextmanager
    def during(self, fault: Fault) -> Iterator[None]:
        """For a fault that touches the whole stack. Each operation that overlaps this block has met it."""
        with self._mutex:
            self._fault_ends[fault] = math.inf
        try:
            yield
        finally:
            with self._mutex:
                self._fault_ends[fault] = time.monotonic()

    def faults_since(self, moment: float) -> set[Fault]:
        with self._mutex:
            return {fault for fault, end in self._fault_ends.items() if end >= moment}

    def count(self, kind: str) -> None:
        with self._mutex:
            self.kinds[kind] += 1

    def count_cell(self) -> None:
        with self._mutex:
            self.cells += 1

    def expect_result(self, dispatch: Dispatch) -> None:
        with self._mutex:
            self.sent[dispatch.op_id] = Sent(dispatch.schema_version, time.monotonic())

    def count_copy(self, dispatch: Dispatch) -> None:
        with self._mutex:
            self.sent[dispatch.op_id].copies += 1

    def check(self, result: Result, asked_at: float = 0) -> None:
        """Holds a verified result against the witness, the disk and the dispatch's earlier results.

        `asked_at` is when the copy of the dispatch that got this result was sent.
        """
        sent, seen, outcome = self.sent[result.op_id], self.witness.of(result.op_id), Outcome.of(result)
        has_slot = self.root.joinpath("runs", *result.key).exists()
        # After one copy was refused, another may have been judged afresh, and may have run or be running.
        is_the_only_one = outcome.is_final or sent.copies <= 1
        found = list(truth.false_cleanup(result, seen, has_slot)) if is_the_only_one else []
        if seen and (is_the_only_one or seen.started_by < asked_at):
            found += truth.false_ending(result, seen, sent.at)
        overlapped = self.faults_since(sent.at)
        with self._mutex:
            if sent.outcome is None and result.org_id != HOSTILE_ORG:
                sent.met |= overlapped
            if sent.outcome and sent.outcome.is_final:
                found += truth.second_outcome(sent.outcome, outcome, sent.excused)
            else:
                sent.outcome = outcome
        self.report(result.key, found)

    def report(self, key: OperationKey, found: Iterable[str]) -> None:
        self.findings += [f"{finding} ({key})" for finding in found]
