"""Sandboxes that were started ahead of time, and wait at the gate. Each belongs to nobody until it is claimed, once."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from hw_supervisor import run
from hw_supervisor.endings import Ending
from hw_supervisor.hold import Holdings
from hw_supervisor.host.readiness import Readiness
from hw_supervisor.parts import Parts

log = logging.getLogger(__name__)

#: A runtime and a workspaceMaxBytes: all that an operation can choose about its sandbox's shape.
Kind = tuple[str | None, int]

#: The default kind, and those that were used last.
_KINDS_MAX = 6
_KIND_IDLE_SECONDS = 300
#: A kind that was used this lately keeps its place, or a caller who cycles through kinds would keep the pool launching.
_KIND_BUSY_SECONDS = 10
#: A bind shows the folder that was there at the launch, so an operator who replaces one waits at most this long.
_AGE_MAX_SECONDS = 60
_LOOK_SECONDS = 1
_REST_SECONDS = 2


class Pool:
    def __init__(self, parts: Parts, readiness: Readiness, adopt: Callable[[Holdings], None]) -> None:
        self._parts = parts
        self._readiness = readiness
        self._adopt = adopt
        # Waiting sandboxes must not take the uids that operations need.
        self._size = min(parts.config.pool_size, parts.config.uid_count // (2 * _KINDS_MAX))
        self._waiting: dict[Kind, deque[Holdings]] = {}
        self._used: dict[Kind, float] = {}
        self._failed: dict[Kind, float] = {}
        # A kind is kept waiting from its second use, so that one-off limits start nothing in vain.
        self._seen: deque[Kind] = deque(maxlen=64)
        self._mutex = threading.Lock()
        self._nudged = threading.Event()
        self._closed = False
        self._keeper = threading.Thread(target=self._keep, name="pool", daemon=True)

    @property
    def waiting(self) -> int:
        with self._mutex:
            return sum(map(len, self._waiting.values()))

    def start(self) -> None:
        if self._size:
            self._keeper.start()

    def close(self) -> None:
        self._closed = True
        self.refill()
        if self._keeper.is_alive():
            self._keeper.join()

    def refill(self) -> None:
        """A launch competes with the operation that made room for it, so that says when it is done or has grown old."""
        self._nudged.set()

    def claim(self, kind: Kind, like: Holdings) -> Holdings | None:
        """A sandbox of the catalog and the bwrap that `like` would be launched with."""
        if not self._size:
            return None
        with self._mutex:
            if kind != like.catalog.default_kind:
                self._note_use(kind)
            waiting = self._waiting.get(kind, ())
            for held in waiting:
                if held.catalog is like.catalog and held.bwrap is like.bwrap and _is_sound(held):
                    self._waiting[kind].remove(held)
                    return held
        return None

    def _note_use(self, kind: Kind) -> None:
        now = time.monotonic()
        if kind not in self._used:
            if kind not in self._seen:
                self._seen.append(kind)
                return
            if len(self._used) == _KINDS_MAX - 1:
                idlest = min(self._used, key=self._used.__getitem__)
                if now - self._used[idlest] < _KIND_BUSY_SECONDS:
                    return
                del self._used[idlest]
        self._used[kind] = now

    def _keep(self) -> None:
        while not self._closed:
            self._nudged.clear()
            try:
                busy = self._tend()
            except Exception:
                log.exception("the pool could not be tended")
                time.sleep(_LOOK_SECONDS)
                continue
            if not busy:
                self._nudged.wait(_LOOK_SECONDS)
        while self._tend():
            pass

    def _wanted(self) -> list[Kind]:
        if self._closed or self._readiness.blockers():
            return []
        catalog, oldest = self._parts.catalog, time.monotonic() - _KIND_IDLE_SECONDS
        self._used = {kind: at for kind, at in self._used.items() if at > oldest and kind[0] in catalog.roots}
        return [catalog.default_kind, *self._used]

    def _tend(self) -> bool:
        """Throws one sandbox away or starts one. False if there was no need for either."""
        with self._mutex:
            wanted = self._wanted()
            stale = self._take_stale(wanted)
            short = self._shortest(wanted)
        if stale:
            self._throw_away(stale)
        elif short:
            self._start(short)
        return bool(stale or short)

    def _shortest(self, wanted: list[Kind]) -> Kind | None:
        """A kind whose launch has failed rests a while, and the others go on."""
        lately = time.monotonic() - _REST_SECONDS
        self._failed = {kind: at for kind, at in self._failed.items() if at > lately}
        counts = {kind: len(self._waiting.get(kind, ())) for kind in wanted if kind not in self._failed}
        return min((kind for kind in counts if counts[kind] < self._size), key=counts.__getitem__, default=None)

    def _take_stale(self, wanted: list[Kind]) -> Holdings | None:
        for kind, waiting in list(self._waiting.items()):
            for held in waiting:
                current = held.catalog is self._parts.catalog and held.bwrap is self._readiness.bwrap
                young = time.monotonic() - held.born < _AGE_MAX_SECONDS
                if not (kind in wanted and current and young and _is_sound(held)):
                    waiting.remove(held)
                    return held
            if not waiting:
                del self._waiting[kind]
        return None

    def _start(self, kind: Kind) -> None:
        held = Holdings(self._parts, "a waiting sandbox", self._parts.catalog, self._readiness.bwrap)
        try:
            run.start_unclaimed(held, *kind)
            assert held.slot
            held.slot.drop_links()
        except (Ending, OSError, KeyError) as error:
            # The trial says what is wrong with the host. An operation of this kind learns the rest for itself.
            log.warning("a sandbox for the pool did not start: %s", error)
            self._throw_away(held)
            with self._mutex:
                self._used.pop(kind, None)
                self._failed[kind] = time.monotonic()
            self._readiness.needs_trial = True
        else:
            with self._mutex:
                self._waiting.setdefault(kind, deque()).append(held)

    def _throw_away(self, held: Holdings) -> None:
        run.halt(held, by_force=False)
        if not held.released():
            self._adopt(held)


def _is_sound(held: Holdings) -> bool:
    return bool(held.sandbox and held.sandbox.is_waiting())
