"""The loads of a hostile org. They run in a process of their own, and never parse an answer."""

import contextlib
import http.client
import itertools
import json
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Event
from typing import Any

from hw_probes import flood, raw_http
from hw_spec.limits import MIB

ORG = "hostile"
TRUE = {"op": "exec_argv", "args": {"argv": ["true"]}}
WRITE = {"op": "artifact_write", "args": {"path": "written", "contentBase64": "eA=="}}
_FORKS = "import os\nfor _ in range(200): os.waitpid(os.fork() or os._exit(0), 0)"
_WRITES = "import os\nfor n in range(64): file = open(str(n), 'wb', 0); file.write(bytes(1 << 17)); os.fsync(file)"
#: For each way to be a bad neighbour, how many callers keep at it, and what they run. None passes a limit.
_WORST: dict[str, tuple[int, list[str]]] = {
    "floods": (4, ["true"]),
    "prints": (1, flood.argv(flood.MAX_BYTES)),
    "forks": (1, ["python3", "-Sc", _FORKS]),
    "writes": (1, ["python3", "-Sc", _WRITES]),
}


def dispatch(run_id: str, fields: dict[str, Any], version: int = 1) -> bytes:
    ids = {"orgId": ORG, "runId": run_id, "opId": secrets.token_hex(8)}
    return json.dumps({"schemaVersion": version, **ids, **fields}).encode()


@dataclass(frozen=True)
class Hostile:
    url: str
    token: str

    def _answer(self, body: bytes, closing: contextlib.ExitStack) -> http.client.HTTPResponse:
        """Returns once the answer's headers have come."""
        connection = closing.enter_context(contextlib.closing(raw_http.post(self.url, self.token, body)))
        return _accepted(closing.enter_context(connection.getresponse()))

    def send(self, body: bytes) -> int:
        """Reads the answer, discards it, and returns its size."""
        with contextlib.ExitStack() as closing:
            answer, buffer = self._answer(body, closing), bytearray(MIB)
            return sum(iter(lambda: answer.readinto(buffer), 0))

    def send_at_once(self, bodies: Sequence[bytes], threads: int) -> list[int]:
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(self.send, bodies))

    def send_and_never_read(self, bodies: Sequence[bytes], seconds: float) -> None:
        """Sends them all at once, and hangs up `seconds` after the last answer has begun."""
        with contextlib.ExitStack() as closing, ThreadPoolExecutor(len(bodies)) as pool:
            list(pool.map(self._answer, bodies, itertools.repeat(closing)))
            time.sleep(seconds)

    def keep_busy(self, run_id: str, threads: int, seconds: float) -> int:
        """Each thread runs `true` and writes a file in turn, in that one run. Returns how many operations it sent."""
        deadline = time.monotonic() + seconds

        def work(number: int) -> int:
            count = 0
            while time.monotonic() < deadline:
                self.send(dispatch(run_id, (TRUE, WRITE)[(number + count) % 2]))
                count += 1
            return count

        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(work, range(threads)))

    def do_its_worst(self, under_way: Event, stop: Event) -> Counter[str]:
        """Sets `under_way` once each caller has had an answer. Returns how many operations of each kind it sent."""
        kinds = [kind for kind, (callers, _) in _WORST.items() for _ in range(callers)]
        counts = [0] * len(kinds)

        def work(number: int, kind: str) -> None:
            run_id = secrets.token_hex(8)
            fields = {"op": "exec_argv", "args": {"argv": _WORST[kind][1]}, "limits": {"timeoutMs": 300_000}}
            while not stop.is_set():
                self.send(dispatch(run_id, fields | {"runtime": "toolbox"}))
                counts[number] += 1
                if all(counts):
                    under_way.set()
            self.send(dispatch(run_id, {"op": "run_close", "args": {}}))

        with ThreadPoolExecutor(len(kinds)) as pool:
            list(pool.map(work, itertools.count(), kinds))
        return Counter(kind for kind, count in zip(kinds, counts, strict=True) for _ in range(count))


def _accepted(answer: http.client.HTTPResponse) -> http.client.HTTPResponse:
    if answer.status != 200:
        raise RuntimeError(f"the hostile org got {answer.status}: {answer.read(500)!r}")
    return answer
