"""Gives each dispatch its one outcome: it runs it, joins it to the operation in flight, or finds its result."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from hw_spec.dispatch import OperationKey
from hw_spec.reasons import Reason
from hw_spec.service import CancelAnswer
from hw_supervisor.locks import KeyedLocks
from hw_supervisor.operation import result
from hw_supervisor.operation.control import Caller
from hw_supervisor.operation.parts import Parts
from hw_supervisor.operation.perform import perform
from hw_supervisor.operation.release import released_earlier
from hw_supervisor.operation.values import Attested, Request, SignedResult
from hw_supervisor.policy.endings import Ending, Refusal, cancelled, draining
from hw_supervisor.scheduling.capacity import Allowance
from hw_supervisor.scheduling.following import Listener, follow, on_new_thread
from hw_supervisor.scheduling.scheduler import HostScheduler
from hw_supervisor.store.outcomes import BARRED, Outcome

Deliver = Callable[[SignedResult], None]

_NEW_ID = "Look at the run's files, and if it is still wanted use a new opId."
#: What a dispatch is told when its outcome holds no result to send.
_NO_RESULT = {
    "unfinished": (
        Reason.INTERRUPTED,
        "The supervisor stopped while this operation was under way, so it may have run in part.",
    ),
    "expired": (
        Reason.RESULT_EXPIRED,
        "This dispatch has run, but its result was dropped for room, or when its run was closed.",
    ),
    "damaged": (Reason.RESULT_EXPIRED, "This dispatch has run, but its kept result is damaged on this worker's disk."),
}


@dataclass
class _InFlight:
    request: Request
    is_done: bool = False
    #: Once it is done, it has one of these two.
    attested: Attested | None = None
    failure: Exception | None = None

    def has_ended(self) -> bool:
        return self.is_done

    def take_result(self) -> SignedResult:
        if self.attested:
            return self.attested.result
        failure, self.failure = self.failure, None  # or its traceback and this object would keep each other alive
        try:
            raise failure or draining()
        finally:
            del failure


class Registry:
    def __init__(self, parts: Parts, scheduler: HostScheduler, observe: Callable[[Request, Attested], None]) -> None:
        """`observe` is told of each result that is signed."""
        self._parts = parts
        self._scheduler = scheduler
        self._observe = observe
        self._copies = Allowance("copies of dispatches", each=128, together=512)
        self._in_flight: dict[OperationKey, _InFlight] = {}
        #: By operation. Held from looking for an outcome until a new one is under way.
        self._locks = KeyedLocks()
        #: Guards `_in_flight` and `closed`, and is never held over disk work.
        self._mutex = threading.Lock()
        self.closed = False

    def in_flight(self) -> list[Request]:
        with self._mutex:
            return [operation.request for operation in self._in_flight.values()]

    def find_in_flight(self, key: OperationKey) -> Request | None:
        return operation.request if (operation := self._in_flight.get(key)) else None

    def wind_up_sessions(self) -> None:
        """For a drain: each ends as soon as it has no call to answer."""
        for request in self.in_flight():
            request.control.wind_up_order = cancelled("its worker is shutting down")

    def submit(
        self,
        request: Request,
        caller: Caller,
        deliver: Deliver,
        listener: Listener | None = None,
        may_start: bool = True,
    ) -> None:
        """Delivers the result. Raises Refusal, or ConnectionError if the caller hangs up."""
        key = request.dispatch.key
        while True:
            with self._locks[key]:
                found = self._find(key) or self._begin(request, caller, may_start)
            if isinstance(found, _InFlight) and found.request is request:
                return deliver(self._lead(found, caller, listener))
            with self._copies.one_for(key.org, request.size_bytes):
                if isinstance(found, Outcome):
                    return deliver(self._recall(request, found))
                if found.request.dispatch_hash != request.dispatch_hash:
                    raise _taken()
                with found.request.control.changed:
                    found.request.control.callers.append(caller)
                follow(found.request.control, found.has_ended, caller, listener)
                if found.attested:
                    return deliver(found.attested.result)
            # The first caller was refused, perhaps for a fault of its own. Nothing ran, so this one takes its turn.

    def cancel(self, key: OperationKey, may_bar: bool) -> CancelAnswer:
        """Returns after the cleanup. Once it has, the operation is over or will never start."""
        stopped = False
        while True:
            with self._locks[key]:
                if (found := self._find(key)) is None:
                    return self._bar(key, stopped) if stopped or may_bar else CancelAnswer(cancelled=False)
            if isinstance(found, Outcome):
                return CancelAnswer(cancelled=stopped, barred=found.dispatch_hash == BARRED)
            found.request.control.stop(cancelled("it was asked to"))
            _wait(found)
            stopped = found.attested is not None and found.attested.reason == Reason.CANCELLED

    def close(self) -> None:
        """Cancels what is still in flight, and waits for its results."""
        with self._mutex:
            self.closed = True
            operations = list(self._in_flight.values())
        for operation in operations:
            operation.request.control.stop(cancelled("it is shutting down"))
        for operation in operations:
            _wait(operation)

    def _find(self, key: OperationKey) -> _InFlight | Outcome | None:
        """An operation leaves `_in_flight` only after its outcome is written, so this never sees half of one."""
        return self._in_flight.get(key) or self._parts.stores.outcomes.find(key)

    def _begin(self, request: Request, caller: Caller, may_start: bool) -> _InFlight:
        with self._mutex:
            if self.closed or not may_start:
                raise draining()
            request.control.callers.append(caller)
            operation = self._in_flight[request.dispatch.key] = _InFlight(request)
            return operation

    def _lead(self, operation: _InFlight, caller: Caller, listener: Listener | None) -> SignedResult:
        """The operation runs on its caller's thread, unless that is needed for a listener, who may be slow."""
        if listener and on_new_thread(lambda: self._perform(operation)):
            follow(operation.request.control, operation.has_ended, caller, listener)
        else:
            self._perform(operation)
        return operation.take_result()

    def _perform(self, operation: _InFlight) -> None:
        request = operation.request
        try:
            operation.attested = perform(self._parts, self._scheduler, request)
            self._observe(request, operation.attested)
        except Exception as error:
            operation.failure = error
        finally:
            with self._mutex:
                del self._in_flight[request.dispatch.key]
            operation.is_done = True
            request.control.notify()

    def _recall(self, request: Request, outcome: Outcome) -> SignedResult:
        """The kept result, or else a new one that says why there is none. The dispatch is not run again."""
        if outcome.dispatch_hash == BARRED:
            ending, left = cancelled("a cancel arrived before its dispatch"), []
        elif outcome.dispatch_hash not in (None, request.dispatch_hash):
            raise _taken()
        elif (state := outcome.state()) == "kept":
            return SignedResult(outcome.size_bytes, outcome.pieces)
        else:
            ending = Ending(*_NO_RESULT[state]).adding(_NEW_ID)
            left = self._scheduler.cleanups.left_by(request.dispatch.key)
        signed = result.sign(self._parts, released_earlier(self._parts, request, ending, left), duration_ms=0)
        self._observe(request, Attested(signed, ending.reason, 0))
        return signed

    def _bar(self, key: OperationKey, stopped: bool) -> CancelAnswer:
        """Records a cancel whose dispatch has not arrived, so that it will not run if it does."""
        stores = self._parts.stores
        if not stopped and stores.budget.is_overdrawn(key.org):
            raise Refusal(429, "This worker has no room to record a cancel, and starts nothing new.")
        bar = stores.claim_unopened(key, BARRED)
        try:
            bar.flush()
        finally:
            bar.close()
        return CancelAnswer(cancelled=stopped, barred=True)


def _wait(operation: _InFlight) -> None:
    with operation.request.control.changed:
        operation.request.control.changed.wait_for(lambda: operation.is_done)


def _taken() -> Refusal:
    return Refusal(409, "opId: another dispatch of this run has that id. Send the very same one, or use a new opId.")
