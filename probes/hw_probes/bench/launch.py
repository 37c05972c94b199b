"""What it costs to run `true`: one at a time, and flat out."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hw_client.stack import DevelopmentStack
from hw_probes.bench import others
from hw_probes.bench.caller import Caller
from hw_probes.bench.others import BARE
from hw_probes.bench.timing import Contender, medians, p99, report, take_turns

OURS = "ours"
_TARGETS = {OURS: "p50 0.75x, p99 2x", "ours, 5 files in the run": "p50 0.75x, p99 2x", "ours, pool off": "p50 2x"}
_CLIENTS = 4


def _table(times: dict[str, list[float]]) -> None:
    for name, each in sorted(times.items(), key=lambda item: statistics.median(item[1])):
        middle, tail = statistics.median(each), p99(each)
        ratios = middle / statistics.median(times[BARE]), tail / p99(times[BARE])
        figure = f"p50 {middle:6.1f} ms {ratios[0]:5.2f}x   p99 {tail:6.1f} ms {ratios[1]:5.2f}x"
        report(f"true: {name}", figure, _TARGETS.get(name, ""))


def _steps(name: str, before: dict[str, float], after: dict[str, float]) -> None:
    def grown(part: str, step: str) -> float:
        series = f'hw_step_seconds_{part}{{step="{step}"}}'
        return after[series] - before[series]

    steps = [series.split('"')[1] for series in after if series.startswith("hw_step_seconds_sum")]
    means = (f"{step} {grown('sum', step) / grown('count', step) * 1000:.2f}" for step in steps)
    report(f"mean ms in each step, {name}", ", ".join(means))


def latency(rounds: int = 400) -> dict[str, list[float]]:
    with (
        DevelopmentStack() as stack,
        DevelopmentStack(settings={"poolSize": 0}) as cold,
        tempfile.TemporaryDirectory() as folder,
    ):
        pooled, unpooled = Caller.of(stack), Caller.of(cold)
        ours: dict[str, Contender] = {
            OURS: pooled,
            "ours, 5 files in the run": Caller.of(stack).fill(5),
            "ours, a new run each time": Caller.of(stack, fresh=True),
            "ours, pool off": unpooled,
        }
        take_turns(10, ours)
        watched = {"pool on": pooled, "pool off": unpooled}
        before = {name: caller.metrics() for name, caller in watched.items()}
        times = take_turns(rounds, others.quick() | ours, others.slow(Path(folder)))
        _table(times)
        for name, caller in watched.items():
            _steps(name, before[name], caller.metrics())
    return times


def deployed() -> None:
    """The worker at SANDBOX_WORKER_URL, on this host. The pause lets a slow host refill its pool."""
    caller = Caller(os.environ["SANDBOX_WORKER_URL"], os.environ["SANDBOX_WORKER_TOKEN"])
    bare, pause = others.bare_bwrap(), 0.0

    def rested(contender: Contender) -> Contender:
        def turn() -> float:
            time.sleep(pause)
            return contender()

        return turn

    pause = 4 * statistics.median(bare() for _ in range(5))
    times = take_turns(60, {BARE: rested(bare), OURS: rested(lambda: caller(runtime="toolbox"))})
    report("mode", caller.last["mode"])
    _table(times)


def _rate(loops: list[Contender], seconds: float) -> float:
    def loop(contender: Contender) -> int:
        count = 0
        while time.monotonic() < start + seconds:
            contender()
            count += 1
        return count

    start = time.monotonic()
    with ThreadPoolExecutor(len(loops)) as threads:
        return sum(threads.map(loop, loops)) / (time.monotonic() - start)


def throughput() -> None:
    with DevelopmentStack() as stack:
        loops: dict[str, list[Contender]] = {name: [each] * _CLIENTS for name, each in others.quick().items()}
        loops[OURS] = [Caller.of(stack) for _ in range(_CLIENTS)]
        del loops["no sandbox"]
        rates: dict[str, list[float]] = {name: [] for name in loops}
        for _ in range(5):
            for name, each in loops.items():
                rates[name].append(_rate(each, 2))
                time.sleep(0.3)
    for name, rate in rates.items():
        middle = statistics.median(rate)
        figure = f"{middle:6.0f} a second {middle / statistics.median(rates[BARE]):5.2f}x"
        report(f"throughput, {_CLIENTS} clients: {name}", figure, "at least 0.5x" * (name == OURS))


def private_stack() -> None:
    def run() -> None:
        argv = [str(Path(sys.executable).with_name("hw-sandbox")), "run", "--", "true"]
        subprocess.run(argv, input=b"", capture_output=True, check=True, env={"PATH": os.environ["PATH"]})

    report("hw-sandbox run -- true, with its private stack", f"{medians(7, run)[0]:.0f} ms", "under 1500")
