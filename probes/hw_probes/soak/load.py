"""The callers of the soak: what each sends, and what it demands of the answer."""

import contextlib
import functools
import http.client
import io
import os
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hw_client.client import Client
from hw_client.run import OperationFailed, Run
from hw_probes.soak.programs import PROGRAMS, SLEEP, Need, Program
from hw_probes.soak.witness import Witness
from hw_spec.dispatch import Dispatch, encode_base64
from hw_spec.limits import KIB, MIB
from hw_spec.result import Result
from hw_spec.service import OPS_ROUTE

RUNTIME = "soak"

#: What a kill may turn any ending into: the supervisor's cuts an operation short, and the worker's is a hang-up.
_AFTER_A_KILL = frozenset({"interrupted", "cancelled"})
_OPERATIONS_PER_RUN = 24
#: So many callers wait for one operation.
_CROWD = 32


class Tally:
    """What all the callers share."""

    def __init__(self, witness: Witness) -> None:
        self.witness = witness
        #: Odd while a daemon is down, and higher after each kill.
        self.era = 0
        #: Every opId that was sent, and the ending that its caller saw, if it looked.
        self.sent: dict[str, str | None] = {}
        self.kinds: Counter[str] = Counter()
        self.faults: list[str] = []
        self.mutex = threading.Lock()


class _CountedRun(Run):
    tally: Tally

    def prepare(self, op: str, args: dict[str, Any], /, **fields: Any) -> Dispatch:
        dispatch = super().prepare(op, args, **fields)
        self.tally.sent[dispatch.op_id] = None
        return dispatch


