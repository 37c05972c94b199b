"""One session: which call is next, and when it ends.

The operation's thread stays in `serve`, watching. Each call runs on a thread of its caller's, one at a time, from
`begin` through `perform`. Only the last call's answer is kept, because a caller cannot go on without its receipt.
"""

import threading
import time
from dataclasses import dataclass, replace

from hw_spec.calls import CALL_ARGS
from hw_spec.reasons import Reason
from hw_spec.result import SessionEnd
from hw_supervisor.linux.spool import Spool
from hw_supervisor.operation.advice import with_denials
from hw_supervisor.operation.caps import OVERDUE_SECONDS, check_streams
from hw_supervisor.operation.failures import as_ending, ending_of
from hw_supervisor.operation.kinds.session import SessionKind
from hw_supervisor.operation.parts import Parts
from hw_supervisor.operation.session import receipt
from hw_supervisor.operation.session.answer import Answer, exchange, judge, loses_state
from hw_supervisor.operation.session.jobs import Jobs, Step
from hw_supervisor.operation.session.receipt import Call, Outcome, Signed
from hw_supervisor.operation.session.table import CALLS, Scene
from hw_supervisor.operation.session.watch import Watch
from hw_supervisor.operation.values import Held
from hw_supervisor.policy import admission
from hw_supervisor.policy.endings import Ending, Refusal, cancelled
from hw_supervisor.sandbox.channel import ChannelBroken
from hw_supervisor.sandbox.process import Streams

#: How long the shell may take to end every process, once the session is closed.
_CLOSING_SECONDS = 30
#: After the shell has fallen silent, how long a call waits to learn whether the sandbox has ended.
_ENDING_SECONDS = 2


@dataclass
class Taken:
    """A call that is under way, or the last one."""

    call: Call
    is_done: bool = False
    #: None for a call that is done only if the supervisor failed, which ends the session.
    signed: Signed | None = None


