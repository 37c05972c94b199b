"""Lets a caller wait for an operation or a call that runs on another thread, and see its output meanwhile."""

import threading
from collections import Counter
from collections.abc import Callable

from hw_supervisor.operation.control import Caller, Control

#: Takes the name of a stream and its next bytes.
Listener = Callable[[str, bytes], None]

#: How soon a follower that has hung up is let go. A session's may be there for hours.
_POLL_SECONDS, _SESSION_POLL_SECONDS = 0.2, 5
_EVENT_MAX_BYTES = 1 << 16


def on_new_thread(job: Callable[[], None]) -> bool:
    try:
        threading.Thread(target=job, daemon=True).start()
    except RuntimeError:
        return False
    return True


def follow(control: Control, has_ended: Callable[[], bool], caller: Caller, listener: Listener | None) -> None:
    """`caller` must be among the control's callers, and is taken off them. Raises ConnectionError if it hangs up."""
    sent = Counter[str]()
    try:
        while True:
            with control.changed:
                is_done = has_ended()
                grown = [name for name, spool in control.live.items() if listener and spool.size > sent[name]]
                if not is_done and not grown:
                    control.changed.wait(_SESSION_POLL_SECONDS if control.session else _POLL_SECONDS)
            for name in grown:
                if listener and (data := control.live[name].read(sent[name], _EVENT_MAX_BYTES)):
                    listener(name, data)
                    sent[name] += len(data)
            if is_done and not grown:
                return
            if caller.is_gone():
                raise ConnectionResetError
    finally:
        with control.changed:
            control.callers.remove(caller)
