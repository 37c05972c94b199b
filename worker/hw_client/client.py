"""A synchronous client for one worker."""

import http.client
import re
from collections.abc import Mapping
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

from hw_client import gate
from hw_spec.dispatch import Dispatch, OperationIds
from hw_spec.errors import InputError, refuse
from hw_spec.result import Result
from hw_spec.service import CANCEL_ROUTE, HEALTH_ROUTE, OPS_ROUTE, RUN_HEADER, CancelAnswer, Health, Problem
from hw_spec.wire import WireModel

Answer = TypeVar("Answer", bound=WireModel)

_CONNECT_SECONDS = 10
#: Beyond the operation's own timeout, for its launch and its export.
_PATIENCE_SECONDS = 300
_DEFAULT_TIMEOUT_SECONDS = 900


class WorkerError(Exception):
    """The worker could not be reached, or gave no result. `problem` is its answer, if it gave one."""

    def __init__(self, message: str, problem: Problem | None = None) -> None:
        super().__init__(message)
        self.problem = problem


class Client:
    """Opens a connection for each call, so threads may share it. It uses no HTTP proxy."""

    def __init__(self, url: str, token: str) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
            usable = parts.scheme in ("http", "https") and re.fullmatch("[!-~]+", url) and self._host
        except ValueError:
            usable = False
        if not usable:
            raise refuse("SANDBOX_WORKER_URL", "must look like http://127.0.0.1:8787")
        if not re.fullmatch("[!-~]+", token):
            raise refuse("SANDBOX_WORKER_TOKEN", "must be set to the worker's token, with no space or line break")
        self.url = url
        self._prefix = parts.path.rstrip("/")
        self._connection = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self.token = token

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self | None:
        """None if SANDBOX_WORKER_URL is not set."""
        url = environment.get("SANDBOX_WORKER_URL")
        return cls(url, environment.get("SANDBOX_WORKER_TOKEN", "")) if url else None

    def dispatch(self, request: Mapping[str, Any] | Dispatch) -> Result:
        """Runs one operation, and returns its result whatever its status."""
        dispatch = gate.check(request)
        timeout_ms = dispatch.limits and dispatch.limits.timeout_ms
        seconds = (timeout_ms / 1000 if timeout_ms else _DEFAULT_TIMEOUT_SECONDS) + _PATIENCE_SECONDS
        return self._call(OPS_ROUTE, Result, seconds, dispatch, dispatch.as_sent())

    def cancel(self, org_id: str, run_id: str, op_id: str) -> bool:
        """Returns once the sandbox is gone. False if that operation was not running."""
        ids = OperationIds.from_wire({"orgId": org_id, "runId": run_id, "opId": op_id})
        return self._call(CANCEL_ROUTE, CancelAnswer, _PATIENCE_SECONDS, ids, ids.to_json()).cancelled

    def health(self) -> Health:
        return self._call(HEALTH_ROUTE, Health, 60)

    def _call(
        self,
        route: str,
        model: type[Answer],
        seconds: float,
        ids: OperationIds | None = None,
        body: bytes = b"",
    ) -> Answer:
        headers = {}
        if ids:
            headers = {
                "Authorization": f"Bearer {self.token}",
                "Content-Type": "application/json",
                RUN_HEADER: f"{ids.org_id}/{ids.run_id}",
            }
        connection = self._connection(self._host, self._port, timeout=_CONNECT_SECONDS)
        try:
            connection.connect()
            connection.sock.settimeout(seconds)
            connection.request("POST" if ids else "GET", self._prefix + route, body or None, headers)
            response = connection.getresponse()
            data = response.read()
        except (OSError, http.client.HTTPException) as error:
            advice = "Check that it is running, and that SANDBOX_WORKER_URL is right."
            raise WorkerError(f"The worker at {self.url} did not answer ({error}). {advice}") from None
        finally:
            connection.close()
        try:
            if response.status == 200 or model is Health:
                return model.from_json(data)
            problem = Problem.from_json(data)
        except InputError as error:
            message = f"{self.url} answered {response.status}, but not as a worker of this release does: {error}"
            raise WorkerError(message) from None
        raise WorkerError(f"The worker answered {response.status}: {problem.detail}", problem)
