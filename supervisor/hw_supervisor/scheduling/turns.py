"""Operations on one lasting folder run one at a time, in the order of their arrival. Waiting takes no place."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from hw_spec.reasons import Reason
from hw_supervisor.operation.values import Request
from hw_supervisor.policy.endings import Ending, Refusal, draining
from hw_supervisor.scheduling.capacity import Allowance

_POLL_SECONDS = 0.2
#: Within the time that the client allows beyond an operation's own timeout.
_WAIT_SECONDS = 240


@dataclass(eq=False)
class _Waiter:
    #: Its opId, if it is a session.
    session: str | None
    woken: threading.Event = field(default_factory=threading.Event)
    is_dismissed: bool = False


class FolderTurns:
    def __init__(self) -> None:
        #: By org and run. The first in each line has the turn.
        self._lines: dict[tuple[str, str], deque[_Waiter]] = {}
        self._waiting = Allowance("operations that wait for a folder", each=64, together=256)
        self._mutex = threading.Lock()

    @contextlib.contextmanager
    def take(self, request: Request, is_session: bool = False) -> Iterator[None]:
        """Raises Refusal, the order to stop, or the denial for a folder that a session holds."""
        run = request.dispatch.org_id, request.dispatch.run_id
        waiter = _Waiter(request.dispatch.op_id if is_session else None)
        with self._mutex:
            line = self._lines.setdefault(run, deque())
            line.append(waiter)
        try:
            if line[0] is not waiter:
                with self._waiting.one_for(run[0], request.size_bytes):
                    _wait(line, waiter, request)
            yield
        finally:
            with self._mutex:
                line.remove(waiter)
                if line:
                    line[0].woken.set()
                else:
                    del self._lines[run]

    def dismiss(self) -> None:
        """What waits is sent away."""
        with self._mutex:
            for waiter in (waiter for line in self._lines.values() for waiter in list(line)[1:]):
                waiter.is_dismissed = True
                waiter.woken.set()


def _wait(line: deque[_Waiter], waiter: _Waiter, request: Request) -> None:
    control, deadline = request.control, time.monotonic() + _WAIT_SECONDS
    control.wake_with(waiter.woken.set)
    try:
        while line[0] is not waiter or waiter.is_dismissed:
            control.check_callers()
            control.raise_if_stopped()
            if waiter.is_dismissed:
                raise draining()
            if (first := line[0]) is not waiter and first.session:
                advice = "Use that session's calls, or close it first."
                raise Ending(Reason.FOLDER_IN_SESSION, f"The session {first.session} holds this run's folder. {advice}")
            if time.monotonic() > deadline:
                raise Refusal(429, "An earlier operation still has this run's folder. Nothing ran; send it again.")
            waiter.woken.wait(_POLL_SECONDS)
    finally:
        control.wake_with(None)
