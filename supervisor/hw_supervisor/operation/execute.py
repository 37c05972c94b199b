"""Step 4: say `go`, watch the sandbox, and see it end. This is the only step in which user code runs.

The launcher (native/launcher.zig) keeps the deadline. It starts the clock, opens the gate, kills the sandbox
when its time is up, and reports whether that time had passed when the last process was gone. So it makes no
difference to the outcome if this thread is late. Our own clock is only a backstop for a sandbox that does not die: it
can add a timeout, and never takes one away.
"""

import contextlib
import math
import time

from hw_supervisor.linux.spool import Spool
from hw_supervisor.operation.caps import OVERDUE_SECONDS, check_caps, check_streams, is_flooded
from hw_supervisor.operation.failures import as_ending
from hw_supervisor.operation.parts import Parts
from hw_supervisor.operation.session.session import Session
from hw_supervisor.operation.values import Exited, Held, NeverRan
from hw_supervisor.policy.folder import FolderUse
from hw_supervisor.sandbox.process import Streams
from hw_supervisor.sandbox.streams import Keeping

#: Caps are polled often at first, and less often as the operation goes on.
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.02, 0.2


def execute(parts: Parts, held: Held) -> Exited | NeverRan:
    admitted, box = held.planned.admitted, held.box
    request, control = admitted.request, admitted.request.control
    try:
        streams = _connect(parts, held)
        session = Session(parts, held) if admitted.kind.takes_calls else None
        control.wake_with(box.sandbox.wake)
        control.raise_if_stopped()
        if held.visit:
            held.visit.withdraw_name()
    except Exception as error:
        ending = as_ending(error, request.dispatch.key)
        acquired = held.claimed, held.snapshot, held.resources, held.visit
        return NeverRan(request, admitted.catalog, ending, admitted.clearance, *acquired)

    stopped_for, is_overdue = None, False
    try:
        box.sandbox.go(admitted.terms.caps.limits.timeout_ms)
        box.slot.move(parts.root.runs, request.dispatch.key)
        limits, proxy = held.confinement.limits, held.confinement.proxy
        control.report_progress(
            "bind", slot=str(box.slot.path), memoryMaxBytes=limits.memory_max_bytes, lease=proxy and proxy.cidr
        )
        is_overdue = not (session.serve(streams) if session else _watch(held, streams))
    except Exception as error:
        stopped_for = as_ending(error, request.dispatch.key)

    launcher = box.sandbox.child
    if stopped_for or is_overdue or launcher.exit is None or launcher.exit.timed_out:
        with contextlib.suppress(OSError):  # `stop` has the launcher do the same, and checks
            box.compute.kill()
    is_gone = box.sandbox.stop()
    control.report_progress("run")
    timed_out = is_overdue or (launcher.exit is not None and launcher.exit.timed_out)
    return Exited(held, streams, stopped_for, timed_out, is_gone, session.end() if session else None)


def _connect(parts: Parts, held: Held) -> Streams:
    admitted, call = held.planned.admitted, held.call
    control, stdio_max_bytes = admitted.request.control, admitted.terms.caps.limits.stdio_max_bytes
    channel_bytes = admitted.kind.channel_bytes(admitted.terms)
    keeps_end = admitted.request.dispatch.schema_version > 1
    stdout = held.parcel or Spool(parts.root.stores)
    stdin = admitted.upload.spool if admitted.upload else call.stdin
    streams = held.box.sandbox.connect(
        request=call.to_json(held.proxy),
        stdin=None if admitted.kind.takes_calls else stdin,
        stdout=Keeping(stdout, channel_bytes or stdio_max_bytes, keeps_end and not channel_bytes, control.notify),
        stderr=Keeping(Spool(parts.root.stores), stdio_max_bytes, keeps_end, control.notify),
        report=Spool(parts.root.stores),
    )
    control.live = ({} if channel_bytes else {"stdout": streams.stdout.spool}) | {"stderr": streams.stderr.spool}
    return streams


def _watch(held: Held, streams: Streams) -> bool:
    """True once the sandbox has ended, and False if it is overdue. Raises the Ending for one that must be stopped."""
    control, caps = held.planned.admitted.request.control, held.planned.admitted.terms.caps
    overdue_at = time.monotonic() + caps.limits.timeout_ms / 1000 + OVERDUE_SECONDS
    pause = _FIRST_POLL_SECONDS
    folder_due_at = held.visit.first_poll_at() if held.visit and held.visit.use is FolderUse.ANYTHING else math.inf
    while not held.box.sandbox.wait(pause, enough=lambda: is_flooded(streams, caps)):
        control.check_callers()
        control.raise_if_stopped()
        check_streams(streams, caps)
        if time.monotonic() >= overdue_at:
            return held.box.sandbox.wait(0)
        check_caps(held.box, caps, is_running=True)
        if held.visit and time.monotonic() >= folder_due_at:
            folder_due_at = held.visit.poll()
        pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)
    return True
