"""Ten times the work: its time, and the daemons' memory afterwards."""

import statistics
from collections.abc import Callable

from hw_client.stack import DevelopmentStack
from hw_probes.bench.caller import Caller, daemons_mib
from hw_probes.bench.timing import report, take_turns, timed
from hw_spec.limits import MIB


def _operations(caller: Caller, size: int) -> object:
    return [caller() for _ in range(size)]


def _files(caller: Caller, size: int) -> object:
    return caller.fill(size)


def _printed(caller: Caller, size: int) -> object:
    return caller("head", "-c", str(size), "/dev/zero")


def _written(caller: Caller, size: int) -> object:
    return caller("python3", "-c", f"f = open('f', 'wb')\nfor _ in range({size}): f.write(bytes({MIB}))")


_WORK: dict[str, tuple[Callable[[Caller, int], object], int, int]] = {
    "operations": (_operations, 200, 3),
    "files": (_files, 1000, 3),
    "bytes printed": (_printed, 20 * MIB, 7),
    "MiB written": (_written, 20, 3),
}


def _compare(name: str, work: Callable[[Caller, int], object], size: int, rounds: int) -> None:
    memory: dict[int, float] = {}
    with DevelopmentStack() as stack:

        def turn(amount: int) -> float:
            caller = Caller.of(stack)
            seconds = timed(lambda: work(caller, amount))()
            memory.setdefault(amount, daemons_mib(stack))
            return seconds

        times = take_turns(rounds, {"small": lambda: turn(size), "large": lambda: turn(10 * size)})
    ratio = statistics.median(times["large"]) / statistics.median(times["small"])
    figure = f"{ratio:.1f}x the time; daemons {memory[size]:.0f} MiB, then {memory[10 * size]:.0f}"
    report(f"{10 * size} {name} against {size}", figure, "10x, flat")


def tenfold() -> None:
    for name, row in _WORK.items():
        _compare(name, *row)


def large_run() -> None:
    with DevelopmentStack(settings={"poolSize": 0}) as stack:
        times = take_turns(100, {"empty": Caller.of(stack), "full": Caller.of(stack).fill(10_000)})
    added = statistics.median(times["full"]) - statistics.median(times["empty"])
    report("what 10,000 files in the run add to a cold launch", f"{added:.1f} ms", "under 10")
