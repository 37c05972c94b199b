"""A cgroup v2 for each operation, below the one that is delegated to the supervisor."""

import contextlib
import os
import select
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from hw_spec.limits import MIB, DeviceIoRates, Limits
from hw_spec.reasons import Reason
from hw_spec.result import Usage
from hw_supervisor import linux
from hw_supervisor.linux.launcher import Exit
from hw_supervisor.policy.endings import Ending, over_limit
from hw_supervisor.policy.findings import ENFORCING, Finding
from hw_supervisor.resources import Applied, ComputeLease, Init

#: Each controller, with the file that shows the kernel can set its limit.
CONTROLLERS = {"pids": "pids.max", "memory": "memory.max", "cpu": "cpu.max", "io": "io.max"}
_EMPTY_WITHIN_SECONDS = 5
#: A weight lasts for its operation's life, and idle sessions lower it too, so it has a floor.
_USUAL_WEIGHT, _LEAST_WEIGHT = 100, 10
#: Every org waits for the daemon, and its Python can keep only one processor busy.
_DAEMON_WEIGHT = 1000
#: The counter of refused calls is in an operation's cgroup, and is not one of its pidsMax.
_COUNTER = 1
#: A helper is one process. The memory is for the one that reads a browser's report.
_HELPER_LIMITS = {"pids.max": 4, "memory.max": 512 * MIB, "cpu.max": "100000 100000"}
#: An egress proxy is one thread, and its dialer up to nine.
_PROXY_LIMITS = {"pids.max": 16, "memory.max": 512 * MIB, "cpu.max": "100000 100000"}
_UNIT_FIX = "run the supervisor under the shipped systemd unit (Delegate=yes) and set supervisor.cgroupRoot"


def check(cgroup_root: str | None, sandbox_root: Path) -> Iterator[Finding]:
    root = Path(cgroup_root or "/sys/fs/cgroup")
    try:
        offered = (root / "cgroup.controllers").read_text().split()
        problem = None if cgroup_root else "supervisor.cgroupRoot is not set"
    except OSError:
        offered, problem = [], f"{root} is not a cgroup v2"
    if not problem and not os.access(root / "cgroup.subtree_control", os.W_OK):
        problem = f"{root} is not delegated to this user"
    yield Finding("cgroup_not_delegated", ENFORCING, "a cgroup v2 is delegated", problem, _UNIT_FIX)
    for name, limit in CONTROLLERS.items():
        # The root of the hierarchy offers controllers, but has no limit files.
        usable = name in offered and (not cgroup_root or (root / limit).exists())
        yield Finding(
            f"cgroup_{name}_unavailable",
            ENFORCING,
            f"the {name} controller is available",
            None if usable else f"{root} has no {name} controller",
            f"boot with systemd.unified_cgroup_hierarchy=1 and no cgroup_disable={name}, then {_UNIT_FIX}",
        )
    swaps = Path("/proc/swaps").exists() and len(linux.read_text("/proc/swaps").splitlines()) > 1
    yield Finding(
        "cgroup_swap_unlimited",
        ENFORCING,
        "a sandbox cannot escape its memory limit into swap",
        "the host has swap and no memory.swap.max" if swaps and not (root / "memory.swap.max").exists() else None,
        "boot with swapaccount=1, or without swap",
    )
    yield Finding(
        "io_device_unknown",
        ENFORCING,
        "the sandbox root lies on a block device",
        None if whole_disk(sandbox_root) else f"no block device holds {sandbox_root}",
        "put the sandbox root on XFS or ext4, on a disk or a logical volume",
    )


def whole_disk(path: Path) -> str | None:
    """`MAJOR:MINOR` of the disk that holds `path`. io.max refuses a partition's numbers."""
    try:
        device = path.stat().st_dev
        block = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
        return ((block.parent if (block / "partition").exists() else block) / "dev").read_text().strip()
    except OSError:
        return None


