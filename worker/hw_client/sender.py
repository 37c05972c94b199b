"""Calls the worker's routes: adds the token, turns failures into WorkerError, and sends again when that can help."""

import contextlib
import logging
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from hw_client import retry
from hw_client.call_socket import CallSocket
from hw_client.connector import ConnectionUse
from hw_client.errors import WorkerError
from hw_client.settings import Location
from hw_client.transport import ConnectionFailed, Response, StaleConnection, StreamedBody, Transport
from hw_client.waiting import Waiter
from hw_spec.dispatch import OperationIds
from hw_spec.errors import InputError, refuse
from hw_spec.service import RUN_HEADER, Problem
from hw_spec.text import inert

T = TypeVar("T")
Reader = Callable[[Response], Awaitable[T]]

SMALL_ANSWER_BYTES = 64 * 1024
_DETAIL_SHOWN = 2000

_log = logging.getLogger("hw_client")


@dataclass(frozen=True)
class Call:
    """A request to one of the worker's routes, which may take several attempts."""

    route: str
    #: The time for all of it, up to the answer's last byte, so that a worker cannot hold the caller by dripping.
    seconds: float
    #: A call that names an operation is a POST, and carries the token.
    ids: OperationIds | None = None
    body: bytes | StreamedBody = b""
    headers: Mapping[str, str] = field(default_factory=dict)
    #: The statuses whose body is the answer, and not a problem.
    statuses: tuple[int, ...] = (200,)


class ErrorResponse(Exception):
    """A response that is not the one asked for. `problem` is None if something other than a worker gave it."""

    def __init__(self, status: int, problem: Problem | None, retry_after: float = 0) -> None:
        self.status, self.problem, self.retry_after = status, problem, retry_after

    @classmethod
    def parse(cls, status: int | None, data: bytes, retry_after: float = 0) -> "ErrorResponse":
        """Reads the problem in a response's body. `status` is None for a problem that came as an event."""
        with contextlib.suppress(InputError):
            problem = Problem.from_json(data[:SMALL_ANSWER_BYTES])
            if 400 <= problem.status <= 599 and status in (None, problem.status):
                return cls(problem.status, problem, retry_after)
        return cls(status or 200, None, retry_after)


@dataclass
class Attempts:
    """Counts the requests of one call, to tell whether its operation may have run."""

    #: The requests that got a connection.
    sent: int = 0
    #: Those of them that were answered with a 4xx. After any other end, the operation may have run.
    refused: int = 0
    #: Whether one was answered with a status that only a load balancer gives.
    met_a_balancer: bool = False

    @property
    def not_refused(self) -> int:
        return self.sent - self.refused


class Sender:
    def __init__(self, url: str, token: str, ca_file: Location | None, waiter: Waiter) -> None:
        self._transport = Transport(url, ca_file, waiter)
        if not re.fullmatch("[!-~]+", token):
            raise refuse("SANDBOX_WORKER_TOKEN", "must be set to the worker's token, with no space or line break")
        self.url, self._token, self._waiter = url, token, waiter

    async def call(self, call: Call, read: Reader[T], retry_seconds: float = 0, attempts: Attempts | None = None) -> T:
        """Returns what `read` makes of the response. It is called anew for each attempt."""
        retries, deadline = retry.Retries(retry_seconds), time.monotonic() + call.seconds + retry_seconds
        attempts = attempts or Attempts()
        while True:
            began = time.monotonic()
            try:
                return await self._attempt(call, read, deadline, attempts)
            except StaleConnection:
                continue  # that is no failure of the worker's, and the pool has one idle connection less
            except ConnectionFailed as failure:
                advice = "Check that it is running, and that SANDBOX_WORKER_URL is right."
                error = WorkerError(f"The worker at {self.url} did not answer ({inert(str(failure))}). {advice}")
                is_temporary, retry_after, cause = not failure.is_permanent, 0.0, "a broken connection"
            except ErrorResponse as response:
                error, cause = self._explain(response), f"status {response.status}"
                is_temporary, retry_after = response.status in retry.STATUSES, response.retry_after
                attempts.met_a_balancer |= response.status in (502, 504)
                if 400 <= response.status < 500:
                    attempts.refused += 1
                    began = time.monotonic()  # a long wait in a queue is no progress, and opens no new window
            now = time.monotonic()
            if not is_temporary or (pause := retries.pause(began, now, retry_after)) is None or now + pause > deadline:
                error.may_have_run = attempts.not_refused > 0
                raise error
            _log.info("sending %s again in %.2f s, after %s", call.ids and call.ids.key, pause, cause)
            await self._waiter.sleep(pause)

    def call_socket(self, ids: OperationIds) -> CallSocket:
        return self._transport.call_socket(self._credentials(ids))

    def close(self) -> None:
        self._transport.close()

    async def _attempt(self, call: Call, read: Reader[T], deadline: float, attempts: Attempts) -> T:
        method, headers, use = "POST" if call.ids else "GET", self._headers(call), ConnectionUse()
        try:
            async with self._transport.request(method, call.route, headers, call.body, deadline, use) as response:
                if response.status in call.statuses:
                    return await read(response)
                data = b""
                with contextlib.suppress(WorkerError, ConnectionFailed):
                    data = await response.read(SMALL_ANSWER_BYTES)
                retry_after = retry.parse_retry_after(response.headers.get("Retry-After", ""))
                raise ErrorResponse.parse(response.status, data, retry_after)
        finally:
            attempts.sent += use.is_connected

    def _credentials(self, ids: OperationIds) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._token}", RUN_HEADER: f"{ids.org_id}/{ids.run_id}"}

    def _headers(self, call: Call) -> dict[str, str]:
        if not call.ids:
            return dict(call.headers)
        body = call.body
        return {
            **self._credentials(call.ids),
            "Content-Type": "application/json" if isinstance(body, bytes) else "application/octet-stream",
            "Content-Length": str(len(body) if isinstance(body, bytes) else body.size),
            **call.headers,
        }

    def _explain(self, response: ErrorResponse) -> WorkerError:
        if problem := response.problem:
            detail = inert(problem.detail[:_DETAIL_SHOWN])
            return WorkerError(f"The worker answered {problem.status}: {detail}", problem)
        advice = "Check SANDBOX_WORKER_URL, and that any load balancer there has a worker that is ready."
        return WorkerError(f"{self.url} answered {response.status}, but not as a worker does. {advice}")
