"""Development mode's stand-ins for cgroups and quotas: one rlimit, and sizes that are polled.

They stop a runaway program. They do not stop a hostile one, which can act between two polls or
hide usage in deleted files, so the result lists them as unenforced.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hw_spec.limits import FolderLimits, Limits
from hw_spec.manifest import StorePolicy
from hw_spec.reasons import Reason
from hw_spec.result import Usage
from hw_supervisor import linux
from hw_supervisor.linux.launcher import Exit
from hw_supervisor.policy.caps import Caps, Tree
from hw_supervisor.policy.endings import over_limit
from hw_supervisor.policy.folder import Size
from hw_supervisor.resources import Applied, ComputeLease, Init, Lease
from hw_supervisor.resources.folder_walker import FolderWalker
from hw_supervisor.resources.slots import Slot

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
#: bwrap counts towards pidsMax, but lies outside the user namespace in which the rlimit counts.
_OUTSIDE = 1


class WatchedProcesses:
    cgroup: int | None = None
    name: str | None = None
    killed = False

    def __init__(self) -> None:
        self._most_tasks = 0

    def admit(self, pid: int) -> None:
        """There is no cgroup to move it to."""

    def share(self, among: int) -> None:
        """Nor one to give a weight."""

    def limit(self, limits: Limits, init: Init) -> Applied:
        pids_max = init.limit_processes(limits.pids_max - _OUTSIDE) + _OUTSIDE
        return {
            "pids_max": pids_max,
            "memory_max_bytes": limits.memory_max_bytes,
            "cpu_max": limits.cpu_max,
            "io_max": [],
        }

    def check(self, limits: Limits, init: Init | None, tmpfs_bytes: int) -> None:
        if tmpfs_bytes > limits.memory_max_bytes:
            raise over_limit(Reason.MEMORY_LIMIT, limits)
        if init is None:
            return
        sizes = {pid: _size(init, pid) for pid in os.listdir(init.proc) if pid.isdigit()}
        self._most_tasks = max(self._most_tasks, sum(size.threads for size in sizes.values()))
        # The cheap sum counts a page once for each process that shares it; confirm before killing.
        if tmpfs_bytes + sum(size.resident_bytes for size in sizes.values()) > limits.memory_max_bytes:
            shares = [_proportional_bytes(init, pid, size.resident_bytes) for pid, size in sizes.items()]
            private, shared = (sum(share[i] for share in shares) for i in (0, 1))
            if private + max(shared, tmpfs_bytes) > limits.memory_max_bytes:
                raise over_limit(Reason.MEMORY_LIMIT, limits)

    def activity(self, init: Init) -> object:
        """Each process's times, faults and size. The times move in ticks, so a brief run can be missed."""
        return [_stat(init, pid) for pid in os.listdir(init.proc) if pid.isdigit()]

    def remark(self, limits: Limits) -> str | None:
        """The kernel keeps no count of forks that an rlimit refused, so this rests on what the polls saw."""
        if self._most_tasks + _OUTSIDE < limits.pids_max:
            return None
        return (
            f"It had reached its pidsMax of {limits.pids_max}, so it could start no more processes or threads: "
            "start fewer, or raise limits.pidsMax."
        )

    def kill(self) -> None:
        pass

    def is_empty(self) -> bool:
        return True

    def usage(self, ended: Exit | None) -> Usage:
        if ended is None or ended.code != 0:
            return Usage()  # the kernel discards the accounts of a pid namespace that it kills
        return Usage(cpu_time_us=ended.cpu_time_us, memory_peak_bytes=ended.largest_process_bytes)

    def release(self) -> None:
        pass


class WatchedCompute:
    unenforced: tuple[str, ...] = ("cpuMax", "ioMax", "memoryMaxBytes")

    def prepare(self) -> None:
        pass

    def acquire(self, uid: int | None) -> ComputeLease:
        return WatchedProcesses()

    def acquire_for_helper(self, uid: int | None) -> WatchedProcesses:
        return WatchedProcesses()

    def acquire_for_proxy(self, uid: int) -> WatchedProcesses:
        return WatchedProcesses()

    def sweep(self) -> Iterator[tuple[int, ComputeLease]]:
        return iter(())


class _Size(NamedTuple):
    threads: int
    resident_bytes: int


def _stat(init: Init, pid: str) -> str:
    """The fields after the name, which the program chooses. proc_pid_stat(5) numbers the first of them 3."""
    try:
        return linux.read_text(f"{pid}/stat", init.proc).rpartition(")")[2]
    except OSError:
        return ""


def _size(init: Init, pid: str) -> _Size:
    if not (fields := _stat(init, pid).split()):
        return _Size(0, 0)
    return _Size(threads=int(fields[20 - 3]), resident_bytes=int(fields[24 - 3]) * _PAGE_BYTES)


def _proportional_bytes(init: Init, pid: str, resident: int) -> tuple[int, int]:
    try:
        table = linux.read_table(f"{pid}/smaps_rollup", init.proc)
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
        try:
            with os.scandir(self._slot.path / tree) as entries:
                if next(entries, None) is None:
                    return 0
        except FileNotFoundError:  # it was empty, and has been removed
            return 0
        except PermissionError:
            pass
        return self._slot.workspace.measure(tree, caps)

    def release(self) -> None:
        pass


class WatchedLastingFolder:
    def __init__(self, walker: FolderWalker) -> None:
        self._walker = walker

    def limit(self, limits: FolderLimits) -> FolderLimits:
        return limits

    def counted(self) -> Size:
        return Size(0, 0)

    def poll(self, most: Size) -> Size:
        return self._walker.measure(most)


class WatchedDisk:
    unenforced: tuple[str, ...] = ("workspaceQuota",)
    unenforced_on_folder: tuple[str, ...] = ("folderQuota",)

    def acquire(self, slot: Slot) -> WatchedFolders:
        return WatchedFolders(slot)

    def limit_store(self, folder: Path, policy: StorePolicy) -> None:
        pass

    def prepare_folder(self, home: Path) -> None:
        pass

    def folder_quota(self, home: Path, walker: FolderWalker) -> WatchedLastingFolder:
        return WatchedLastingFolder(walker)

    def sweep(self) -> Lease | None:
        return None

    def release_unused_stores(self) -> None:
        pass
