"""`hw-supervisor status`: what is running, and what it holds."""

import socket
import time
from typing import Any

from hw_spec.errors import refuse
from hw_spec.service import Verb
from hw_spec.text import inert
from hw_spec.wire import load_json
from hw_supervisor.daemon.connection import Connection
from hw_supervisor.daemon.supervisor import Supervisor
from hw_supervisor.operation.values import Request

_COLUMNS = (
    *("orgId", "runId", "opId", "op", "state", "ageMs", "calls"),
    *("pid", "uid", "memoryMaxBytes", "lease", "cgroup", "slot"),
)
#: The state of an operation that has ended this phase, latest first.
_STATES = (("run", "ending"), ("bind", "running"), ("queue", "starting"))


def describe(supervisor: Supervisor) -> dict[str, Any]:
    parts, capacity = supervisor.parts, supervisor.scheduler.capacity
    return {
        "statusVersion": 1,
        **supervisor.health().to_wire(),
        "operationManifestHash": parts.current.catalog.checked.loaded.hash,
        "running": capacity.running,
        "sessions": supervisor.count_sessions(),
        "queued": capacity.queued,
        "waitingSandboxes": supervisor.scheduler.pool.waiting,
        "memoryPromisedBytes": capacity.promised_bytes,
        "storesBytes": parts.stores.budget.used_bytes,
        "operations": [_row(request) for request in supervisor.registry.in_flight()],
    }


def _row(request: Request) -> dict[str, Any]:
    key, control = request.dispatch.key, request.control
    row: dict[str, Any] = dict.fromkeys(_COLUMNS)
    return row | {
        "orgId": key.org,
        "runId": key.run,
        "opId": key.op,
        "op": request.dispatch.op,
        "state": next((state for phase, state in _STATES if phase in control.phases), "waiting"),
        "ageMs": round((time.monotonic() - request.received_at) * 1000),
        **control.holds,
    }


def ask(path: str) -> dict[str, Any]:
    with socket.socket(socket.AF_UNIX) as peer:
        try:
            peer.settimeout(10)
            peer.connect(path)
            connection = Connection(peer)
            connection.send(Verb.STATUS, b"")
            answer: dict[str, Any] = load_json(connection.receive()[1])
        except OSError as error:
            advice = "run this as root" if isinstance(error, PermissionError) else "is the supervisor running?"
            raise refuse("socket", f"no answer on {path} ({error.strerror or 'closed'}); {advice}") from None
    return answer


def as_text(status: dict[str, Any]) -> str:
    lines = [
        f"{status['mode']} mode, {'ready' if status['ready'] else 'not ready'}, cutover {status['cutover']}"
        + (f" ({', '.join(status['blockers'])})" if status["blockers"] else ""),
        "{running} running, {queued} queued, {waitingSandboxes} sandboxes waiting, {cleanupsPending} cleanups pending\n"
        "{memoryPromisedBytes} bytes of memory promised, {storesBytes} bytes stored, {sessions} sessions open".format(
            **{"sessions": 0} | status
        ),
    ]
    if status["operations"]:
        table = [_COLUMNS, *([str(row.get(c) or "-") for c in _COLUMNS] for row in status["operations"])]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]
    return inert("\n".join(lines))
