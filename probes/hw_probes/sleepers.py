"""Many sleeping operations at once, and how quickly /health answers meanwhile."""

import contextlib
import http.client
import json
import secrets
import select
import time
from dataclasses import dataclass
from pathlib import Path

from hw_client.stack import DevelopmentStack
from hw_spec.result import Result
from hw_spec.service import CANCEL_ROUTE, HEALTH_ROUTE, OPS_ROUTE

_START_SECONDS = 120
_PAUSE_SECONDS = 0.01


@dataclass(frozen=True)
class Measurement:
    #: How many of the programs the kernel listed at one moment.
    at_once: int
    start_seconds: float
    #: Each answer's time, from the first dispatch until all were running, and after that.
    health_ms_starting: list[float]
    health_ms_running: list[float]
    #: The result's `status`, or the HTTP status where there was no result.
    endings: list[str]


def _sleeping(mark: str) -> int:
    found = 0
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found += path.read_bytes() == f"sleep\0{mark}\0".encode()
    return found


def measure(stack: DevelopmentStack, count: int = 256, hold_seconds: float = 2) -> Measurement:
    """Sends all the dispatches of one org in a burst. One thread does everything, so that it times only the stack."""
    stack.connect().close()
    mark, headers = f"600.{secrets.randbelow(10**9)}", {"Authorization": f"Bearer {stack.token}"}
    everyone = [{"orgId": "sleepers", "runId": f"run-{mark}-{n}", "opId": "op"} for n in range(count)]
    rest = {"schemaVersion": 1, "op": "exec_argv", "args": {"argv": ["sleep", mark]}, "limits": {"timeoutMs": 600_000}}
    with contextlib.ExitStack() as connections:

        def send(route: str, body: object = None) -> http.client.HTTPConnection:
            connection = http.client.HTTPConnection(stack.url.removeprefix("http://"), timeout=_START_SECONDS)
            connections.callback(connection.close)
            connection.request("POST" if body else "GET", route, json.dumps(body) if body else None, headers)
            return connection

        def health_ms() -> float:
            """On a new connection, as a load balancer asks."""
            time.sleep(_PAUSE_SECONDS)
            asked = time.perf_counter()
            with contextlib.closing(send(HEALTH_ROUTE)) as connection:
                if not json.load(connection.getresponse())["ready"]:
                    raise OSError("the worker said that it is not ready")
            return (time.perf_counter() - asked) * 1000

        began, answered = time.monotonic(), select.poll()
        sleepers = [send(OPS_ROUTE, ids | rest) for ids in everyone]
        for sleeper in sleepers:
            answered.register(sleeper.sock, select.POLLIN)
        starting: list[float] = []
        while _sleeping(mark) < count and not answered.poll(0) and time.monotonic() - began < _START_SECONDS:
            starting += [health_ms() for _ in range(5)]
        started, running = time.monotonic(), [health_ms()]
        while time.monotonic() - started < hold_seconds:
            running.append(health_ms())
        at_once = _sleeping(mark)
        for ids in everyone:
            with contextlib.closing(send(CANCEL_ROUTE, ids)) as connection:
                connection.getresponse().read()
        answers = [sleeper.getresponse() for sleeper in sleepers]
        endings = [Result.from_json(one.read()).status if one.status == 200 else str(one.status) for one in answers]
    return Measurement(at_once, started - began, starting, running, endings)
