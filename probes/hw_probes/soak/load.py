"""The callers of the soak: what each sends, and what it demands of the answer."""

import contextlib
import functools
import http.client
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from hw_client import OperationFailed
from hw_probes import raw_http
from hw_probes.soak.checked_run import PATIENCE_SECONDS, CheckedRun, expect, require
from hw_probes.soak.lasting import CheckedFolder
from hw_probes.soak.programs import PROGRAMS, SLEEP, Need, Program
from hw_probes.soak.scene import Scene
from hw_probes.soak.tally import Fault
from hw_probes.soak.truth import ending_of
from hw_probes.soak.witness import Sighting
from hw_spec.config import SupervisorConfig
from hw_spec.dispatch import Dispatch
from hw_spec.limits import KIB, MIB
from hw_spec.result import Result

#: What a fault may turn any ending into. No other fault may change an ending at all.
_EXCUSED = {
    # The supervisor's death cuts an operation short, and the worker's is a hang-up.
    Fault.KILL: {"interrupted", "cancelled"},
    # A result that cannot be recorded is withheld, so the resend finds only that the dispatch was taken.
    Fault.FULL_DISK: {"host_disk_full", "interrupted"},
}
#: A program writes straight to the host's disk there, and a session's calls are denied while that is full.
_EXCUSED_IN_A_FOLDER = _EXCUSED | {Fault.FULL_DISK: _EXCUSED[Fault.FULL_DISK] | {"exit_nonzero", "artifact_failed"}}
_HANGUP_GRACE_SECONDS = SupervisorConfig().hangup_grace_ms / 1000
_STEPS_PER_RUN, _STEPS_PER_FOLDER = 24, 480
#: So many callers wait for one operation.
_CROWD = 32


