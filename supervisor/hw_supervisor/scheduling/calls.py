"""Gives each call of a session its one answer: it runs it, joins it to the call in flight, or finds it answered."""

from collections.abc import Callable

from hw_spec.calls import CallRequest
from hw_spec.reasons import Reason
from hw_supervisor.operation.control import Caller, Control
from hw_supervisor.operation.session.receipt import Call
from hw_supervisor.operation.session.session import Session, Taken, not_open
from hw_supervisor.policy.endings import Ending, Refusal
from hw_supervisor.scheduling.capacity import Allowance
from hw_supervisor.scheduling.following import Listener, follow, on_new_thread
from hw_supervisor.scheduling.registry import Deliver, Registry


class Calls:
    def __init__(self, registry: Registry, grace_seconds: float, observe: Callable[[str, Reason | None], None]) -> None:
        """`observe` is told the kind and the reason of each call that is signed."""
        self._registry = registry
        self._grace_seconds = grace_seconds
        self._observe = observe
        self._copies = Allowance("copies of calls", each=128, together=512)

    def submit(self, body: bytes, caller: Caller, deliver: Deliver, listener: Listener | None, cancels: bool) -> None:
        """With `cancels`, a call that is under way is interrupted, and a new one is answered without being run.

        Raises InputError, Refusal, or ConnectionError if the caller hangs up.
        """
        call = Call(*CallRequest.with_hash(body), Control(self._grace_seconds))
        session = self._session_of(call.request)
        taken = session.begin(call)
        control = taken.call.control
        if cancels:
            control.stop(Ending(Reason.CANCELLED, "The call was cancelled."))
        if taken.call is not call:
            with self._copies.one_for(call.request.org_id, len(body)):
                _join(control, caller)
                follow(control, lambda: taken.is_done, caller, listener)
                return _deliver(taken, deliver)

        def perform() -> None:
            session.perform(taken)
            if taken.signed:
                self._observe(call.request.call, taken.signed.reason)

        _join(control, caller)
        # It runs on its caller's thread, unless that is needed for a listener, who may be slow.
        if not (listener and on_new_thread(perform)):
            perform()
        follow(control, lambda: taken.is_done, caller, listener)
        return _deliver(taken, deliver)

    def _session_of(self, call: CallRequest) -> Session:
        request = self._registry.find_in_flight(call.key)
        if request and isinstance(session := request.control.session, Session):
            return session
        if request and "calls" not in request.control.holds and call.call_number == 1:
            raise Refusal(429, "This session is not open yet. Nothing ran; send the call again shortly.")
        raise not_open()


def _join(control: Control, caller: Caller) -> None:
    with control.changed:
        control.callers.append(caller)


def _deliver(taken: Taken, deliver: Deliver) -> None:
    if taken.signed is None:
        raise Refusal(503, "The supervisor failed during this call, which may have run. The session has ended.")
    deliver(taken.signed.result)
