"""Development mode's stand-ins for cgroups and quotas: one rlimit, and sizes that are polled.

They stop a runaway program. They do not stop a hostile one, which can act between two polls or
hide usage in deleted files, so the result lists them as unenforced.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from hw_spec.limits import Limits
from hw_spec.manifest import StorePolicy
from hw_spec.reasons import Reason
from hw_spec.result import Usage
from hw_supervisor import linux
from hw_supervisor.endings import over_limit
from hw_supervisor.gate import Gate
from hw_supervisor.launcher import Exit
from hw_supervisor.resources import Applied, ComputeLease
from hw_supervisor.resources.slots import Slot
from hw_supervisor.workspace import COMPLETE, Caps, Tree, read_record

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class WatchedCompute:
    """It holds nothing, so it is its own lease."""

    unenforced: tuple[str, ...] = ("cpuMax", "ioMax", "memoryMaxBytes")
    cgroup: int | None = None
    name: str | None = None
    killed = False

    def prepare(self) -> None:
        pass

    def acquire(self, uid: int | None) -> ComputeLease:
        return self

    def sweep(self) -> Iterator[tuple[int, ComputeLease]]:
        return iter(())

    def limit(self, limits: Limits, gate: Gate) -> Applied:
        asked = {name: getattr(limits, name) for name in ("pids_max", "memory_max_bytes", "cpu_max")}
        return asked | {"io_max": []}

    def rlimits(self, limits: Limits) -> dict[str, int]:
        # Counted in the sandbox's own user namespace, which bwrap is outside of.
        return {"NPROC": limits.pids_max - 1}

    def check(self, limits: Limits, gate: Gate | None, tmpfs_bytes: int) -> None:
        if tmpfs_bytes > limits.memory_max_bytes:
            raise over_limit(Reason.MEMORY_LIMIT, limits)
        if gate is None:
            return
        resident = {pid: _resident_bytes(gate, pid) for pid in os.listdir(gate.proc) if pid.isdigit()}
        # The cheap sum counts a page once for each process that shares it; confirm before killing.
        if tmpfs_bytes + sum(resident.values()) > limits.memory_max_bytes:
            shares = [_proportional_bytes(gate, pid, size) for pid, size in resident.items()]
            private, shared = (sum(share[i] for share in shares) for i in (0, 1))
            if private + max(shared, tmpfs_bytes) > limits.memory_max_bytes:
                raise over_limit(Reason.MEMORY_LIMIT, limits)

    def kill(self) -> None:
        pass

    def usage(self, ended: Exit | None) -> Usage:
        if ended is None or ended.code != 0:
            return Usage()  # the kernel discards the accounts of a pid namespace that it kills
        return Usage(cpu_time_us=ended.cpu_time_us, memory_peak_bytes=ended.largest_process_bytes)

    def release(self) -> None:
        pass


def _resident_bytes(gate: Gate, pid: str) -> int:
    try:
        return int(linux.read_text(f"{pid}/statm", gate.proc).split()[1]) * _PAGE_BYTES
    except (OSError, IndexError):
        return 0


def _proportional_bytes(gate: Gate, pid: str, resident: int) -> tuple[int, int]:
    try:
        table = linux.read_table(f"{pid}/smaps_rollup", gate.proc)
        return int(table["Pss_Anon"][0]) * 1024, int(table["Pss_Shmem"][0]) * 1024
    except PermissionError:
        return resident, 0
    except (OSError, KeyError):
        return 0, 0


class WatchedFolders:
    def __init__(self, slot: Slot) -> None:
        self._slot = slot

    def limit(self, caps: Caps) -> Applied:
        return {
            "workspace_output_max_bytes": caps.max_bytes("output"),
            "workspace_logs_max_bytes": caps.max_bytes("logs"),
        }

    def used_bytes(self, tree: Tree, caps: Caps) -> int:
        slot = self._slot
        if tree in slot.removed:
            return 0
        with contextlib.suppress(PermissionError), os.scandir(slot.path / tree) as entries:
            if next(entries, None) is None:
                return 0
        with slot.helper.walk("measure", slot.fd, slot.uid, tree, caps) as stream:
            last = read_record(stream)
        if last.kind != COMPLETE:
            raise caps.passed(tree, last.kind)
        return last.size

    def release(self) -> None:
        pass


class WatchedDisk:
    unenforced: tuple[str, ...] = ("workspaceQuota",)

    def acquire(self, slot: Slot) -> WatchedFolders:
        return WatchedFolders(slot)

    def limit_store(self, folder: Path, policy: StorePolicy) -> None:
        pass

    def sweep(self, after_crash: bool) -> None:
        pass
