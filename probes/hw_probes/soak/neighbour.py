"""An org that is as heavy as it is allowed to be. Its results, and everybody else's beside it, must stay true."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from hw_probes import flood, raw_http
from hw_probes.soak.checked_run import CheckedRun, expect, require
from hw_probes.soak.programs import LATE
from hw_probes.soak.scene import Scene
from hw_probes.soak.tally import HOSTILE_ORG, Fault
from hw_spec.dispatch import Dispatch

_UNREAD_RESENDS = 4
_THREADS = 24


def floods(scene: Scene, size: int) -> None:
    """Prints so many NUL bytes on both streams, and then sends that dispatch again on connections that nobody reads."""
    with _hostile_runs(scene, "flood") as runs, ThreadPoolExecutor() as pool:
        sent = {run: run.program(flood.argv(size), limits=flood.LIMITS) for run in runs}
        with scene.tally.during(Fault.FLOOD):
            _work_beside(scene, [pool.submit(_send_flood, run, dispatch, size) for run, dispatch in sent.items()])
        with contextlib.ExitStack() as unread:
            for dispatch in [*sent.values()] * _UNREAD_RESENDS:
                connection = raw_http.post(scene.stack.url, scene.stack.token, dispatch.as_sent())
                unread.callback(connection.close)
                answer = unread.enter_context(connection.getresponse())  # which reads the headers alone
                require(answer.status == 200, f"a resend got {answer.status}")
            with scene.tally.during(Fault.UNREAD_RESENDS):
                _work_beside(scene, [pool.submit(_send_flood, run, dispatch, size) for run, dispatch in sent.items()])


def _send_flood(run: CheckedRun, dispatch: Dispatch, size: int) -> None:
    result, printed = expect(run.send(dispatch), "ok"), flood.printed(size)
    require(result.stdout_bytes == printed == result.stderr_bytes, f"{result.op_id} has other bytes than it printed")


def large_run(scene: Scene, file_count: int) -> None:
    """Many threads write and read at once, in a run of many files."""
    source = f"for n in range({file_count}): open(str(n), 'w').close()"
    with scene.open_run(HOSTILE_ORG, scene.versions[-1], "large run") as run, ThreadPoolExecutor(_THREADS) as pool:
        made = expect(run.send(run.program(["python3", "-Sc", source], limits={"timeoutMs": 300_000})), "ok")
        require(len(made.outputs) == file_count, f"{made.op_id} kept {len(made.outputs)} files")

        def work(path: str) -> None:
            expect(run.write(path, os.urandom(100)), "ok")
            expect(run.read_by_program(path), "ok")

        with scene.tally.during(Fault.BUSY_LARGE_RUN):
            _work_beside(scene, [pool.submit(work, f"thread/{number}") for number in range(_THREADS)])


@contextlib.contextmanager
def _hostile_runs(scene: Scene, what: str) -> Iterator[list[CheckedRun]]:
    with contextlib.ExitStack() as closing:
        yield [closing.enter_context(scene.open_run(HOSTILE_ORG, version, what)) for version in scene.versions]


def _work_beside(scene: Scene, jobs: Sequence[Future[None]]) -> None:
    """Until the jobs are done, another org runs a program that is a little too slow for its deadline."""

    def work(version: int) -> None:
        with scene.open_run("org-0", version, "beside the hostile org") as run:
            while True:
                expect(run.send(run.program(LATE.command, limits=dict(LATE.limits))), LATE.ending)
                if all(job.done() for job in jobs):
                    return

    scene.in_each_version(work)
    for job in jobs:
        job.result()
