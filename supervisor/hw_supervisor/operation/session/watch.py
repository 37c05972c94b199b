"""Polls a session's caps as a one-shot operation's are polled, but only while one of its processes has been running."""

import time

from hw_supervisor.operation.caps import check_caps
from hw_supervisor.operation.parts import Parts
from hw_supervisor.operation.values import Held

_BUSY_SECONDS, _QUIET_SECONDS = 0.2, 2.0
#: A call or a run keeps the polls frequent for this long.
_SETTLE_SECONDS = 2
#: However quiet it seems, it is checked this often.
_AT_LEAST_SECONDS = 60


class Watch:
    def __init__(self, parts: Parts, held: Held) -> None:
        self._held, self._caps = held, held.planned.admitted.terms.caps
        #: Where the kernel counts the files, asking costs next to nothing. Elsewhere it takes a walk.
        self._has_quotas = not parts.disk.unenforced
        self._activity: object = None
        self._active_at = self._checked_at = self._folder_checked_at = time.monotonic()
        self._folder_due_at = held.visit.first_poll_at() if held.visit else 0.0

    @property
    def pause(self) -> float:
        return _QUIET_SECONDS if self.is_quiet else _BUSY_SECONDS

    @property
    def is_quiet(self) -> bool:
        return time.monotonic() - self._active_at > _SETTLE_SECONDS

    def note_call(self) -> None:
        self._active_at = time.monotonic()

    def poll(self) -> None:
        """On the operation's thread. Raises the Ending for a cap that has been passed."""
        box, visit, now = self._held.box, self._held.visit, time.monotonic()
        if (activity := box.compute.activity(box.gate)) != self._activity:
            self._activity, self._active_at = activity, now
        due_since = max(self._active_at, now - _AT_LEAST_SECONDS)
        if self._checked_at <= due_since:
            self._checked_at = time.monotonic()
            check_caps(box, self._caps, is_running=True)
        if visit and self._folder_checked_at <= due_since and now >= self._folder_due_at:
            self._folder_checked_at = time.monotonic()
            self._folder_due_at = visit.poll()

    def check_after_call(self) -> None:
        """On the call's thread, before its answer is signed. Raises like `poll`."""
        self.note_call()
        check_caps(self._held.box, self._caps, is_running=True, with_disk=self._has_quotas)
        if self._held.visit and self._has_quotas:
            self._held.visit.poll()