class Caller:
    """One thread of an API, which works through one run after another."""

    def __init__(self, scene: Scene, org_id: str, needs_met: set[Need], seed: int) -> None:
        self._scene, self._client, self._tally, self._org_id = scene, scene.client, scene.tally, org_id
        self._chance = random.Random(seed)
        self._open: CheckedRun | None = None
        self._open_folder: CheckedFolder | None = None
        self._steps, self._began = 0, 0.0
        self.kinds: dict[str, tuple[int, Callable[[], None]]] = {
            name: (program.weight, functools.partial(self._program, program))
            for name, program in PROGRAMS.items()
            if program.need in {None, *needs_met}
        }
        self.kinds |= {
            "write and read": (40, self._write_and_read),
            "upload and download": (15, self._upload_and_download),
            "look at an older file": (30, self._look_back),
            "live output": (20, self._live),
            "sent twice at once": (20, self._twice),
            "sent again later": (20, self._resend),
            "cancel": (15, functools.partial(self._cancel, wait=True)),
            "early cancel": (10, functools.partial(self._cancel, wait=False)),
            "hang-up": (5, self._hang_up),
            "hang-up and return": (8, self._hang_up_and_return),
            "crowd": (1, self._crowd),
        }
        if 2 in scene.versions:
            self.kinds |= {
                "lasting write": (25, lambda: self._folder.put()),
                "lasting program": (40, lambda: self._folder.put_by_program()),
                "lasting removal": (10, lambda: self._folder.remove()),
                "lasting list": (20, lambda: self._folder.look()),
                "session": (15, lambda: self._folder.in_a_session()),
            }
            if site := scene.site:
                self.kinds["credential"] = (10, lambda: site.visit(self._run, org_id))

    @property
    def _run(self) -> CheckedRun:
        if self._open is None:
            self._open = CheckedRun(self._client, self._tally, self._org_id, self._scene.versions)
        return self._open

    @property
    def _folder(self) -> CheckedFolder:
        if self._open_folder is None:
            self._open_folder = CheckedFolder(self._client, self._tally, self._org_id, self._chance)
        return self._open_folder

    def step(self, kind: str | None = None) -> None:
        kind = kind or self._chance.choices(list(self.kinds), [weight for weight, _ in self.kinds.values()])[0]
        self._tally.count(kind)
        self._attempt(kind, self.kinds[kind][1])
        self._steps += 1
        if self._steps % _STEPS_PER_FOLDER == 0:
            self.close_runs()
        elif self._steps % _STEPS_PER_RUN == 0:
            self._close_run()

    def _attempt(self, kind: str, work: Callable[[], None]) -> None:
        self._began = time.monotonic()
        with self._scene.noting("endings", kind):
            try:
                work()
            except OperationFailed as failure:
                excused = _EXCUSED_IN_A_FOLDER if kind.startswith(("lasting", "session")) else _EXCUSED
                if not any(ending_of(failure.result) in excused[fault] for fault in self._disturbances()):
                    raise

    def close_runs(self) -> None:
        """A lasting folder gets a last look first."""
        folder, self._open_folder = self._open_folder, None
        if folder:
            self._attempt("lasting list", folder.look)
            self._close(folder)
        self._close_run()

    def _close_run(self) -> None:
        run, self._open = self._open, None
        self._close(run)

    def _close(self, run: CheckedRun | None) -> None:
        """Only a kill may make this fail, and the run is then closed again."""
        was_cut_short = False
        with self._scene.noting("closing", "an ordinary run"):
            while run:
                self._tally.count("close")
                self._began = time.monotonic()
                try:
                    run.close()
                    return
                except OperationFailed as failure:
                    if was_cut_short and ending_of(failure.result) == "run_store_lost":
                        return
                    if Fault.KILL not in self._disturbances() or ending_of(failure.result) not in _EXCUSED[Fault.KILL]:
                        raise
                    was_cut_short = True

    def _disturbances(self) -> set[Fault]:
        """The faults since this step began that may change an ending."""
        return self._tally.faults_since(self._began) & _EXCUSED.keys()

    def _wait_until(self, dispatch: Dispatch, has_happened: Callable[[Sighting], int]) -> None:
        """After a kill, or on a full disk, it may never happen."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not has_happened(self._run.seen(dispatch)) and not self._disturbances():
            require(time.monotonic() < deadline, f"the witness waited in vain for {dispatch.op_id}")
            time.sleep(0.01)

    def _program(self, program: Program) -> None:
        network = "proxy-only" if program.need == "proxy" else "off"
        result = self._run.send(self._run.program(program.command, limits=dict(program.limits), network=network))
        found_no_room = program.writes and Fault.FULL_DISK in self._disturbances()
        if not (found_no_room and ending_of(result) in {"ok", "exit_nonzero"}):
            expect(result, program.ending, says=program.says)

    def _write_and_read(self) -> None:
        path, content = f"in/{self._chance.randrange(4)}", self._chance.randbytes(self._chance.randrange(64 * KIB))
        expect(self._run.write(path, content), "ok")
        expect(self._run.read(path), "ok")

    def _upload_and_download(self) -> None:
        expect(self._run.upload("large", self._chance.randbytes(MIB + self._chance.randrange(1, MIB))), "ok")
        expect(self._run.download("large"), "ok")

    def _look_back(self) -> None:
        """The file may have been written before a fault, and overwritten in vain during one."""
        run = self._run
        if not run.certain_paths:
            expect(run.write("in/0", self._chance.randbytes(KIB)), "ok")
        look = self._chance.choice([run.read, run.download, run.list_file, run.read_by_program])
        expect(look(self._chance.choice(sorted(run.certain_paths))), "ok")

    def _live(self) -> None:
        pieces: list[bytes] = []
        text = self._chance.randbytes(20 * KIB).hex()
        result = self._run.send(self._run.program("cat", text.encode()), lambda piece: pieces.append(piece.data))
        expect(result, "ok", says=text)
        require(b"".join(pieces) == text.encode(), "the live output was wrong")

    def _twice(self) -> None:
        dispatch = self._run.program("cat /proc/sys/kernel/random/uuid")
        with ThreadPoolExecutor(2) as pool:
            for result in pool.map(self._run.send, [dispatch] * 2):
                expect(result, "ok")

    def _resend(self) -> None:
        """The tally holds the answer against the first one."""
        if settled := self._run.settled():
            self._run.send(self._chance.choice(settled))

    def _cancel(self, wait: bool) -> None:
        dispatch = self._run.program(SLEEP)
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(self._run.send, dispatch)
            if wait:
                self._wait_until(dispatch, lambda seen: seen.starts)
            self._client.cancel(*dispatch.key)
        expect(running.result(), "cancelled")

    def _post(self, dispatch: Dispatch) -> contextlib.closing[http.client.HTTPConnection]:
        self._tally.count_copy(dispatch)
        return contextlib.closing(raw_http.post(self._client.url, self._client.token, dispatch.as_sent()))

    def _send_and_hang_up(self, dispatch: Dispatch) -> None:
        with self._post(dispatch):
            self._wait_until(dispatch, lambda seen: seen.starts)

    def _crowd(self) -> None:
        dispatch = self._run.program(SLEEP)
        with contextlib.ExitStack() as stack:
            crowd = [stack.enter_context(self._post(dispatch)) for _ in range(_CROWD)]
            self._wait_until(dispatch, lambda seen: seen.starts)
            self._client.cancel(*dispatch.key)
            result = expect(self._run.send(dispatch), "cancelled")
            for connection in crowd:
                answer = b""
                with contextlib.suppress(OSError, http.client.HTTPException):
                    answer = connection.getresponse().read()
                require(bool(self._disturbances()) or Result.from_json(answer) == result, "a crowd got several results")

    def _hang_up(self) -> None:
        self._send_and_hang_up(dispatch := self._run.program(SLEEP))
        self._wait_until(dispatch, lambda seen: seen.ends)
        if self._disturbances():
            self._client.cancel(*dispatch.key)
        expect(self._run.send(dispatch), "cancelled")

    def _hang_up_and_return(self) -> None:
        self._send_and_hang_up(dispatch := self._run.program("sleep 0.1"))
        hung_up = time.monotonic()
        result = self._run.send(dispatch)
        # With a daemon stopped, the return may truly come after the grace.
        expect(result, "ok", *["cancelled"] * (time.monotonic() - hung_up > _HANGUP_GRACE_SECONDS))
