"""What it costs to run `true`: one at a time, and flat out."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hw_client.client import Client
from hw_client.run_core import succeeded
from hw_client.stack import DevelopmentStack
from hw_probes.bench import others
from hw_probes.bench.caller import Caller, clients
from hw_probes.bench.others import BARE
from hw_probes.bench.timing import Contender, medians, p99, report, take_turns, timed

OURS = "ours"
_VERIFIED, _POOL_OFF = "ours, verified", "ours, pool off"
_TARGETS = {OURS: "p50 0.65x, p99 1.5x", _VERIFIED: "p50 0.8x", _POOL_OFF: "p50 1.6x"}
_CLIENTS = 4


def through(both: Mapping[str, Client], name: str = _VERIFIED, runtime: str | None = None) -> dict[str, Contender]:
    """`true` through each of the Python clients, until its result has been verified."""

    def contender(client: Client) -> Contender:
        run = client.run("bench")
        return timed(lambda: succeeded(run.exec(["true"], runtime=runtime)))

    return {name + suffix: contender(client) for suffix, client in both.items()}


def table(times: dict[str, list[float]], targets: Mapping[str, str]) -> None:
    for name, each in sorted(times.items(), key=lambda item: statistics.median(item[1])):
        middle, tail = statistics.median(each), p99(each)
        ratios = middle / statistics.median(times[BARE]), tail / p99(times[BARE])
        figure = f"p50 {middle:6.1f} ms {ratios[0]:5.2f}x   p99 {tail:6.1f} ms {ratios[1]:5.2f}x"
        report(f"true: {name}", figure, targets.get(name, ""))


def steps(name: str, before: dict[str, float], after: dict[str, float]) -> None:
    def grown(part: str, step: str) -> float:
        series = f'hw_step_seconds_{part}{{step="{step}"}}'
        return after[series] - before[series]

    names = [series.split('"')[1] for series in after if series.startswith("hw_step_seconds_sum")]
    means = (f"{step} {grown('sum', step) / grown('count', step) * 1000:.2f}" for step in names)
    report(f"mean ms in each step, {name}", ", ".join(means))


def latency(rounds: int = 400) -> dict[str, list[float]]:
    with contextlib.ExitStack() as held:
        stack, cold = (held.enter_context(DevelopmentStack(settings=each)) for each in ({}, {"poolSize": 0}))
        pooled, unpooled = Caller.of(stack), Caller.of(cold)
        ours: dict[str, Contender] = {
            OURS: pooled,
            "ours, 5 files in the run": Caller.of(stack).fill(5),
            "ours, a new run each time": Caller.of(stack, fresh=True),
            **through(held.enter_context(clients(stack.url, stack.token))),
            _POOL_OFF: unpooled,
            **through(held.enter_context(clients(cold.url, cold.token)), f"{_POOL_OFF}, verified"),
        }
        take_turns(10, ours)
        watched = {"pool on": pooled, "pool off": unpooled}
        before = {name: caller.metrics() for name, caller in watched.items()}
        times = take_turns(rounds, others.quick(held) | ours, others.slow(held))
        table(times, _TARGETS)
        for name, caller in watched.items():
            steps(name, before[name], caller.metrics())
    return times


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
    with contextlib.ExitStack() as held:
        stack, loops = held.enter_context(DevelopmentStack()), dict[str, list[Contender]]()
        for _ in range(_CLIENTS):
            ours: dict[str, Contender] = {OURS: Caller.of(stack)}
            ours |= through(held.enter_context(clients(stack.url, stack.token)))
            for name, contender in (others.quick(held) | ours).items():
                loops.setdefault(name, []).append(contender)
        del loops["no sandbox"]
        rates: dict[str, list[float]] = {name: [] for name in loops}
        for _ in range(5):
            for name, each in loops.items():
                rates[name].append(_rate(each, 2))
                time.sleep(0.3)
    for name, rate in rates.items():
        middle = statistics.median(rate)
        figure = f"{middle:6.0f} a second {middle / statistics.median(rates[BARE]):5.2f}x"
        report(f"throughput, {_CLIENTS} clients: {name}", figure, "at least 0.6x" * (name == OURS))


def private_stack() -> None:
    def run() -> None:
        argv = [str(Path(sys.executable).with_name("hw-sandbox")), "run", "--", "true"]
        subprocess.run(argv, input=b"", capture_output=True, check=True, env={"PATH": os.environ["PATH"]})

    report("hw-sandbox run -- true, with its private stack", f"{medians(7, run)[0]:.0f} ms", "under 1500")
