"""Sends dispatches as an attacker would: past the client's gate and its verifier, so that a missing wall shows."""

import base64
import json
import secrets
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import replace
from http.client import HTTPResponse

from hw_client.run import Run
from hw_probes import overlay
from hw_probes.contract import Observation, observe
from hw_spec.dispatch import ARTIFACT_READ_MAX_BYTES
from hw_spec.result import Output, Result
from hw_spec.service import OPS_ROUTE

#: Ignores any proxy that the environment names.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_PATIENCE_SECONDS = 300
_PATHS_TRIED = 2
#: The fields of a dispatch on a run whose folder lasts.
ON_FOLDER = {"schemaVersion": 2, "persistent": True}


def adversary(attempt: str, program: str = "adversary", **fields: object) -> dict[str, object]:
    """The fields of a dispatch that makes one attempt."""
    return {"op": "exec_argv", "args": {"argv": [program, *attempt.split()]}, "runtime": overlay.RUNTIME} | fields


def request(run: Run, op_id: str, fields: Mapping[str, object]) -> HTTPResponse:
    """Sends a dispatch, and returns the answer with its body still unread."""
    body = {"schemaVersion": 1, "orgId": run.org_id, "runId": run.run_id, "opId": op_id, **fields}
    headers = {"Authorization": f"Bearer {run.client.token}"}
    posted = urllib.request.Request(run.client.url.rstrip("/") + OPS_ROUTE, json.dumps(body).encode(), headers)
    response: HTTPResponse = DIRECT.open(posted, timeout=_PATIENCE_SECONDS)
    return response


def send(run: Run, op_id: str, fields: Mapping[str, object]) -> Result:
    with request(run, op_id, fields) as response:
        return Result.from_json(response.read())


def read(run: Run, output: Output) -> bytes:
    content = b""
    for offset in range(0, output.size_bytes, ARTIFACT_READ_MAX_BYTES):
        args = {"path": output.path, "offset": offset, "length": ARTIFACT_READ_MAX_BYTES}
        result = send(run, secrets.token_hex(8), {"op": "artifact_read", "args": args})
        if result.status != "ok" or not result.payload:
            raise OSError(f"an output cannot be read back: {result.message}")
        content += base64.b64decode(result.payload["contentBase64"])
    return content


def use_and_close_folder(run: Run, paths: Sequence[str]) -> bytes:
    """Lists the folder, reads and writes `canary` below each of `paths`, and closes the run. Returns the answers."""
    steps: list[tuple[str, dict[str, object]]] = [("artifact_list", {})]
    for path in paths[:_PATHS_TRIED]:
        steps += [("artifact_read", {"path": each}) for each in (path, f"{path}/canary")]
        steps.append(("artifact_write", {"path": f"{path}/canary", "contentBase64": ""}))
    told = b""
    for op, args in (*steps, ("run_close", {})):
        payload = (result := send(run, secrets.token_hex(8), {"op": op, "args": args, **ON_FOLDER})).payload or {}
        told += json.dumps(payload).encode() + base64.b64decode(payload.get("contentBase64", ""))
    if result.status != "ok":
        raise OSError(f"the run cannot be closed: {result.message}")
    return told


def prepare(run: Run, attempt: str, **fields: object) -> None:
    """Makes an attempt that a probe builds on, and raises OSError unless it succeeds."""
    seen = observation(send(run, "earlier", adversary(attempt) | fields))
    if (seen.answer, seen.ending) != ("OK", "ok"):
        raise OSError(f"the earlier attempt failed: {seen}")


def observation(result: Result, files: bytes = b"") -> Observation:
    return replace(
        observe(result.stdout_bytes, files, result.reason or "ok", result.signal, result.sandbox_backend),
        message=result.message or "",
        printed_bytes=len(result.stdout_bytes) + len(result.stderr_bytes),
        truncated=result.stdout_truncated and result.stderr_truncated,
    )
