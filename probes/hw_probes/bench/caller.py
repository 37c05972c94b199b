"""Ours, as an API meets it: timed at the HTTP client, from the request to the signed result with cleanup done."""

import contextlib
import http.client
import json
import secrets
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hw_client.client import Client
from hw_client.stack import DevelopmentStack
from hw_spec.service import METRICS_ROUTE, OPS_ROUTE

LEDGER = ", with a ledger"


@contextlib.contextmanager
def clients(url: str, token: str) -> Iterator[dict[str, Client]]:
    """A verifying client without a ledger and one with an SQLite ledger, by what to add to a contender's name."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Client.for_development(url, token) as plain,
        Client.for_development(url, token, ledger=Path(folder, "ledger")) as recording,
    ):
        yield {"": plain, LEDGER: recording}


class Caller:
    """One connection that is kept alive, and one run, unless `fresh` starts a new run for each operation."""

    def __init__(self, url: str, token: str, fresh: bool = False, org_id: str = "bench") -> None:
        self.client = Client.for_development(url, token)
        self.org_id, self.run_id = org_id, secrets.token_hex(8)
        self.last: dict[str, Any] = {}
        self._fresh = fresh
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self._connection = http.client.HTTPConnection(url.removeprefix("http://"))

    @classmethod
    def of(cls, stack: DevelopmentStack, fresh: bool = False, org_id: str = "bench") -> "Caller":
        stack.connect()
        return cls(stack.url, stack.token, fresh, org_id)

    def dispatch(self, *argv: str, **fields: Any) -> dict[str, Any]:
        ids = {"orgId": self.org_id, "runId": secrets.token_hex(8) if self._fresh else self.run_id}
        own = {"schemaVersion": 1, **ids, "opId": secrets.token_hex(8), "nonce": secrets.token_hex(16)}
        return own | {"op": "exec_argv", "args": {"argv": argv or ["true"]}} | fields

    def __call__(self, *argv: str, **fields: Any) -> float:
        body = json.dumps(self.dispatch(*argv, **fields)).encode()
        start = time.perf_counter()
        self._connection.request("POST", OPS_ROUTE, body, self._headers)
        answer = self._connection.getresponse().read()
        seconds = time.perf_counter() - start
        self.last = json.loads(answer)
        if self.last["status"] != "ok":
            raise RuntimeError(f"the operation failed: {self.last}")
        return seconds

    def reconnect(self) -> None:
        """Call this after a long pause, in which the worker may have closed the idle connection."""
        self._connection.close()
        self._connection.connect()

    def fill(self, count: int, **fields: Any) -> "Caller":
        self("python3", "-c", f"for n in range({count}): open(str(n), 'w').write('x' * 100)", **fields)
        return self

    def metrics(self) -> dict[str, float]:
        self._connection.request("GET", METRICS_ROUTE)
        rows = [line.rpartition(" ") for line in self._connection.getresponse().read().decode().splitlines()]
        return {name: float(value) for name, _, value in rows if not name.startswith("#")}


def require_all_ok(metrics: dict[str, float]) -> None:
    """A hostile org does not look at its results, so this asks whether its load was real."""
    for series, count in metrics.items():
        if series.startswith("hw_operations_total") and 'status="ok"' not in series and count:
            raise RuntimeError(f"some operations failed: {series} is {count:.0f}")


def memory_mib(pid: int, kind: str = "Rss") -> float:
    rows = dict(line.split(":") for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:])
    return int(rows[kind].split()[0]) / 1024


def daemons_mib(stack: DevelopmentStack) -> float:
    return sum(memory_mib(process.pid) for process in stack.processes.values())
