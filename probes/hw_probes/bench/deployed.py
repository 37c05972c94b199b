"""The figures that need every limit enforced. They are of the worker at SANDBOX_WORKER_URL, on this host."""

import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

from hw_probes.bench import launch, others
from hw_probes.bench.caller import Caller, clients, require_all_ok
from hw_probes.bench.hostile import Hostile
from hw_probes.bench.others import BARE
from hw_probes.bench.timing import Contender, p99, report, take_turns

_ROUNDS, _SPELLS, _TURNS_IN_A_SPELL = 100, 2, 50


def measure() -> None:
    url, token = os.environ["SANDBOX_WORKER_URL"], os.environ["SANDBOX_WORKER_TOKEN"]
    caller, bare = Caller(url, token), others.bare_bwrap()
    pause = 4 * statistics.median(bare() for _ in range(5))

    def rested(contender: Contender) -> Contender:
        """The pause lets a slow host refill its pool."""

        def turn() -> float:
            time.sleep(pause)
            return contender()

        return turn

    with clients(url, token) as both:
        ours = {launch.OURS: lambda: caller(runtime="toolbox"), **launch.through(both, runtime="toolbox")}
        take_turns(5, ours)
        before = caller.metrics()
        times = take_turns(_ROUNDS, {name: rested(each) for name, each in ({BARE: bare} | ours).items()})
    report("mode", caller.last["mode"])
    launch.table(times, {launch.OURS: "p50 1.0x"})
    launch.steps("pool on", before, caller.metrics())
    _beside_a_hostile_org(Hostile(url, token), rested(ours[launch.OURS]))
    require_all_ok({series: count - before.get(series, 0) for series, count in caller.metrics().items()})


def _beside_a_hostile_org(hostile: Hostile, neighbour: Contender) -> None:
    """Spells alone and spells beside it take turns."""
    alone, beside, context = list[float](), list[float](), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(1, context) as process:
        for _ in range(_SPELLS):
            alone += [neighbour() * 1000 for _ in range(_TURNS_IN_A_SPELL)]
            under_way, stop = manager.Event(), manager.Event()
            load = process.submit(hostile.do_its_worst, under_way, stop)
            while not (under_way.wait(1) or load.done()):
                neighbour()
            beside += [neighbour() * 1000 for _ in range(_TURNS_IN_A_SPELL)]
            stop.set()
            while not load.done():
                neighbour()
            report("the hostile org's operations", ", ".join(f"{n} {kind}" for kind, n in load.result().items()))
    for name, of in (("p50", statistics.median), ("p99", p99)):
        figure = f"{of(beside):.1f} ms, {of(beside) / of(alone):.2f}x its {of(alone):.1f} alone"
        report(f"true beside a hostile org, {name}", figure, "3x" * (name == "p99"))
