"""What a session's calls cost, and what an idle one does."""

import contextlib
import os
import statistics
import time
from pathlib import Path

from hw_client.session import Session
from hw_client.stack import DevelopmentStack
from hw_probes.bench import others
from hw_probes.bench.caller import clients, daemons_mib
from hw_probes.bench.others import BARE
from hw_probes.bench.timing import Contender, report, take_turns, timed
from hw_probes.soak.census import descendants
from hw_spec.limits import MIB

_KERNEL = "a local ipykernel"
_CALLS, _IDLE, _IDLE_SECONDS = 10_000, 100, 60
_ROWS, _ROW = 20, 20


def _adding(session: Session) -> Contender:
    def call() -> None:
        if session.python("1 + 1").results != [{"text/plain": "2"}]:
            raise RuntimeError("the call did not give 2")

    return timed(call)


def _compare(how: str, times: dict[str, list[float]]) -> None:
    ms = {name: statistics.median(each) for name, each in times.items()}
    for name in [name for name in ms if name != BARE]:
        figure = f"{ms[name]:.2f} ms, {ms[name] / ms[BARE]:.2f}x bare bwrap's {ms[BARE]:.2f}"
        report(f"`1 + 1`, {how}: {name}", figure, "0.4x" * (name == "no ledger"))


def calls() -> None:
    with contextlib.ExitStack() as held:
        stack, run_cell = held.enter_context(DevelopmentStack()), held.enter_context(others.ipykernel())
        stack.connect()
        plain, recording = held.enter_context(clients(stack.url, stack.token)).values()
        runs = {"no ledger": plain.run("bench"), "on a lasting folder": plain.run("bench", persistent=True)}
        runs["with an SQLite ledger"] = recording.run("bench")
        ours = {name: _adding(held.enter_context(run.session())) for name, run in runs.items()}
        contenders = {BARE: others.bare_bwrap(), _KERNEL: timed(lambda: run_cell("1 + 1")), **ours}
        take_turns(20, contenders)
        _compare("after a pause", take_turns(400, contenders))
        rows: dict[str, list[float]] = {name: [] for name in contenders}
        for name, contender in [*contenders.items()] * _ROWS:
            rows[name] += [contender() * 1000 for _ in range(_ROW)]
        _compare(f"{_ROW} in a row", rows)
        before, seconds = daemons_mib(stack), sum(ours["no ledger"]() for _ in range(_CALLS))
        figure = f"{seconds / _CALLS * 1000:.2f} ms each; daemons {before:.1f} MiB, then {daemons_mib(stack):.1f}"
        report(f"{_CALLS} calls without a pause", figure, "flat")


def _cpu_seconds(stack: DevelopmentStack) -> float:
    """Of this client, both daemons, and every process below them, ended ones too."""
    daemons = [process.pid for process in stack.processes.values()]
    ticks = 0
    for pid in (*daemons, *descendants(stack.processes["supervisor"].pid)):
        with contextlib.suppress(OSError):
            ticks += sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK") + time.process_time()


def idle() -> None:
    """Half of the sessions have a lasting folder. Each has an interpreter, and has written a file."""

    def share_of_a_core() -> float:
        time.sleep(5)
        before = _cpu_seconds(stack)
        time.sleep(_IDLE_SECONDS)
        return (_cpu_seconds(stack) - before) / _IDLE_SECONDS

    with DevelopmentStack() as stack, contextlib.ExitStack() as held:
        client = stack.connect()
        without, memory = share_of_a_core(), daemons_mib(stack)
        for number in range(_IDLE):
            run = client.run("bench", persistent=number % 2 == 0)
            session = held.enter_context(run.session(limits={"memoryMaxBytes": 32 * MIB}))
            if session.python("open('file', 'w').write('x')").status != "ok":
                raise RuntimeError("a session of 32 MiB did not run its call")
        figure = f"{share_of_a_core():.1%} of one core, against {without:.1%} with none"
        report(f"{_IDLE} idle sessions", f"{figure}; daemons {memory:.0f} MiB, then {daemons_mib(stack):.0f}")
