"""The loads of a hostile org. They run in a process of their own, and never parse an answer."""

import contextlib
import http.client
import itertools
import json
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from hw_probes import raw_http
from hw_spec.limits import MIB

ORG = "hostile"
TRUE = {"op": "exec_argv", "args": {"argv": ["true"]}}
WRITE = {"op": "artifact_write", "args": {"path": "written", "contentBase64": "eA=="}}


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


def _accepted(answer: http.client.HTTPResponse) -> http.client.HTTPResponse:
    if answer.status != 200:
        raise RuntimeError(f"the hostile org got {answer.status}: {answer.read(500)!r}")
    return answer
