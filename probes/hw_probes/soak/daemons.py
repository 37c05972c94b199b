"""Kills and stops the stack's daemons, with programs in flight whose true ending is known."""

import contextlib
import signal
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from hw_client.stack import DevelopmentStack
from hw_probes.soak import damage
from hw_probes.soak.checked_run import PATIENCE_SECONDS, CheckedRun, expect, require
from hw_probes.soak.scene import Scene
from hw_probes.soak.tally import Fault
from hw_spec.dispatch import Dispatch

_ORG = "org-0"
_STOPS = {"supervisor": Fault.STOPPED_SUPERVISOR, "worker": Fault.STOPPED_WORKER}
_TIMEOUT_SECONDS = 1.5
#: A program that is still alive so long after its deadline was not stopped by it.
_OVERRUN_SECONDS = 3
_STOP_ATTEMPTS = 5


def kill(scene: Scene, victims: tuple[str, ...]) -> None:
    """Kills these daemons and starts them again. Results from before must still be there afterwards."""
    with contextlib.ExitStack() as afterwards, ThreadPoolExecutor() as pool:
        runs = [afterwards.enter_context(scene.open_run(_ORG, version, "kill")) for version in scene.versions]
        closed = [scene.new_run(_ORG, version) for version in scene.versions]
        for run in (*runs, *closed):
            expect(run.write("kept", b"before the kill"), "ok")
        for run in closed:
            run.close()
        with scene.tally.witness.holding() as held:
            running = {run: run.program(f"{held} true") for run in runs}
            answers = [pool.submit(run.send, dispatch) for run, dispatch in running.items()]
            for run, dispatch in running.items():
                run.wait_for_start(dispatch)
            spoil = afterwards.enter_context(damage.indexes(scene, "supervisor" in victims))
            with scene.tally.during(Fault.KILL):
                for name in victims:
                    with scene.stack.processes[name] as process:
                        process.kill()
                spoil()
                _start(scene.stack, victims)
        for answer in answers:
            expect(answer.result(), "ok", "interrupted", "cancelled")
        for run in (*runs, *closed):
            run.send_all_again()
        for run in runs:
            expect(run.read("kept"), "ok")


def _start(stack: DevelopmentStack, names: tuple[str, ...]) -> None:
    for name in names:
        if name == "worker":
            with socket.create_server(("127.0.0.1", urlsplit(stack.url).port), backlog=1024) as listener:
                stack.start(name, listener.fileno())
        else:
            stack.start(name)
    stack.connect().close()


def stop(scene: Scene, daemon: str) -> None:
    """Keeps a daemon stopped across the deadlines of two programs: one that ends in time, and one that does not."""
    with contextlib.ExitStack() as closing:
        runs = [closing.enter_context(scene.open_run(_ORG, version, _STOPS[daemon])) for version in scene.versions]
        # On a busy host, one program's deadline can pass before the last one has started.
        if not any(_stop_across_deadlines(scene, daemon, runs) for _ in range(_STOP_ATTEMPTS)):
            scene.tally.findings.append(f"unmet: the {daemon} was never stopped while all the programs ran")


def _stop_across_deadlines(scene: Scene, daemon: str, runs: list[CheckedRun]) -> bool:
    """Returns whether all the programs were still running when the daemon had stopped."""
    limits = {"timeoutMs": int(_TIMEOUT_SECONDS * 1000)}
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as late_hold, contextlib.ExitStack() as punctual_hold:
        late, punctual = (hold.enter_context(scene.tally.witness.holding()) for hold in (late_hold, punctual_hold))
        programs = [(run, run.program(f"{held} true", limits=limits)) for held in (late, punctual) for run in runs]
        answers = [pool.submit(run.send, dispatch) for run, dispatch in programs]
        for run, dispatch in programs:
            run.wait_for_start(dispatch)
        with _stopped(scene.stack, daemon), scene.tally.during(_STOPS[daemon]):
            were_running = all(run.seen(dispatch).is_running for run, dispatch in programs)
            punctual_hold.close()
            if not _all_end(programs, _TIMEOUT_SECONDS + _OVERRUN_SECONDS):
                finding = f"deadline: with the {daemon} stopped, a program outlived its own by {_OVERRUN_SECONDS} s"
                scene.tally.findings.append(finding)
            late_hold.close()
            _all_end(programs, 1)
            time.sleep(0.1)  # so that each sandbox has ended too before the daemon looks again
    # Which of the two is true for each is the tally's to say, from what the witness saw.
    for answer in answers:
        expect(answer.result(), "ok", "timeout")
    return were_running


def _all_end(programs: list[tuple[CheckedRun, Dispatch]], seconds: float) -> bool:
    """Waits for at most that long."""
    deadline = time.monotonic() + seconds
    while any(run.seen(dispatch).is_running for run, dispatch in programs):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


@contextlib.contextmanager
def _stopped(stack: DevelopmentStack, daemon: str) -> Iterator[None]:
    process, deadline = stack.processes[daemon], time.monotonic() + PATIENCE_SECONDS
    process.send_signal(signal.SIGSTOP)
    try:
        while "\nState:\tT" not in Path(f"/proc/{process.pid}/status").read_text():
            require(time.monotonic() < deadline, f"the {daemon} did not stop")
            time.sleep(0.005)
        yield
    finally:
        process.send_signal(signal.SIGCONT)
