"""Finishes what a failed cleanup, or an earlier supervisor, left behind."""

import logging
import threading
import time
from dataclasses import dataclass
from typing import Any

from hw_spec import logs
from hw_spec.dispatch import OperationKey
from hw_supervisor.operation.parts import Parts
from hw_supervisor.operation.release import free
from hw_supervisor.operation.values import Resources
from hw_supervisor.resources import ComputeLease
from hw_supervisor.resources.slots import Slot

log = logging.getLogger(__name__)

#: The launchers of a supervisor that has just died need a moment to kill their sandboxes.
_SWEEP_SECONDS = 3


@dataclass(eq=False)
class _Leftover:
    resources: Resources
    failure: str | None
    #: The operation that it belongs to, if that is known.
    key: OperationKey | None
    #: Left by an earlier supervisor. Without a key, it may then be any operation's.
    is_inherited: bool
    abandon_at: float

    @property
    def name(self) -> str:
        return str(self.key or (self.resources.slot and self.resources.slot.path) or "a sandbox of no operation")

    @property
    def log_fields(self) -> dict[str, Any] | None:
        return logs.about(self.key) if self.key else None


@dataclass(frozen=True)
class _InheritedProcesses:
    """The processes of a sandbox that an earlier supervisor started."""

    slot: Slot | None
    compute: ComputeLease | None

    def release(self) -> None:
        """Its launcher holds the slot's lock until the kernel says that it has no child."""
        if self.slot:
            self.slot.lock()
        if self.compute and not self.compute.is_empty():
            raise OSError("a process of the sandbox has not ended")


class Cleanups:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._leftovers: list[_Leftover] = []
        self._mutex = threading.Lock()
        #: How many cleanups have failed at their first try.
        self.failures = 0

    @property
    def pending(self) -> int:
        return len(self._leftovers) - self.abandoned

    @property
    def abandoned(self) -> int:
        """Those past their TTL, whose resources stay out of use until the next start.

        It is judged by the clock alone, so a retry that hangs is counted too.
        """
        return sum(time.monotonic() > leftover.abandon_at for leftover in self._leftovers)

    def left_by(self, key: OperationKey) -> list[Resources]:
        """What is still there and may be this operation's."""
        return [each.resources for each in self._leftovers if each.key == key or (each.is_inherited and not each.key)]

    def may_be_of_run(self, key: OperationKey) -> bool:
        """Whether anything is still there that may belong to an operation of this one's run."""
        return any(each.key[:2] == key[:2] if each.key else each.is_inherited for each in self._leftovers)

    def discard(self, resources: Resources) -> None:
        """Releases a sandbox that belongs to no operation."""
        left, failure = free(self._parts, resources)
        if failure:
            self.retry_later(None, left, failure)

    def retry_later(
        self, key: OperationKey | None, left: Resources, failure: str | None, inherited: bool = False
    ) -> None:
        leftover = _Leftover(left, failure, key, inherited, time.monotonic() + self._parts.config.cleanup_ttl_seconds)
        log.error("cleanup of %s failed, and will be retried: %r", leftover.name, failure, extra=leftover.log_fields)
        with self._mutex:
            self._leftovers = [*self._leftovers, leftover]
            self.failures += 1

    def retry(self) -> None:
        """Called every second, from one thread."""
        for leftover in self._leftovers:
            if time.monotonic() > leftover.abandon_at:
                continue
            name = leftover.name
            leftover.resources, leftover.failure = free(self._parts, leftover.resources)
            if not leftover.failure:
                log.info("cleanup of %s succeeded", name, extra=leftover.log_fields)
                with self._mutex:
                    self._leftovers = [other for other in self._leftovers if other is not leftover]

    def sweep(self) -> None:
        """Runs at the start, before any operation. It finds every slot, cgroup and slot quota that is on the host."""
        parts = self._parts
        cgroups = dict(parts.compute.sweep())
        found = [(slot.uid, slot, cgroups.pop(slot.uid or 0, None)) for slot in parts.slots.sweep()]
        inherited = [
            Resources(uid, slot, compute=compute, processes=_InheritedProcesses(slot, compute))
            for uid, slot, compute in [*found, *((uid, None, compute) for uid, compute in cgroups.items())]
        ]
        for resources in inherited:
            if resources.uid is not None:
                parts.uids.reserve(resources.uid)
        give_up_at = time.monotonic() + _SWEEP_SECONDS
        for resources in (*inherited, Resources(quotas=parts.disk.sweep())):
            key = resources.slot.key if resources.slot else None
            if resources.slot:
                log.info("sweeping %s", resources.slot.path, extra=logs.about(key) if key else None)
            left, failure = free(parts, resources)
            while failure and time.monotonic() < give_up_at:
                time.sleep(0.02)
                left, failure = free(parts, left)
            if failure:
                self.retry_later(key, left, failure, inherited=True)