class Session:
    def __init__(self, parts: Parts, held: Held) -> None:
        admitted = held.planned.admitted
        if not isinstance(admitted.kind, SessionKind):
            raise TypeError("only a session takes calls")
        self._parts, self._held, self._control = parts, held, admitted.request.control
        self._dispatch, self._catalog = admitted.request.dispatch, admitted.catalog
        self._policy = admission.session_policy(self._dispatch, self._catalog.manifest)
        self._idle_ms = admitted.kind.args.idle_ms or self._policy.max_idle_ms
        self._scene = Scene(held, admitted.kind, Jobs())
        self._channel, self._watch = held.box.sandbox.channel(), Watch(parts, held)
        #: Guards what follows, and is notified when a call is done and when the sandbox has ended.
        self._changed = threading.Condition(threading.Lock())
        self._last: Taken | None = None
        self._chain = SessionEnd(call_count=0, last_call_hash=None, last_receipt_hash=None)
        self._idle_since = time.monotonic()
        self._is_closed = self._is_over = False

    def serve(self, streams: Streams) -> bool:
        """True once the sandbox has ended, and False if it is overdue. Raises the Ending if it must be stopped."""
        (opened := Spool(self._parts.root.stores)).append(b"{}")
        self._idle_since = time.monotonic()
        self._control.session, self._control.live = self, self._control.live | {"open": opened}
        self._control.holds = self._control.holds | {"calls": 0}
        self._control.notify()
        try:
            return self._until_over(streams)
        except Ending as ending:
            self._control.stop(Ending(ending.reason, ending.message))  # so that a call that is under way can say why
            raise
        finally:
            with self._changed:
                self._is_over = True
                self._changed.notify_all()

    def _until_over(self, streams: Streams) -> bool:
        sandbox, caps = self._held.box.sandbox, self._held.planned.admitted.terms.caps
        overdue_at = time.monotonic() + caps.limits.timeout_ms / 1000 + OVERDUE_SECONDS
        while not sandbox.wait(min(self._watch.pause, self._idle_ms / 1000)):
            if self._is_closed:
                sandbox.close_stdin()  # at which the shell ends every process, and reports success
                return self._until_gone(min(overdue_at, time.monotonic() + _CLOSING_SECONDS))
            self._control.check_callers()
            self._control.raise_if_stopped()
            check_streams(streams, caps)
            if time.monotonic() >= overdue_at:
                return sandbox.wait(0)
            with self._changed:
                if not (self._is_busy or self._is_closed) and (ending := self._reason_to_end()):
                    self._is_over = True
                    raise ending
            self._watch.poll()
        return True

    def _until_gone(self, deadline: float) -> bool:
        while not self._held.box.sandbox.wait(deadline - time.monotonic()):
            self._control.raise_if_stopped()
            if time.monotonic() >= deadline:
                return False
        return True

    def end(self) -> SessionEnd:
        """Once the sandbox has been stopped. It waits for a call that is under way, and no other is taken."""
        with self._changed:
            self._is_over = True
            if self._last:
                self._last.call.control.stop(cancelled("its session has ended"))
            self._changed.wait_for(lambda: not self._is_busy)
            self._control.session = None  # or the two would keep each other, and the last answer, in memory
            return self._chain

    @property
    def _is_busy(self) -> bool:
        return self._last is not None and not self._last.is_done

    def _reason_to_end(self) -> Ending | None:
        """Why it takes no further call."""
        ours, current = self._catalog.loaded, self._parts.current.catalog.loaded
        if (ours.hash, ours.overlay_hash) != (current.hash, current.overlay_hash):
            return cancelled("the manifest under which its session was opened has been replaced")
        if (time.monotonic() - self._idle_since) * 1000 > self._idle_ms:
            return Ending(Reason.SESSION_IDLE, f"The session had no call for {self._idle_ms} ms. Open another.")
        order = self._control.stop_order or self._control.wind_up_order
        return order and Ending(order.reason, order.message)

    def begin(self, call: Call) -> Taken:
        """Takes the next call, which the caller must then `perform`, or finds the same one. Raises Refusal."""
        request = call.request
        with self._changed:
            if self._last and self._last.call.hash == call.hash:
                return self._last
            if request.specialist_id != self._dispatch.specialist_id:
                raise Refusal(409, "specialistId: this session was opened by another. Nothing ran.")
            if self._is_busy:
                raise Refusal(409, "callNumber: another call of this session is under way. Nothing ran.")
            if self._is_over or self._is_closed:
                raise not_open()
            if ending := self._reason_to_end():
                self._control.stop(ending)
                raise not_open()
            head = self._chain.last_receipt_hash or self._held.planned.admitted.request.dispatch_hash
            if (request.call_number, request.previous) != (self._chain.call_count + 1, head):
                next_one = f"number {self._chain.call_count + 1}, whose `previous` is the last receipt's hash"
                raise Refusal(409, f"callNumber: this call is not the next, and does not run. The next is {next_one}.")
            self._last = Taken(call)
            was_quiet = self._watch.is_quiet
            self._watch.note_call()
            if was_quiet:
                self._held.box.sandbox.wake()
            return self._last

    def perform(self, taken: Taken) -> None:
        call, signed = taken.call, None
        try:
            signed = receipt.sign(self._parts, self._held, call, self._outcome(call), self._idle_ms)
        except Exception as error:  # the call may have run, and has no receipt, so the chain cannot go on
            self._control.stop(as_ending(error, self._dispatch.key))
        with self._changed:
            if signed:
                number = call.request.call_number
                self._chain = SessionEnd(
                    call_count=number, last_call_hash=call.hash, last_receipt_hash=signed.receipt_hash
                )
                self._control.holds = self._control.holds | {"calls": number}
                if call.request.call == "close" and signed.reason is None:
                    self._is_closed = True
                    self._held.box.sandbox.wake()
            taken.signed, taken.is_done, self._idle_since = signed, True, time.monotonic()
            self._changed.notify_all()
        call.control.notify()

    def _outcome(self, call: Call) -> Outcome:
        parts, held, request, key = self._parts, self._held, call.request, self._dispatch.key
        timeout_ms = request.timeout_ms or self._policy.call_timeout_ms
        try:
            step = self._admit(call, timeout_ms)
        except Ending as denial:
            is_running = self._scene.jobs.is_process_running(request.args.get("process", 0))
            return Outcome(
                as_ending(denial, key), timeout_ms, Answer.empty(parts, held, Step(), call.control), is_running
            )

        answer, refused_before = Answer.empty(parts, held, step, call.control), held.box.sandbox.denials().counts
        try:
            answer = replace(answer, report=exchange(held, self._channel, step, timeout_ms, answer, call.control))
        except ChannelBroken:
            return self._ended(self._why_silent(), timeout_ms, answer)
        if passed := ending_of(self._watch.check_after_call, key):
            self._control.stop(passed)
        if order := self._control.stop_order:  # which may also be for a limit that a poll has just found passed
            return self._ended(order, timeout_ms, answer)

        self._scene.jobs.note(request.call_number, step, has_ended=answer.report.ended is not None)
        try:
            ending = judge(held, step, timeout_ms, answer, call.control.stop_order)
        except OSError as error:
            ending = as_ending(error, key)
        ending = ending and with_denials(held.box.sandbox.denials().counts - refused_before, ending)
        is_running = step.job is not None and step.job.style != "driver" and self._scene.jobs.is_running(step.job)
        return Outcome(ending, timeout_ms, answer, is_running, loses_state(step, answer.report))

    def _admit(self, call: Call, timeout_ms: int) -> Step:
        """A host that may run nothing new still lets a session be closed."""
        name = call.request.call
        call.control.raise_if_stopped()
        if name != "close":
            self._parts.readiness.require(self._catalog.loaded)
        if timeout_ms > (most := self._catalog.manifest.ceilings.timeout_ms):
            raise admission.above_ceiling("timeoutMs", most)
        return CALLS[name](self._scene, CALL_ARGS[name].from_wire(call.request.args))

    def _why_silent(self) -> Ending:
        """A sandbox whose shell does not answer is ended, if it has not ended already."""
        with self._changed:
            has_ended = self._changed.wait_for(lambda: self._is_over, _ENDING_SECONDS)
        if not has_ended:
            self._control.stop(Ending(Reason.SANDBOX_DIED, "The session's sandbox stopped answering. Open another."))
        passed = self._control.stop_order or ending_of(self._watch.check_after_call, self._dispatch.key)
        return passed or Ending(Reason.SESSION_ENDED, "Its time was up, or it was killed: its result says which.")

    @staticmethod
    def _ended(ending: Ending, timeout_ms: int, answer: Answer) -> Outcome:
        ending = Ending(ending.reason, f"The session has ended during this call. {ending.message}")
        return Outcome(ending, timeout_ms, answer, is_state_lost=True)


def not_open() -> Refusal:
    advice = "Send its dispatch again for the result that says why. Nothing ran now."
    return Refusal(409, f"opId: no session with these ids is open on this worker. {advice}")
