"""How many operations may run at once, how much memory they may be promised, and who goes next."""

import contextlib
import math
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from hw_spec.config import SupervisorConfig
from hw_spec.limits import KIB
from hw_spec.reasons import Reason
from hw_supervisor.operation.control import Control
from hw_supervisor.policy.endings import Ending, Refusal, draining

#: A waiting dispatch is in memory, so a large one takes a further place in the queue for each of these.
_PLACE_BYTES = 256 * KIB
_POLL_SECONDS = 0.2
#: For this long after one of its dispatches has waited in vain, an org keeps no smaller operation waiting.
_GAVE_UP_SECONDS = 60


@dataclass(eq=False)
class _Ticket:
    org: str
    memory: int
    places: int
    #: Until when it may keep smaller operations waiting.
    blocks_until: float
    decided: threading.Event = field(default_factory=threading.Event)
    granted: bool = False
    refusal: Refusal | None = None


def _memory_capacity(config: SupervisorConfig) -> int | None:
    """Development mode enforces no memory limit, so by default it promises none."""
    if config.memory_capacity_bytes or config.mode == "development":
        return config.memory_capacity_bytes
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 9 // 10


class Capacity:
    """No org may fill the host or the queue, and a free place goes to the org that runs the least."""

    def __init__(self, config: SupervisorConfig) -> None:
        self._config = config
        self.memory_bytes = _memory_capacity(config)
        self.running = 0
        self.promised_bytes = 0
        self.queued = 0
        self._counts: Counter[str] = Counter()
        self._memory: Counter[str] = Counter()
        self._queues: dict[str, deque[_Ticket]] = {}  # the org that was served last comes last
        self._places: Counter[str] = Counter()
        self._gave_up: dict[str, float] = {}
        self._closed = False
        self._mutex = threading.Lock()

    def enter(self, org: str, memory: int, request_bytes: int, control: Control) -> None:
        """Returns with a place, which `leave` gives back. Raises Refusal, or the order to stop."""
        if self.memory_bytes and memory > self.memory_bytes:
            message = f"limits.memoryMaxBytes: this host can promise at most {self.memory_bytes}; ask for less."
            raise Ending(Reason.LIMIT_ABOVE_CEILING, message)
        with self._mutex:
            if self._closed:
                raise draining()
            if not self._queues and self._within_share(org, memory) and self._fits(memory):
                self._count(org, memory, 1)
                return
            ticket = _Ticket(org, memory, _places(request_bytes), time.monotonic() + self._config.queue_wait_ms / 2000)
            self._queues.setdefault(org, deque()).append(ticket)
            self._places[org] += ticket.places
            self.queued += 1
            self._serve()
            self._shed()
            self._serve()
        self._wait(ticket, control)

    def _wait(self, ticket: _Ticket, control: Control) -> None:
        deadline = time.monotonic() + self._config.queue_wait_ms / 1000
        control.wake_with(ticket.decided.set)
        while not control.stop_order and (left := deadline - time.monotonic()) > 0:
            if ticket.decided.wait(min(left, _POLL_SECONDS)):
                break
            control.check_callers()
            with self._mutex:
                self._serve()
        control.wake_with(None)
        with self._mutex:
            if ticket.granted:
                return
            if not ticket.refusal:
                self._dequeue(ticket)
                self._serve()
            now = time.monotonic()
            self._gave_up = {org: at for org, at in self._gave_up.items() if now - at < _GAVE_UP_SECONDS}
            self._gave_up[ticket.org] = now
        control.raise_if_stopped()
        if ticket.refusal:  # a copy, or the exception and this frame would keep each other and the dispatch alive
            raise Refusal(ticket.refusal.status, str(ticket.refusal))
        raise _busy("no place came free in time")

    def running_for(self, org: str) -> int:
        return self._counts[org]

    def leave(self, org: str, memory: int) -> None:
        with self._mutex:
            self._count(org, memory, -1)
            self._serve()

    def close(self) -> None:
        """Nothing more starts."""
        self._closed = True
        self.dismiss_queue()

    def dismiss_queue(self) -> None:
        """What waits is sent away, so that another worker can take it."""
        with self._mutex:
            for ticket in [ticket for queue in self._queues.values() for ticket in queue]:
                self._refuse(ticket, draining())

    def _count(self, org: str, memory: int, sign: int) -> None:
        self.running += sign
        self.promised_bytes += sign * memory
        self._counts[org] += sign
        self._memory[org] += sign * memory
        if not self._counts[org]:
            del self._counts[org], self._memory[org]

    def _fits(self, memory: int) -> bool:
        enough_memory = self.memory_bytes is None or self.promised_bytes + memory <= self.memory_bytes
        return enough_memory and self.running < self._config.max_operations

    def _within_share(self, org: str, memory: int) -> bool:
        """An org's first operation is always within its share."""
        if org not in self._counts:
            return True
        percent = self._config.org_share_percent
        enough_memory = self.memory_bytes is None or (self._memory[org] + memory) * 100 <= self.memory_bytes * percent
        return enough_memory and (self._counts[org] + 1) * 100 <= self._config.max_operations * percent

    def _serve(self) -> None:
        while ticket := self._next():
            self._dequeue(ticket)
            if ticket.org in self._queues:
                self._queues[ticket.org] = self._queues.pop(ticket.org)
            self._count(ticket.org, ticket.memory, 1)
            ticket.granted = True
            ticket.decided.set()

    def _next(self) -> _Ticket | None:
        """One that does not fit yet is not overtaken at first, or a large operation would never get its turn.

        That lasts for half of its wait, and not at all if its org has lately waited in vain. But an org never overtakes
        one that would still hold less memory than it does.
        """
        if self.running >= self._config.max_operations:
            return None
        heads = [queue[0] for org, queue in self._queues.items() if self._within_share(org, queue[0].memory)]
        now = time.monotonic()
        wanted = [self._memory[head.org] + head.memory for head in heads if not self._fits(head.memory)]
        fair_bytes = min(wanted, default=math.inf)
        for ticket in sorted(heads, key=lambda head: self._counts[head.org]):
            if self._fits(ticket.memory):
                if self._memory[ticket.org] <= fair_bytes:
                    return ticket
            elif now < ticket.blocks_until and now - self._gave_up.get(ticket.org, -math.inf) > _GAVE_UP_SECONDS:
                break
        return None

    def _shed(self) -> None:
        """A full queue drops the newest dispatch of the org that takes up the most of it."""
        while self._places.total() > self._config.max_queued:
            org = max(reversed(self._places), key=self._places.__getitem__)
            self._refuse(self._queues[org][-1], _busy("the queue is full"))

    def _refuse(self, ticket: _Ticket, refusal: Refusal) -> None:
        self._dequeue(ticket)
        ticket.refusal = refusal
        ticket.decided.set()

    def _dequeue(self, ticket: _Ticket) -> None:
        self._queues[ticket.org].remove(ticket)
        self._places[ticket.org] -= ticket.places
        self.queued -= 1
        if not self._queues[ticket.org]:
            del self._queues[ticket.org], self._places[ticket.org]


class Allowance:
    """Bounds requests that hold a connection and no place, so that one org's cannot use up the connections."""

    def __init__(self, what: str, each: int, together: int) -> None:
        self._what = what
        self._each = each
        self._together = together
        self._held: Counter[str] = Counter()
        self._mutex = threading.Lock()

    @contextlib.contextmanager
    def one_for(self, org: str, request_bytes: int) -> Iterator[None]:
        places = min(_places(request_bytes), self._each)
        with self._mutex:
            if self._held[org] + places > self._each or self._held.total() + places > self._together:
                raise _busy(f"it has too many {self._what} open")
            self._held[org] += places
        try:
            yield
        finally:
            with self._mutex:
                self._held -= Counter({org: places})


def _places(request_bytes: int) -> int:
    return 1 + request_bytes // _PLACE_BYTES


def _busy(cause: str) -> Refusal:
    return Refusal(429, f"This worker is at capacity for this org, and {cause}. Nothing ran; send it again shortly.")
