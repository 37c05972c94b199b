"""Two agents' turns, replayed in a sandbox and outside one. The turns are model-written, and the same on both sides."""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

from hw_client.run import Run
from hw_client.session import Session
from hw_client.stack import DevelopmentStack
from hw_probes.bench import others, turns
from hw_probes.bench.caller import LEDGER, clients
from hw_probes.bench.timing import Contender, report
from hw_probes.bench.turns import Edit, Turn
from hw_spec.manifest import Manifest

_ROUNDS = 5
_OUTSIDE, _KERNEL = "no sandbox", "a local ipykernel"
_SESSION, _OPERATIONS = "in a session", "as operations"
_SCIENCE = """
[runtimes.science]
binds = ["/usr", "{prefix}"]
path = ["{prefix}/bin"]
programs = ["python3"]
limits = {{ memoryMaxBytes = 2_147_483_648 }}
"""


class _Place(Protocol):
    """Where a coding agent works. Each method raises if it fails."""

    def write(self, path: str, content: str) -> None: ...

    def run(self, argv: Sequence[str]) -> str: ...


class _Outside:
    def __init__(self, folder: Path) -> None:
        self._folder, self._environment = folder, {"PATH": "/usr/bin", "HOME": str(folder.parent)}
        folder.mkdir()

    def write(self, path: str, content: str) -> None:
        (self._folder / path).write_text(content)

    def run(self, argv: Sequence[str]) -> str:
        return subprocess.check_output(argv, cwd=self._folder, env=self._environment, text=True)


class _Inside:
    """It asks for the highest cpuMax and ioMax that there are."""

    def __init__(self, run: Run, manifest: Manifest, session: Session | None = None) -> None:
        ceilings = manifest.ceilings.to_wire()
        self._run, self._session = run, session
        self.limits = {name: ceilings[name] for name in ("cpuMax", "ioMax", "timeoutMs")}

    def write(self, path: str, content: str) -> None:
        self._run.write(path, content)

    def run(self, argv: Sequence[str]) -> str:
        result = self._session.exec(argv) if self._session else self._run.exec(argv, limits=self.limits)
        if result.status != "ok":
            raise RuntimeError(f"{argv} failed: {result.message} {result.stderr}")
        return result.stdout


def _replay(place: _Place, recorded: Sequence[Turn]) -> None:
    for turn in recorded:
        if isinstance(turn, Edit):
            place.write(turn.path, turn.content)
        elif turn.prints not in (printed := place.run(turn.argv)):
            raise RuntimeError(f"{turn.argv} printed {printed!r}, and not {turn.prints!r}")


def _compare(what: str, jobs: Mapping[str, Contender], usual: str, target: str) -> None:
    """The first round only warms them."""
    seconds = [{name: job() for name, job in jobs.items()} for _ in range(_ROUNDS + 1)][1:]
    medians = {name: statistics.median(each[name] for each in seconds) for name in jobs}
    for name, median in medians.items():
        figure = f"{median * 1000:6.0f} ms {median / medians[usual]:5.2f}x"
        report(f"{what}: {name}", figure, target * (name != usual and LEDGER not in name))


def _shipped_manifest() -> str:
    argv = [sys.executable, "-m", "hw_supervisor", "manifest", "--mode", "development"]
    return subprocess.check_output(argv, text=True)


def coding() -> None:
    """A session is open before its round begins."""
    manifest, revisions = Manifest.from_toml(_shipped_manifest().encode()), itertools.count()

    def replay(place: _Place) -> float:
        start = time.perf_counter()
        _replay(place, turns.coding(next(revisions)))
        return time.perf_counter() - start

    def in_a_session(run: Run) -> float:
        with run.session(limits=_Inside(run, manifest).limits) as session:
            return replay(_Inside(run, manifest, session))

    with contextlib.ExitStack() as held:
        stack = held.enter_context(DevelopmentStack())
        outside = _Outside(Path(held.enter_context(tempfile.TemporaryDirectory(dir=stack.folder.parent)), "project"))
        _replay(outside, turns.PROJECT)
        jobs: dict[str, Contender] = {_OUTSIDE: partial(replay, outside)}
        for suffix, client in held.enter_context(clients(stack.url, stack.token)).items():
            run = held.enter_context(client.run("bench", persistent=True))
            _replay(inside := _Inside(run, manifest), turns.PROJECT)
            jobs |= {_SESSION + suffix: partial(in_a_session, run), _OPERATIONS + suffix: partial(replay, inside)}
        os.sync()
        _compare(f"a coding agent's {len(turns.coding(0))} turns", jobs, _OUTSIDE, "2x")


def _cells(run_cell: Callable[[str], str]) -> float:
    start = time.perf_counter()
    for cell in turns.DATA:
        if cell.shows not in (shown := run_cell(cell.code)):
            raise RuntimeError(f"{cell.code!r} showed {shown[:500]!r}, and not {cell.shows!r}")
    return time.perf_counter() - start


@contextlib.contextmanager
def _science_stack() -> Iterator[DevelopmentStack]:
    """Its runtime is the virtualenv of this process, so both sides have the same libraries."""
    with tempfile.TemporaryDirectory() as folder:
        (manifest := Path(folder, "manifest.toml")).write_text(_shipped_manifest() + _SCIENCE.format(prefix=sys.prefix))
        with DevelopmentStack(settings={"manifest": str(manifest)}) as stack:
            yield stack


def data() -> None:
    """Each round has a new kernel, a new session and a new home. Their starts are not timed, and the imports are."""

    def locally() -> float:
        with tempfile.TemporaryDirectory() as home, others.ipykernel(Path(home)) as run_cell:
            return _cells(run_cell)

    def in_a_session(run: Run) -> Contender:
        def run_cell(session: Session, code: str) -> str:
            answer = session.python(code)
            return f"{answer.results} {answer.stdout} {answer.error}"

        def replay() -> float:
            with run.session(runtime="science") as session:
                session.python("")
                return _cells(lambda code: run_cell(session, code))

        return replay

    with _science_stack() as stack, clients(stack.url, stack.token) as both:
        stack.connect()
        ours = {_SESSION + suffix: in_a_session(client.run("bench")) for suffix, client in both.items()}
        _compare(f"a data agent's {len(turns.DATA)} turns", {_KERNEL: locally, **ours}, _KERNEL, "1.2x")