class Caller:
    """One thread of an API, which works through one run after another."""

    def __init__(self, client: Client, org_id: str, tally: Tally, needs_met: set[Need], seed: int) -> None:
        self._client, self._org_id, self._tally = client, org_id, tally
        self._chance = random.Random(seed)
        self._open: _CountedRun | None = None
        self._steps = self._era = 0
        self.kinds: dict[str, tuple[int, Callable[[], None]]] = {
            name: (program.weight, functools.partial(self._program, program))
            for name, program in PROGRAMS.items()
            if program.need in {None, *needs_met}
        }
        self.kinds |= {
            "write and read": (40, self._write_and_read),
            "upload and download": (15, self._upload_and_download),
            "list": (20, self._list),
            "live output": (20, self._live),
            "sent twice at once": (20, self._twice),
            "cancel": (15, functools.partial(self._cancel, wait=True)),
            "early cancel": (10, functools.partial(self._cancel, wait=False)),
            "hang-up": (5, self._hang_up),
            "hang-up and return": (8, self._hang_up_and_return),
            "crowd": (1, self._crowd),
        }

    @property
    def _run(self) -> Run:
        if self._open is None:
            self._open = _CountedRun(self._client, self._org_id)
            self._open.tally = self._tally
        return self._open

    def step(self, kind: str | None = None) -> None:
        kind = kind or self._chance.choices(list(self.kinds), [weight for weight, _ in self.kinds.values()])[0]
        self._attempt(kind, self.kinds[kind][1])
        self._steps += 1
        if self._steps % _OPERATIONS_PER_RUN == 0:
            self.close_run()

    def close_run(self) -> None:
        while self._open and not self._attempt("close", self._open.close) and self._disturbed:
            pass
        self._open = None

    def _attempt(self, kind: str, action: Callable[[], None]) -> bool:
        self._era = self._tally.era
        with self._tally.mutex:
            self._tally.kinds[kind] += 1
        try:
            action()
        except OperationFailed as failure:
            if not (self._disturbed and failure.result.reason in _AFTER_A_KILL):
                self._tally.faults.append(f"endings: {kind}: {failure.result.op_id} ended {failure}")
        except Exception as error:
            self._tally.faults.append(f"endings: {kind}: {error!r}")
        else:
            return True
        return False

    @property
    def _disturbed(self) -> bool:
        return self._era % 2 == 1 or self._tally.era != self._era

    def _prepare(self, command: str, stdin: bytes = b"", **fields: Any) -> Dispatch:
        op_id = f"watched-{os.urandom(8).hex()}"
        args = {"argv": self._tally.witness.watched(op_id, command.split()), "stdinBase64": encode_base64(stdin)}
        return self._run.prepare("exec_argv", args, opId=op_id, runtime=RUNTIME, **fields)

    def _expect(self, result: Result, *endings: str, says: str = "") -> None:
        self._tally.sent[result.op_id] = ending = result.reason or "ok"
        if ending not in endings:
            raise OperationFailed(result)
        _require(says in result.stdout, f"{result.op_id} did not say {says!r}")

    def _await(self, counts: str, dispatch: Dispatch) -> None:
        """Until the program has started, or ended. After a kill it may never."""
        deadline = time.monotonic() + 60
        while not getattr(self._tally.witness.look(), counts)[dispatch.op_id] and not self._disturbed:
            _require(time.monotonic() < deadline, f"{dispatch.op_id} is not among the witness's {counts}")
            time.sleep(0.01)

    def _program(self, program: Program) -> None:
        network = "proxy-only" if program.need == "proxy" else "off"
        dispatch = self._prepare(program.command, limits=dict(program.limits), network=network)
        self._expect(self._run.send(dispatch), program.ending, says=program.says)

    def _write_and_read(self) -> None:
        path, content = f"in/{self._chance.randrange(4)}", self._chance.randbytes(self._chance.randrange(64 * KIB))
        self._run.write(path, content)
        _require(self._run.read(path) == content, "a file came back changed")

    def _upload_and_download(self) -> None:
        content = self._chance.randbytes(MIB + self._chance.randrange(1, MIB))
        self._run.upload("large", io.BytesIO(content))
        _require(self._run.read("large") == content, "a large file came back changed")

    def _list(self) -> None:
        self._run.write("listed/one", b"1")
        _require([file.path for file in self._run.list("listed/")] == ["listed/one"], "a listing was wrong")

    def _live(self) -> None:
        pieces: list[bytes] = []
        text = self._chance.randbytes(20 * KIB).hex().encode()
        result = self._run.send(self._prepare("cat", text), lambda piece: pieces.append(piece.data))
        self._expect(result, "ok")
        _require(b"".join(pieces) == text, "the live output was wrong")

    def _twice(self) -> None:
        dispatch = self._prepare("cat /proc/sys/kernel/random/uuid")
        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(self._run.send, [dispatch] * 2)
        self._expect(first, "ok")
        _require(first == second, f"{dispatch.op_id} has two results")

    def _cancel(self, wait: bool) -> None:
        dispatch = self._prepare(SLEEP)
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(self._run.send, dispatch)
            if wait:
                self._await("starts", dispatch)
            self._client.cancel(*dispatch.key)
        self._expect(running.result(), "cancelled")

    def _post(self, dispatch: Dispatch) -> http.client.HTTPConnection:
        """Past the client, which never hangs up."""
        connection = http.client.HTTPConnection(self._client.url.removeprefix("http://"))
        with contextlib.suppress(ConnectionError):
            connection.request("POST", OPS_ROUTE, dispatch.as_sent(), {"Authorization": f"Bearer {self._client.token}"})
        return connection

    def _send_and_hang_up(self, dispatch: Dispatch) -> None:
        with contextlib.closing(self._post(dispatch)):
            self._await("starts", dispatch)

    def _crowd(self) -> None:
        dispatch = self._prepare(SLEEP)
        with contextlib.ExitStack() as stack:
            crowd = [stack.enter_context(contextlib.closing(self._post(dispatch))) for _ in range(_CROWD)]
            self._await("starts", dispatch)
            self._client.cancel(*dispatch.key)
            self._expect(result := self._run.send(dispatch), "cancelled")
            for connection in crowd:
                answer = None
                with contextlib.suppress(OSError, http.client.HTTPException):
                    answer = connection.getresponse().read()
                _require(self._disturbed or Result.from_json(answer or b"") == result, "a crowd got several results")

    def _hang_up(self) -> None:
        self._send_and_hang_up(dispatch := self._prepare(SLEEP))
        self._await("ends", dispatch)
        if self._disturbed:
            self._client.cancel(*dispatch.key)
        self._expect(self._run.send(dispatch), "cancelled")

    def _hang_up_and_return(self) -> None:
        self._send_and_hang_up(dispatch := self._prepare("sleep 0.1"))
        self._expect(self._run.send(dispatch), "ok")


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)
