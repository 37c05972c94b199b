"""For each lasting folder in which a program has just run, one more sandbox of that profile waits at the gate.

The pool's sandboxes cannot serve, because a sandbox gets its folder and its uid at the launch. A cgroup is named after
its uid, so a spare never exists beside an operation's sandbox: each operation on the folder takes it away first.
"""

import logging
import threading
import time
from typing import NamedTuple

from hw_spec.dispatch import OperationKey
from hw_supervisor.locks import KeyedLocks
from hw_supervisor.operation.control import Control
from hw_supervisor.operation.launch import LaunchFailed, launch
from hw_supervisor.operation.parts import Parts, SpareOrder
from hw_supervisor.operation.values import AtGate
from hw_supervisor.policy.endings import Ending
from hw_supervisor.scheduling.cleanups import Cleanups
from hw_supervisor.scheduling.pool import AGE_MAX_SECONDS

log = logging.getLogger(__name__)

_Run = tuple[str, str]
#: How many folders have a spare, for each sandbox that `poolSize` asks for.
_FOLDERS_EACH = 4
_CHECK_SECONDS = 1


class _Spare(NamedTuple):
    order: SpareOrder
    box: AtGate


class Spares:
    def __init__(self, parts: Parts, cleanups: Cleanups) -> None:
        self._parts = parts
        self._cleanups = cleanups
        self._most = _FOLDERS_EACH * parts.config.pool_size
        #: Both by run, oldest first. Whoever removes from either, or adds a spare, holds that run's lock.
        self._ordered: dict[_Run, SpareOrder] = {}
        self._waiting: dict[_Run, _Spare] = {}
        self._locks = KeyedLocks()
        self._wake = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._maintain, name="spares", daemon=True)

    def start(self) -> None:
        if self._most:
            self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join()

    def order(self, key: OperationKey, order: SpareOrder) -> None:
        """Only while the operation with this key still has the folder's turn, and its sandbox has been released."""
        if len(self._ordered) < self._most and not self._cleanups.may_be_of_run(key):
            self._ordered[key.org, key.run] = order
            self._wake.set()

    def take(self, key: OperationKey, wanted: SpareOrder | None) -> AtGate | None:
        """Afterwards the run has no spare, and gets none until the next order."""
        with self._locks[run := (key.org, key.run)]:
            self._ordered.pop(run, None)
            if (spare := self._waiting.pop(run, None)) is None:
                return None
            if spare.order == wanted and spare.box.sandbox.is_waiting():
                return spare.box
            self._cleanups.discard(spare.box.resources)
        return None

    def _maintain(self) -> None:
        while not self._closed:
            self._wake.wait(_CHECK_SECONDS)
            self._wake.clear()
            try:
                for run in list(self._ordered):
                    self._start(run)
                    self._drop_all_but(self._most)
                self._drop_all_but(self._most)
            except Exception:
                log.exception("the spare sandboxes could not be maintained")
        self._drop_all_but(0)

    def _start(self, run: _Run) -> None:
        with self._locks[run]:
            if (order := self._ordered.pop(run, None)) is None or self._closed:
                return
            try:
                with self._parts.folders.open(run) as folder:
                    box = launch(self._parts, order.catalog, order.profile, order.bwrap, Control(), folder=folder)
            except Ending:  # such as a run that has expired. Its next operation learns that for itself
                return
            if isinstance(box, LaunchFailed):
                self._cleanups.discard(box.resources)
            else:
                self._waiting[run] = _Spare(order, box)

    def _drop_all_but(self, newest: int) -> None:
        for number, (run, spare) in enumerate(reversed(self._waiting.copy().items())):
            if number >= newest or time.monotonic() - spare.box.started_at > AGE_MAX_SECONDS:
                with self._locks[run]:
                    if self._waiting.pop(run, None):
                        self._cleanups.discard(spare.box.resources)
