"""Finishes what an earlier supervisor, or a failed cleanup, left behind."""

import logging
import time
from typing import Any

from hw_spec import logs
from hw_spec.dispatch import OperationKey
from hw_supervisor.hold import Holdings
from hw_supervisor.parts import Parts

log = logging.getLogger(__name__)

#: The launchers of a supervisor that has just died need a moment to kill their sandboxes.
_SWEEP_PATIENCE_SECONDS = 2


def _about(held: Holdings) -> dict[str, Any] | None:
    return logs.about(held.key) if held.key else None


class Janitor:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._retrying: list[tuple[Holdings, float]] = []
        #: Past their TTL. What they hold stays out of use until the next start.
        self.abandoned: list[Holdings] = []

    @property
    def pending(self) -> int:
        return len(self._retrying)

    @property
    def pool_is_clean(self) -> bool:
        stuck = [held.slot for held in (*(held for held, _ in self._retrying), *self.abandoned)]
        return all(slot.is_claimed for slot in stuck if slot)

    def adopt(self, held: Holdings) -> None:
        log.error("cleanup of %s failed, and will be retried: %r", held.name, held.failure, extra=_about(held))
        self._retrying.append((held, time.monotonic() + self._parts.config.cleanup_ttl_seconds))

    def retry(self) -> None:
        for entry in list(self._retrying):
            held, deadline = entry
            if held.released():
                log.info("cleanup of %s succeeded", held.name, extra=_about(held))
            elif time.monotonic() > deadline:
                log.error("cleanup of %s is abandoned: %r", held.name, held.failure, extra=_about(held))
                self.abandoned.append(held)
            else:
                continue
            self._retrying.remove(entry)

    def sweep(self) -> None:
        """Runs at start-up, before any operation."""
        parts = self._parts
        cgroups = dict(parts.compute.sweep())
        left = [
            Holdings(
                parts, str(slot.path), parts.catalog, uid=slot.uid, slot=slot, compute=cgroups.pop(slot.uid or 0, None)
            )
            for slot in parts.slots.sweep()
        ]
        left += [
            Holdings(parts, f"the cgroup of uid {uid}", parts.catalog, uid=uid, compute=lease)
            for uid, lease in cgroups.items()
        ]
        for held in left:
            if held.slot and held.slot.is_claimed:
                held.key = OperationKey(*held.slot.path.parts[-3:])
            log.info("sweeping %s", held.name, extra=_about(held))
            if held.uid is not None:
                parts.uids.reserve(held.uid)
        deadline = time.monotonic() + _SWEEP_PATIENCE_SECONDS
        while (left := [held for held in left if not held.released()]) and time.monotonic() < deadline:
            time.sleep(0.02)
        for held in left:
            self.adopt(held)
        parts.slots.drop_husks()
        parts.disk.sweep(after_crash=True)

    def expire(self) -> None:
        self._parts.stores.expire()
        self._parts.disk.sweep(after_crash=False)