class Cgroup:
    def __init__(self, path: Path, disk: str | None) -> None:
        self._path = path
        self._disk = disk
        self._fd = os.open(path, linux.FOLDER)
        self.cgroup: int | None = self._fd
        self.name: str | None = str(path)
        self.killed = False
        self._weight = _USUAL_WEIGHT

    def _read(self, name: str) -> str:
        return linux.read_text(name, self._fd).strip()

    def _count(self, name: str, key: str) -> int:
        return int(linux.read_table(name, self._fd)[key][0])

    def _for_disk(self, name: str) -> dict[str, str]:
        row = linux.read_table(name, self._fd).get(self._disk or "", [])
        return dict(word.split("=") for word in row if "=" in word)

    def write(self, settings: Mapping[str, object]) -> None:
        no_swap = {"memory.swap.max": 0} if (self._path / "memory.swap.max").exists() else {}
        for name, value in {**settings, **no_swap}.items():
            linux.write_text(name, str(value), self._fd)

    def admit(self, pid: int) -> None:
        linux.write_text("cgroup.procs", str(pid), self._fd)
        if str(pid) not in self._read("cgroup.procs").split():
            raise OSError(f"the process {pid} is not in {self._path}")

    def share(self, among: int) -> None:
        if (weight := max(_LEAST_WEIGHT, _USUAL_WEIGHT // among)) != self._weight:
            linux.write_text("cpu.weight", str(weight), self._fd)
            self._weight = weight

    def limit(self, limits: Limits, init: Init) -> Applied:
        if str(init.pid) not in self._read("cgroup.procs").split():
            raise Ending(Reason.LAUNCH_FAILED, "The sandbox is not in its cgroup. Run hw-supervisor doctor.")
        settings: dict[str, object] = {
            "pids.max": limits.pids_max + _COUNTER,
            "memory.max": limits.memory_max_bytes,
            "memory.oom.group": 1,
            "cpu.max": limits.cpu_max,
            "io.max": " ".join([str(self._disk), *(f"{name}={rate}" for name, rate in limits.io_max)]),
        }
        self.write(settings)
        major, minor = map(int, str(self._disk).split(":"))
        rates = {name: int(rate) for name, rate in self._for_disk("io.max").items()}
        return {
            "pids_max": int(self._read("pids.max")) - _COUNTER,
            "memory_max_bytes": int(self._read("memory.max")),
            "cpu_max": self._read("cpu.max"),
            "io_max": [DeviceIoRates.from_wire({"major": major, "minor": minor, **rates})],
        }

    def check(self, limits: Limits, init: Init | None, tmpfs_bytes: int) -> None:
        if self._count("memory.events", "oom_kill"):
            # `oom_kill` counts every victim, whatever ran out. `oom` counts only this cgroup's own limit.
            if self._count("memory.events", "oom"):
                raise over_limit(Reason.MEMORY_LIMIT, limits)
            raise Ending(
                Reason.HOST_OUT_OF_MEMORY,
                "The host ran out of memory and killed the operation, which was within its memoryMaxBytes. Use a "
                "new opId. The operator should lower supervisor.memoryCapacityBytes.",
            )
        if self._count("pids.events", "max"):
            raise over_limit(Reason.PIDS_LIMIT, limits)

    def activity(self, init: Init) -> object:
        return self._count("cpu.stat", "usage_usec")

    def remark(self, limits: Limits) -> str | None:
        return None  # `check` reports every limit that was hit

    def is_empty(self) -> bool:
        return not self._count("cgroup.events", "populated")

    def kill(self) -> None:
        linux.write_text("cgroup.kill", "1", self._fd)
        self.killed = True
        # A throttled process cannot even die until its next turn.
        with contextlib.suppress(FileNotFoundError):
            linux.write_text("cpu.max", "max", self._fd)
            linux.write_text("io.max", f"{self._disk} rbps=max wbps=max riops=max wiops=max", self._fd)

    def usage(self, ended: Exit | None) -> Usage:
        def peak(name: str) -> int | None:
            # memory.peak came with Linux 5.19, and pids.peak with 6.1.
            return int(self._read(name)) if (self._path / name).exists() else None

        cpu = linux.read_table("cpu.stat", self._fd)
        io = self._for_disk("io.stat")
        return Usage(
            cpu_time_us=int(cpu["usage_usec"][0]),
            cpu_throttled_us=int(cpu["throttled_usec"][0]),
            memory_peak_bytes=peak("memory.peak"),
            pids_peak=(tasks := peak("pids.peak")) and tasks - _COUNTER,
            io_read_bytes=int(io.get("rbytes", 0)),
            io_write_bytes=int(io.get("wbytes", 0)),
        )

    def release(self) -> None:
        if not linux.is_gone(self._path):
            self._empty()
            self._path.rmdir()
        if not linux.is_gone(self._path):
            raise OSError(f"{self._path} is still there")
        os.close(self._fd)

    def _empty(self) -> None:
        """cgroup.kill is not sticky, so it is repeated until the kernel says `populated 0`."""
        deadline = time.monotonic() + _EMPTY_WITHIN_SECONDS
        events = os.open("cgroup.events", os.O_RDONLY, dir_fd=self._fd)
        try:
            while b"populated 1" in os.pread(events, 256, 0) and time.monotonic() < deadline:
                self.kill()
                linux.readable(events, 0.05, select.POLLPRI)
        finally:
            os.close(events)


class Cgroups:
    unenforced: tuple[str, ...] = ()

    def __init__(self, cgroup_root: str | None, sandbox_root: Path) -> None:
        # With no root configured, `check` reports a blocker and nothing here touches a cgroup.
        self._root = Path(cgroup_root) if cgroup_root else None
        self._disk = whole_disk(sandbox_root)

    def prepare(self) -> None:
        """Only a cgroup without processes can hand controllers down, so the daemon moves to a leaf."""
        if self._root is None:
            return
        with contextlib.suppress(OSError):  # `check` and the trial sandbox report what is wrong
            enabled = (self._root / "cgroup.subtree_control").read_text().split()
            if str(os.getpid()) in (self._root / "cgroup.procs").read_text().split():
                (self._root / "daemon").mkdir(exist_ok=True)
                linux.write_text(f"{self._root}/daemon/cgroup.procs", "0")
            if missing := [f"+{name}" for name in CONTROLLERS if name not in enabled]:
                linux.write_text(f"{self._root}/cgroup.subtree_control", " ".join(missing))
            linux.write_text(f"{self._root}/daemon/cpu.weight", str(_DAEMON_WEIGHT))

    def acquire(self, uid: int | None) -> ComputeLease:
        return self._create(f"op-{uid}")

    def acquire_for_helper(self, uid: int | None) -> Cgroup:
        return self._create_limited(f"helper-{uid}", _HELPER_LIMITS)

    def acquire_for_proxy(self, uid: int) -> Cgroup:
        return self._create_limited(f"helper-{uid}-proxy", _PROXY_LIMITS)  # named so that `sweep` finds it

    def _create_limited(self, name: str, limits: Mapping[str, object]) -> Cgroup:
        cgroup = self._create(name)
        try:
            cgroup.write(limits)
        except OSError:
            cgroup.release()
            raise
        return cgroup

    def _create(self, name: str) -> Cgroup:
        if self._root is None:
            raise OSError("supervisor.cgroupRoot is not set")
        path = self._root / name
        path.mkdir()
        try:
            return Cgroup(path, self._disk)
        except OSError:
            path.rmdir()
            raise

    def sweep(self) -> Iterator[tuple[int, ComputeLease]]:
        for path in list(self._root.glob("helper-[0-9]*")) if self._root else ():
            with contextlib.suppress(OSError):  # a helper that lives on keeps its slot locked, and so its uid held
                Cgroup(path, self._disk).release()
        for path in list(self._root.glob("op-[0-9]*")) if self._root else ():
            yield int(path.name.removeprefix("op-")), Cgroup(path, self._disk)
