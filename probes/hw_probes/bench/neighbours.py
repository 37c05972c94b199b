"""What a hostile org costs the daemons and another org, and what a large run costs itself."""

import contextlib
import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from hw_client.stack import DevelopmentStack
from hw_probes import flood
from hw_probes.bench import hostile
from hw_probes.bench.caller import Caller, require_all_ok
from hw_probes.bench.hostile import Hostile
from hw_probes.bench.timing import PAUSE_SECONDS, p95, report, take_turns
from hw_spec.limits import MIB

T = TypeVar("T")

FILE_COUNTS = (2000, 20_000, 99_000)
_FLOODS, _RESENDS_EACH, _UNREAD_SECONDS = 8, 2, 3
_THREADS, _BUSY_SECONDS = 24, 8
#: More than the 64 idle runs that a supervisor keeps in memory.
_OTHER_RUNS = 80
#: The shipped manifest lets one operation make 20,000.
_FILES_AT_ONCE = 20_000


class _Arena:
    """A stack, a process for the hostile org, and a neighbour in this process who runs `true`."""

    def __init__(self, stack: DevelopmentStack, process: ProcessPoolExecutor) -> None:
        self.stack, self.process, self.hostile = stack, process, Hostile(stack.url, stack.token)
        self._neighbour = Caller.of(stack)
        process.submit(self.hostile.send, hostile.dispatch("warm-up", hostile.TRUE)).result()
        take_turns(10, {"warm-up": self._neighbour})

    def alone(self) -> list[float]:
        """The milliseconds of the neighbour's operations, while nothing else runs."""
        self._neighbour.reconnect()
        return take_turns(100, {"alone": self._neighbour})["alone"]

    def beside(self, load: Callable[..., T], *arguments: Any) -> tuple[list[float], T]:
        """The same while the other process runs `load`, and what that returned."""
        job, times = self.process.submit(load, *arguments), list[float]()
        while not job.done() or len(times) < 2:
            times.append(self._neighbour() * 1000)
            time.sleep(max(PAUSE_SECONDS / 3, PAUSE_SECONDS - times[-1] / 1000))
        return times, job.result()

    def memory_mib(self, kind: str) -> float:
        """Of both daemons together. `kind` is VmRSS for now, or VmHWM for each one's peak."""
        texts = [Path(f"/proc/{process.pid}/status").read_text() for process in self.stack.processes.values()]
        return sum(int(text.partition(f"\n{kind}:")[2].split()[0]) for text in texts) / 1024

    def forget_peaks(self) -> None:
        for process in self.stack.processes.values():
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")


@contextlib.contextmanager
def _arena() -> Iterator[_Arena]:
    with DevelopmentStack() as stack, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield _Arena(stack, process)
        require_all_ok(Caller.of(stack).metrics())


def floods() -> None:
    for version in (1, 2):
        _floods(version)


def _floods(version: int) -> None:
    """On a stack of its own, so that it inherits no memory from the other version."""
    fields = {"op": "exec_argv", "args": {"argv": flood.argv(flood.MAX_BYTES)}, "limits": flood.LIMITS}
    # A run keeps only two results of this size, so each has a run of its own.
    bodies = [hostile.dispatch(f"flood-{number}", fields, version) for number in range(_FLOODS)]
    with _arena() as arena:
        median, at_rest = statistics.median(arena.alone()), arena.memory_mib("VmRSS")

        def measure(what: str, load: Callable[..., T], *arguments: Any) -> T:
            arena.forget_peaks()
            times, returned = arena.beside(load, *arguments)
            growth = arena.memory_mib("VmHWM") - at_rest
            report(f"{what}, version {version}: daemons' growth", f"{growth:.0f} MiB over {at_rest:.0f}", "100 MiB")
            figure = (
                f"{max(times) / median:.1f}x its median alone: {max(times):.0f} ms of {len(times)}, {median:.1f} ms"
            )
            report(f"{what}, version {version}: neighbour's slowest", figure, "30x")
            return returned

        sizes = measure(f"{_FLOODS} floods", arena.hostile.send_at_once, bodies, _FLOODS)
        if min(sizes) < 2 * flood.MAX_BYTES:
            raise RuntimeError(f"a flood's result had only {min(sizes)} bytes")
        report(f"a flood's result, version {version}", f"{statistics.median(sizes) / MIB:.0f} MiB")
        resends = bodies * _RESENDS_EACH
        measure(f"{len(resends)} unread resends", arena.hostile.send_and_never_read, resends, _UNREAD_SECONDS)


def large_runs(file_counts: Sequence[int]) -> None:
    with _arena() as arena:
        runs = {count: _run_of(arena.stack, count) for count in (0, *file_counts)}
        _writes({count: runs[count] for count in file_counts})
        for count in file_counts[1:]:
            _among_other_runs(arena, count, runs[count])
        for count in (0, *file_counts[1:]):
            _busy(arena, count, runs[count])


def _run_of(stack: DevelopmentStack, count: int) -> Caller:
    """The files are empty, which makes the run quick to build. What is measured depends on their number."""
    run = Caller.of(stack, org_id=hostile.ORG)
    for first in range(0, count, _FILES_AT_ONCE):
        source = f"for n in range({first}, {min(first + _FILES_AT_ONCE, count)}): open(str(n), 'w').close()"
        run("python3", "-Sc", source, limits={"timeoutMs": 300_000})
    return run


def _writes(runs: dict[int, Caller]) -> None:
    for run in runs.values():
        run.reconnect()
    times = take_turns(21, {str(count): functools.partial(run, **hostile.WRITE) for count, run in runs.items()})
    smallest = min(runs)
    for count, each in times.items():
        median = statistics.median(each)
        figure = f"{median:.1f} ms, {median / statistics.median(times[str(smallest)]):.2f}x one among {smallest}"
        report(f"a write in a run of {count} files", figure, "1x" * (count != str(smallest)))


def _among_other_runs(arena: _Arena, count: int, run: Caller) -> None:
    """The other runs are used between the large run's operations, so that it competes for memory and not for cores."""
    alone, among = list[float](), list[float]()
    run.reconnect()
    run()
    for _ in range(5):
        time.sleep(10 * PAUSE_SECONDS)
        alone.append(run() * 1000)
        others = [hostile.dispatch(f"other-{number}", hostile.TRUE) for number in range(_OTHER_RUNS)]
        arena.process.submit(arena.hostile.send_at_once, others, 2).result()
        time.sleep(10 * PAUSE_SECONDS)
        among.append(run() * 1000)
    usual, median = statistics.median(alone), statistics.median(among)
    figure = f"{median / usual:.2f}x its time without them: {median:.1f} ms, {usual:.1f} ms"
    report(f"true in a run of {count} files, among {_OTHER_RUNS} active runs", figure, "1x")


def _busy(arena: _Arena, count: int, run: Caller) -> None:
    """With no files, this shows what so many threads cost by filling the cores alone."""
    usual = p95(arena.alone())
    times, sent = arena.beside(arena.hostile.keep_busy, run.run_id, _THREADS, _BUSY_SECONDS)
    figure = f"{p95(times) / usual:.1f}x its own: {p95(times):.0f} ms of {len(times)}, {usual:.1f} ms; they sent {sent}"
    report(f"{_THREADS} threads in a run of {count} files: neighbour's p95", figure, "5x" * bool(count))
