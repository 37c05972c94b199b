"""`hw-supervisor status`: what is running, and what it holds."""

import socket
import time
from typing import Any, Protocol

from hw_spec.errors import refuse
from hw_spec.service import Health, Verb
from hw_spec.text import inert
from hw_spec.wire import load_json
from hw_supervisor.line import Line
from hw_supervisor.operation import Services
from hw_supervisor.record import Record

_COLUMNS = ("orgId", "runId", "opId", "op", "state", "ageMs", "pid", "uid", "memoryMaxBytes", "lease", "cgroup", "slot")


class Observed(Protocol):
    def health(self) -> Health: ...


def describe(services: Services, health: Health, records: list[Record]) -> dict[str, Any]:
    parts, capacity = services.parts, services.capacity
    return {
        "statusVersion": 1,
        **health.to_wire(),
        "operationManifestHash": parts.catalog.loaded.hash,
        "running": capacity.running,
        "queued": capacity.queued,
        "waitingSandboxes": services.pool.waiting,
        "memoryPromisedBytes": capacity.promised_bytes,
        "storesBytes": parts.stores.budget.used_bytes,
        "operations": [_row(record) for record in records],
    }


def _row(record: Record) -> dict[str, Any]:
    key, passed = record.dispatch.key, {step for step, _ in record.steps}
    states = (("run", "ending"), ("bind", "running"), ("queue", "starting"))
    row: dict[str, Any] = dict.fromkeys(_COLUMNS)
    return row | {
        "orgId": key.org,
        "runId": key.run,
        "opId": key.op,
        "op": record.dispatch.op,
        "state": next((state for step, state in states if step in passed), "waiting"),
        "ageMs": round((time.monotonic() - record.started) * 1000),
        "memoryMaxBytes": record.limits and record.limits.memory_max_bytes,
        "lease": record.proxy and record.proxy.cidr,
        **record.holds(),
    }


def ask(path: str) -> dict[str, Any]:
    with socket.socket(socket.AF_UNIX) as peer:
        try:
            peer.settimeout(10)
            peer.connect(path)
            line = Line(peer)
            line.send(Verb.STATUS, b"")
            answer: dict[str, Any] = load_json(line.receive()[1])
        except OSError as error:
            advice = "run this as root" if isinstance(error, PermissionError) else "is the supervisor running?"
            raise refuse("socket", f"no answer on {path} ({error.strerror or 'closed'}); {advice}") from None
    return answer


def as_text(status: dict[str, Any]) -> str:
    lines = [
        f"{status['mode']} mode, {'ready' if status['ready'] else 'not ready'}, cutover {status['cutover']}"
        + (f" ({', '.join(status['blockers'])})" if status["blockers"] else ""),
        "{running} running, {queued} queued, {waitingSandboxes} sandboxes waiting, {cleanupsPending} cleanups pending\n"
        "{memoryPromisedBytes} bytes of memory promised, {storesBytes} bytes stored".format(**status),
    ]
    if status["operations"]:
        table = [_COLUMNS, *([str(row[c] or "-") for c in _COLUMNS] for row in status["operations"])]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]
    return inert("\n".join(lines))
