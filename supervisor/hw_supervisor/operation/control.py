"""The part of an operation that other threads touch. Everything else about it is a frozen value on its own thread."""

import threading
import time
from collections.abc import Callable
from typing import Protocol

from hw_supervisor.linux.spool import Spool
from hw_supervisor.policy.endings import Ending, cancelled


class Caller(Protocol):
    """Someone who waits for an operation's result."""

    def is_gone(self) -> bool: ...


class Control:
    def __init__(self, grace_seconds: float = 0) -> None:
        """The operation is cancelled once all its callers have been gone for `grace_seconds`."""
        #: Notified when live output grows, and when the operation is over.
        self.changed = threading.Condition(threading.Lock())
        self.callers: list[Caller] = []
        #: Why it must stop, once it has been told to.
        self.stop_order: Ending | None = None
        #: The streams that a caller may follow while they grow, by name.
        self.live: dict[str, Spool] = {}
        #: For the metrics and `hw-supervisor status`: when each phase ended, and what the operation holds.
        self.phases: dict[str, float] = {}
        self.holds: dict[str, object] = {}
        #: Why it must end once it has no call to answer, if it is a session.
        self.wind_up_order: Ending | None = None
        #: A session, from the moment that it takes calls. It is an `operation.session.session.Session`.
        self.session: object = None
        self._wake: Callable[[], None] | None = None
        self._grace_seconds = grace_seconds
        self._callers_gone_since: float | None = None

    def stop(self, ending: Ending) -> None:
        with self.changed:
            self.stop_order = self.stop_order or ending
            if self._wake:
                self._wake()

    def wake_with(self, wake: Callable[[], None] | None) -> None:
        """Says how `stop` can interrupt what the operation is about to wait for."""
        with self.changed:
            self._wake = wake

    def raise_if_stopped(self) -> None:
        if self.stop_order:
            raise Ending(self.stop_order.reason, self.stop_order.message)

    def check_callers(self) -> None:
        """Orders a stop if every caller has hung up. Polled while the operation waits or runs."""
        with self.changed:
            if not all(caller.is_gone() for caller in self.callers):
                self._callers_gone_since = None
                return
            self._callers_gone_since = self._callers_gone_since or time.monotonic()
            if time.monotonic() - self._callers_gone_since >= self._grace_seconds:
                self.stop_order = self.stop_order or cancelled("its caller hung up")

    def notify(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def report_progress(self, phase: str, **holds: object) -> None:
        """Only for the metrics and the status, whose phase "bind" is the time from the gate to `go`.

        Both tables are replaced whole, so that another thread can read them without the lock.
        """
        self.phases = self.phases | {phase: time.monotonic()}
        self.holds = self.holds | holds
