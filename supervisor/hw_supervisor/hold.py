"""Step 3: everything that one operation holds, and giving it back in the only safe order."""

import time
from dataclasses import dataclass, field
from typing import Any

from hw_spec.dispatch import OperationKey
from hw_spec.result import Cleanup
from hw_supervisor.catalog import Catalog
from hw_supervisor.host.bwrap import Bwrap
from hw_supervisor.network.path import ProxyPath
from hw_supervisor.parts import Parts
from hw_supervisor.plan import Shape
from hw_supervisor.resources import ComputeLease, DiskLease
from hw_supervisor.resources.slots import Slot
from hw_supervisor.sandbox import Sandbox


@dataclass
class Holdings:
    """A field is None until it is acquired, and again once it has been seen to be gone."""

    parts: Parts
    name: str
    catalog: Catalog
    bwrap: Bwrap | None = None
    #: The operation that it belongs to, if any.
    key: OperationKey | None = None
    uid: int | None = None
    slot: Slot | None = None
    disk: DiskLease | None = None
    compute: ComputeLease | None = None
    sandbox: Sandbox | None = None
    path: ProxyPath | None = None
    shape: Shape | None = None
    born: float = field(default_factory=time.monotonic)
    is_verified: bool = False
    cgroup_killed: bool = False
    #: Why the last `release` stopped short. None once everything is gone.
    failure: str | None = None

    def acquire(self, shape: Shape) -> Slot:
        parts, self.shape = self.parts, shape
        self.uid = parts.uids.acquire()
        self.slot = parts.slots.acquire(self.uid)
        self.slot.furnish(self.catalog.etc / shape.etc_name, parts.root.runtime / "bin")
        self.disk = parts.disk.acquire(self.slot)
        self.slot.hand_over()
        self.compute = parts.compute.acquire(self.uid)
        return self.slot

    def assign(self, key: OperationKey) -> None:
        assert self.slot
        self.parts.slots.assign(self.slot, key)

    def describe(self) -> dict[str, Any]:
        """For another thread, so each field is read once."""
        slot, compute, sandbox = self.slot, self.compute, self.sandbox
        return {
            "uid": self.uid,
            "pid": sandbox and sandbox.gate and sandbox.gate.pid,
            "slot": slot and str(slot.path),
            "cgroup": compute and compute.name,
        }

    def release(self) -> Cleanup:
        """Safe to repeat. The uid goes last, so nobody gets it while it still owns anything."""
        failures = []
        for step in (self._release_processes, self._release_path, self._release_cgroup, self._release_files):
            try:
                step()
            except OSError as error:
                failures.append(f"{step.__name__.removeprefix('_release_')}: {error.strerror or error}")  # no file name
        self.failure = "; ".join(failures) or None
        cleanup = Cleanup(
            process_tree_reaped=self.sandbox is None,
            cgroup_killed=self.cgroup_killed,
            cgroup_removed=self.compute is None,
            workspace_torn_down=self.slot is None,
            quota_released=self.disk is None,
        )
        if not self.failure and self.uid is not None:
            self.parts.uids.release(self.uid)
            self.uid = None
        return cleanup

    def released(self) -> bool:
        self.release()
        return not self.failure

    def _release_processes(self) -> None:
        if self.sandbox:
            if not self.sandbox.collect(0):
                raise OSError("a process of the sandbox has not ended")
            self.sandbox.close()
            self.sandbox = None

    def _release_path(self) -> None:
        if self.path:
            self.path.release()
            self.path = None

    def _release_cgroup(self) -> None:
        if compute := self.compute:
            try:
                compute.release()
            finally:
                self.cgroup_killed = compute.killed
            self.compute = None

    def _release_files(self) -> None:
        if self.sandbox:
            return  # a live process could swap a folder for a link under the walk
        if self.slot:
            self.slot.release()
            self.slot = None
        if self.disk:
            self.disk.release()
            self.disk = None
