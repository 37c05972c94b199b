"""What a stack holds while it is idle, read from the kernel wherever the kernel knows."""

import contextlib
import os
import subprocess
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from hw_client.stack import DevelopmentStack
from hw_spec.service import METRICS_ROUTE

GROWTH_MAX = 0.10
#: The launcher, the counter of refused calls, bwrap, and the sandbox's pid 1.
_PROCESSES_EACH = 4
#: Its launcher and its bwrap.
_AROUND_THE_FORK_SERVER = 2
#: The idle connections that a worker keeps to its supervisor. Each is a descriptor in both, and a thread in that.
_LINES_MAX = 32
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Census:
    #: Sandboxes in the pool, which may each hold their share.
    waiting: int
    #: For each kind of thing, those that exist and how many may.
    held: dict[str, tuple[list[str], int]]
    #: For each daemon and the proxies' fork server, without the idle lines. Memory is resident, and has no file.
    descriptors: dict[str, int]
    threads: dict[str, int]
    memory_kib: dict[str, int]

    def leftovers(self) -> Iterator[str]:
        for kind, (found, allowed) in self.held.items():
            if len(found) > allowed:
                yield f"{kind}: {len(found)} are left where {allowed} may be: {', '.join(found[:20])}"

    def growth(self, before: "Census") -> Iterator[str]:
        for name in before.memory_kib:
            counts = {"descriptors": (before.descriptors, self.descriptors), "threads": (before.threads, self.threads)}
            for kind, (old, new) in counts.items():
                if new.get(name, 0) > old[name]:
                    yield f"{kind}: the {name} went from {old[name]} to {new[name]}"
            if self.memory_kib.get(name, 0) >= before.memory_kib[name] * (1 + GROWTH_MAX):
                yield f"memory: the {name} went from {before.memory_kib[name]} to {self.memory_kib[name]} KiB"


def metrics(url: str) -> dict[str, float]:
    """Each series by its name and its labels' values, such as "hw_leases uid"."""
    with _DIRECT.open(url + METRICS_ROUTE, timeout=60) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {" ".join([one.name, *one.labels.values()]): one.value for family in families for one in family.samples}


def descendants(ancestor: int) -> dict[int, str]:
    """With their command lines. A zombie's is empty."""
    children: dict[int, dict[int, str]] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            parent = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1])
            command = (folder / "cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace").strip()
            children.setdefault(parent, {})[int(folder.name)] = command
    found, pending = dict[int, str](), [ancestor]
    while pending:
        found |= (more := children.get(pending.pop(), {}))
        pending += more
    return found


def _status(pid: int, key: str) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"\n{key}:")[2].split()[0])


def _links(pid: int) -> Iterator[str]:
    """In its own network namespace, and in each that it keeps open."""
    held = {os.readlink(fd): fd for fd in Path(f"/proc/{pid}/fd").iterdir()}
    for namespace in (f"/proc/{pid}/ns/net", *(fd for target, fd in held.items() if target.startswith("net:"))):
        argv = ["nsenter", f"--net={namespace}", "ip", "-brief", "link", "show", "type", "veth"]
        listing = subprocess.run(argv, capture_output=True, text=True)
        if listing.returncode:
            raise OSError(listing.stderr.strip())
        yield from (line.split()[0] for line in listing.stdout.splitlines())


def _mounts(pid: int, root: Path) -> list[str]:
    points = [line.split()[4] for line in Path(f"/proc/{pid}/mountinfo").read_text().splitlines()]
    return [point for point in points if point.startswith(f"{root}/")]


def _on_disk(root: Path, cgroup_root: Path | None, waiting: int) -> dict[str, tuple[list[str], int]]:
    """Every run has been closed, which leaves its index and its outcomes until they expire."""
    stored = root.glob("stores/*/*/files/*/*")
    return {
        "folders": ([str(path) for path in root.glob("runs/*")], 0),
        "folders of the pool": ([path.name for path in root.glob("pool/*")], waiting),
        "files of closed runs": ([str(path) for path in stored], 0),
        "lasting folders": ([str(path) for path in root.glob("folders/*/*")], 0),
        "cgroups": ([path.name for path in cgroup_root.glob("op-*")] if cgroup_root else [], waiting),
        "cgroups of proxies": ([path.name for path in cgroup_root.glob("helper-*-proxy")] if cgroup_root else [], 0),
    }


def take(stack: DevelopmentStack, ancestor: int, cgroup_root: Path | None = None) -> Census:
    """Raises OSError if something changed under it. Every process below `ancestor` is counted."""
    gauges, processes = metrics(stack.url), descendants(ancestor)
    waiting = int(gauges["hw_pool_waiting"])
    daemons = {name: process.pid for name, process in stack.processes.items()}
    supervisor = daemons["supervisor"]
    for pid, command in descendants(supervisor).items():
        is_wrapper = command.startswith("launcher") or "--unshare" in command
        if command.endswith(f"{stack.root}/runtime/proxy") and not is_wrapper:
            daemons.setdefault("proxy", pid)  # the fork server comes first, and what it forks counts as left
    others = [f"{pid} {command[:40] or 'zombie'}" for pid, command in processes.items() if pid not in daemons.values()]
    sockets = Path(f"/proc/{supervisor}/net/unix").read_text().splitlines()
    lines = sum(line.endswith(f" {stack.socket}") for line in sockets) - 1  # less the listener
    privileged = os.geteuid() == 0
    held = _on_disk(stack.root, cgroup_root, waiting) | {
        "processes": (others, _PROCESSES_EACH * waiting + _AROUND_THE_FORK_SERVER * ("proxy" in daemons)),
        "idle lines": (["line"] * lines, _LINES_MAX),
        "mounts": (_mounts(supervisor, stack.root), 0),
        "links": (list(_links(supervisor)) if privileged else [], 0),
        "leases of uids": (["uid"] * int(gauges["hw_leases uid"]), waiting + ("proxy" in daemons)),
        "leases of blocks": (["/30"] * int(gauges["hw_leases proxy_block"]), 0),
        "places": (["running"] * int(gauges["hw_operations_running"] + gauges["hw_queue_length"]), 0),
        "failed cleanups": (["pending"] * int(gauges["hw_cleanups_pending"]), 0),
    }
    return Census(
        waiting,
        held,
        descriptors={
            name: len(os.listdir(f"/proc/{pid}/fd")) - lines * (name != "proxy") for name, pid in daemons.items()
        },
        threads={name: _status(pid, "Threads") - lines * (name == "supervisor") for name, pid in daemons.items()},
        memory_kib={name: _status(pid, "RssAnon") for name, pid in daemons.items()},
    )


def after_the_stop(root: Path, ancestor: int, cgroup_root: Path | None) -> Census:
    processes = [f"{pid} {command[:40] or 'zombie'}" for pid, command in descendants(ancestor).items()]
    return Census(0, _on_disk(root, cgroup_root, 0) | {"processes": (processes, 0)}, {}, {}, {})
