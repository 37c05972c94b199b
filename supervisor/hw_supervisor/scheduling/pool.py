"""Sandboxes that were started ahead of time, and wait at the gate. Each belongs to nobody until it is taken, once."""

import logging
import threading
import time
from collections import Counter, deque

from hw_supervisor.host.bwrap import Bwrap
from hw_supervisor.operation.control import Control
from hw_supervisor.operation.launch import LaunchFailed, launch
from hw_supervisor.operation.parts import Parts
from hw_supervisor.operation.values import AtGate
from hw_supervisor.policy.profile import Profile
from hw_supervisor.runtimes.catalog import Catalog
from hw_supervisor.scheduling.cleanups import Cleanups

log = logging.getLogger(__name__)

#: A runtime, a workspaceMaxBytes and the processors in /sys: all that an operation can choose about its profile.
Shape = tuple[str | None, int, int | None]

#: The default shape, and those that were used last.
_SHAPES_MAX = 6
_SHAPE_IDLE_SECONDS = 300
#: A shape that was used this lately keeps its place, or a caller who cycles through them would keep the pool launching.
_SHAPE_BUSY_SECONDS = 10
#: A bind shows the folder that was there at the launch, so an operator who replaces one waits at most this long.
AGE_MAX_SECONDS = 60
_CHECK_SECONDS = 1
_BACKOFF_SECONDS = 2
#: A launch would compete with an answer that is still on its way through the worker and the client.
_ANSWER_SECONDS = 0.004


def _shape(profile: Profile) -> Shape:
    return profile.runtime, profile.workspace_max_bytes, profile.processors


class Pool:
    def __init__(self, parts: Parts, cleanups: Cleanups) -> None:
        self._parts = parts
        self._cleanups = cleanups
        # Waiting sandboxes must not take the uids that operations need.
        self._size = min(parts.config.pool_size, parts.config.uid_count // (2 * _SHAPES_MAX))
        self._waiting: dict[Shape, deque[AtGate]] = {}
        self._used_at: dict[Shape, float] = {}
        self._failed_at: dict[Shape, float] = {}
        # A shape is kept waiting from its second use, so that one-off limits start nothing in vain.
        self._used_once: deque[Shape] = deque(maxlen=64)
        self._mutex = threading.Lock()
        self._wake = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._maintain, name="pool", daemon=True)
        #: How often `take` has found a sandbox ("hit"), and how often it has not ("miss").
        self.takes = Counter(hit=0, miss=0)

    @property
    def waiting(self) -> int:
        with self._mutex:
            return sum(map(len, self._waiting.values()))

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self.refill()
        if self._thread.is_alive():
            self._thread.join()

    def refill(self) -> None:
        """Starts what is missing now. Without this call, that happens within a second."""
        self._wake.set()

    def take(self, catalog: Catalog, profile: Profile, bwrap: Bwrap, leaves_last: bool = False) -> AtGate | None:
        """An org that runs something else `leaves_last`, so that its flood does not make a quiet org launch."""
        shape = _shape(profile)
        with self._mutex:
            if shape != _shape(catalog.default_profile):
                self._note_use(shape)
            waiting = self._waiting.get(shape, ())
            for box in () if leaves_last and len(waiting) == 1 < self._size else waiting:
                if box.catalog is catalog and box.bwrap is bwrap and box.sandbox.is_waiting():
                    self._waiting[shape].remove(box)
                    self.takes["hit"] += 1
                    return box
            self.takes["miss"] += 1
        return None

    def _note_use(self, shape: Shape) -> None:
        now = time.monotonic()
        if shape not in self._used_at:
            if shape not in self._used_once:
                self._used_once.append(shape)
                return
            if len(self._used_at) == _SHAPES_MAX - 1:
                idlest = min(self._used_at, key=self._used_at.__getitem__)
                if now - self._used_at[idlest] < _SHAPE_BUSY_SECONDS:
                    return
                del self._used_at[idlest]
        self._used_at[shape] = now

    def _maintain(self) -> None:
        """The work that no answer waits for."""
        while not self._closed:
            self._wake.clear()
            try:
                self._parts.slots.removed.close()
                if not self._make_one_change() and self._wake.wait(_CHECK_SECONDS):
                    time.sleep(_ANSWER_SECONDS)
            except Exception:
                log.exception("the pool could not be maintained")
                time.sleep(_CHECK_SECONDS)
        while self._make_one_change():
            pass

    def _make_one_change(self) -> bool:
        """Throws one sandbox away or starts one. False if there was no need for either."""
        if not self._size:
            return False
        catalog, bwrap = self._parts.current.catalog, self._parts.readiness.survey.bwrap
        is_blocked = self._closed or bool(self._parts.readiness.blockers(catalog.loaded))
        with self._mutex:
            wanted = [] if is_blocked else self._wanted(catalog)
            stale = self._take_stale(wanted, catalog, bwrap)
            short = self._shortest(wanted)
        if stale:
            self._cleanups.discard(stale.resources)
        elif short and bwrap:
            self._start(catalog, short, bwrap)
        return bool(stale or (short and bwrap))

    def _wanted(self, catalog: Catalog) -> list[Shape]:
        oldest = time.monotonic() - _SHAPE_IDLE_SECONDS
        self._used_at = {s: at for s, at in self._used_at.items() if at > oldest and s[0] in catalog.checked.roots}
        return [_shape(catalog.default_profile), *self._used_at]

    def _shortest(self, wanted: list[Shape]) -> Shape | None:
        """A shape whose launch has just failed is left out for a while, and the others go on."""
        lately = time.monotonic() - _BACKOFF_SECONDS
        self._failed_at = {shape: at for shape, at in self._failed_at.items() if at > lately}
        counts = {shape: len(self._waiting.get(shape, ())) for shape in wanted if shape not in self._failed_at}
        return min((shape for shape in counts if counts[shape] < self._size), key=counts.__getitem__, default=None)

    def _take_stale(self, wanted: list[Shape], catalog: Catalog, bwrap: Bwrap | None) -> AtGate | None:
        for shape, waiting in list(self._waiting.items()):
            for box in waiting:
                is_current = box.catalog is catalog and box.bwrap is bwrap
                is_young = time.monotonic() - box.started_at < AGE_MAX_SECONDS
                if not (shape in wanted and is_current and is_young and box.sandbox.is_waiting()):
                    waiting.remove(box)
                    return box
            if not waiting:
                del self._waiting[shape]
        return None

    def _start(self, catalog: Catalog, shape: Shape, bwrap: Bwrap) -> None:
        box = launch(self._parts, catalog, catalog.profile(*shape), bwrap, Control())
        if isinstance(box, LaunchFailed):
            # The trial says what is wrong with the host. An operation of this shape learns the rest for itself.
            log.warning("a sandbox for the pool did not start: %s", box.error)
            self._cleanups.discard(box.resources)
            with self._mutex:
                self._used_at.pop(shape, None)
                self._failed_at[shape] = time.monotonic()
            self._parts.readiness.needs_trial = True
        else:
            with self._mutex:
                self._waiting.setdefault(shape, deque()).append(box)
