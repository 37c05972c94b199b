"""Requests to a worker: its token, its problems, and sending again when that can help."""

import contextlib
import logging
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import h11

from hw_client import retry
from hw_client.connection import Address, Broken, Connection, Parts, Pool
from hw_client.errors import WorkerError
from hw_client.settings import Location
from hw_client.waiting import Waiter
from hw_spec.dispatch import OperationIds
from hw_spec.errors import InputError, refuse
from hw_spec.service import RUN_HEADER, Problem
from hw_spec.text import inert

T = TypeVar("T")

SMALL_ANSWER_BYTES = 64 * 1024
_DETAIL_SHOWN = 2000

_log = logging.getLogger("hw_client")


@dataclass(frozen=True)
class Upload:
    size: int
    #: Starts the body from its first byte, for each attempt.
    rewind: Callable[[], Parts]


@dataclass(frozen=True)
class Call:
    route: str
    #: For all of it, the answer's last byte included, so that a worker cannot hold the caller by dripping.
    seconds: float
    #: With these it is a POST, and carries the token.
    ids: OperationIds | None = None
    body: bytes | Upload = b""
    headers: Mapping[str, str] = field(default_factory=dict)
    #: The statuses whose body is the answer, and not a problem.
    statuses: tuple[int, ...] = (200,)


@dataclass(frozen=True)
class Answer:
    status: int
    headers: dict[str, str]
    receive: Parts

    async def whole(self, max_bytes: int) -> bytes:
        data = bytearray()
        while part := await self.receive():
            data += part
            if len(data) > max_bytes:
                raise WorkerError(f"The worker's answer is longer than the limit of {max_bytes} bytes.")
        return bytes(data)


class Refused(Exception):
    """An answer that is not the one asked for. `problem` is None if something other than a worker gave it."""

    def __init__(self, status: int, problem: Problem | None, retry_after: float = 0) -> None:
        self.status, self.problem, self.retry_after = status, problem, retry_after

    @classmethod
    def of(cls, status: int | None, data: bytes, retry_after: float = 0) -> "Refused":
        """An event has no status but its problem's."""
        with contextlib.suppress(InputError):
            problem = Problem.from_json(data[:SMALL_ANSWER_BYTES])
            if 400 <= problem.status <= 599 and status in (None, problem.status):
                return cls(problem.status, problem, retry_after)
        return cls(status or 200, None, retry_after)


@dataclass
class Tally:
    requests: int = 0
    #: With a 4xx. After any other end of a request, its operation may have run.
    refusals: int = 0


class Link:
    def __init__(self, url: str, token: str, ca_file: Location | None, waiter: Waiter) -> None:
        self._address = Address.parse(url, ca_file)
        if not re.fullmatch("[!-~]+", token):
            raise refuse("SANDBOX_WORKER_TOKEN", "must be set to the worker's token, with no space or line break")
        self.url, self._token, self._waiter = url, token, waiter
        self._pool = Pool(self._address, waiter)

    async def call(
        self, call: Call, read: Callable[[Answer], Awaitable[T]], retry_seconds: float = 0, tally: Tally | None = None
    ) -> T:
        """What `read` makes of the answer. It is called anew for each attempt."""
        retries, deadline = retry.Retries(retry_seconds), time.monotonic() + call.seconds + retry_seconds
        tally = tally or Tally()
        while True:
            began = time.monotonic()
            try:
                return await self._attempt(call, read, deadline, tally)
            except Broken as broken:
                advice = "Check that it is running, and that SANDBOX_WORKER_URL is right."
                error = WorkerError(f"The worker at {self.url} did not answer ({inert(str(broken))}). {advice}")
                may_pass, retry_after, cause = not broken.lasting, 0.0, "a broken connection"
            except Refused as refused:
                error, cause = self._explain(refused), f"status {refused.status}"
                may_pass, retry_after = refused.status in retry.STATUSES, refused.retry_after
                if 400 <= refused.status < 500:
                    tally.refusals += 1
                    began = time.monotonic()  # a long wait in a queue is no progress, and opens no new window
            now = time.monotonic()
            if not may_pass or (pause := retries.pause(began, now, retry_after)) is None or now + pause > deadline:
                error.may_have_run = tally.requests > tally.refusals
                raise error
            _log.info("sending %s again in %.2f s, after %s", call.ids and call.ids.key, pause, cause)
            await self._waiter.sleep(pause)

    def close(self) -> None:
        self._pool.close()

    async def _attempt(self, call: Call, read: Callable[[Answer], Awaitable[T]], deadline: float, tally: Tally) -> T:
        connection, response = await self._begin(call, deadline, tally)
        try:
            headers = {name.decode(): value.decode("latin-1") for name, value in response.headers}
            answer = Answer(response.status_code, headers, connection.receive)
            if answer.status in call.statuses:
                return await read(answer)
            data = b""
            with contextlib.suppress(WorkerError, Broken):
                data = await answer.whole(SMALL_ANSWER_BYTES)
            raise Refused.of(answer.status, data, retry.parse_retry_after(headers.get("retry-after", "")))
        finally:
            self._pool.release(connection)

    async def _begin(self, call: Call, deadline: float, tally: Tally) -> tuple[Connection, h11.Response]:
        if connection := self._pool.idle():
            tally.requests += 1
            # The worker may have been closing it just as it was taken, which is no failure of the worker's.
            with contextlib.suppress(Broken):
                return connection, await self._request(connection, call, deadline)
        if time.monotonic() >= deadline:
            raise Broken("it took too long")
        connection = await self._pool.new()
        tally.requests += 1
        return connection, await self._request(connection, call, deadline)

    async def _request(self, connection: Connection, call: Call, deadline: float) -> h11.Response:
        headers, body = {"Host": self._address.authority}, call.body
        if call.ids:
            headers |= {
                "Authorization": f"Bearer {self._token}",
                "Content-Type": "application/json" if isinstance(body, bytes) else "application/octet-stream",
                "Content-Length": str(len(body) if isinstance(body, bytes) else body.size),
                RUN_HEADER: f"{call.ids.org_id}/{call.ids.run_id}",
            }
        connection.deadline = deadline
        try:
            method, target = "POST" if call.ids else "GET", self._address.prefix + call.route
            head = h11.Request(method=method, target=target, headers=[*headers.items(), *call.headers.items()])
            return await connection.request(head, body if isinstance(body, bytes) else body.rewind())
        except BaseException:
            connection.close()
            raise

    def _explain(self, refused: Refused) -> WorkerError:
        if problem := refused.problem:
            return WorkerError(
                f"The worker answered {problem.status}: {inert(problem.detail[:_DETAIL_SHOWN])}", problem
            )
        advice = "Check SANDBOX_WORKER_URL, and that any load balancer there has a worker that is ready."
        return WorkerError(f"{self.url} answered {refused.status}, but not as a worker does. {advice}")
