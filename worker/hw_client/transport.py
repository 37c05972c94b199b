"""Sends one HTTP request to the worker with aiohttp, and hands the response back to the calling thread in parts."""

import asyncio
import contextlib
import io
import os
import re
import ssl
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from hw_client.call_socket import CallSocket
from hw_client.connector import CONNECTION_USE, ConnectionUse
from hw_client.errors import WorkerError
from hw_client.http_thread import HttpThread, HttpThreadOwner
from hw_client.settings import Location
from hw_client.waiting import Waiter
from hw_spec.errors import refuse
from hw_spec.service import CALL_SOCKET_ROUTE

T = TypeVar("T")

_CONNECT_SECONDS = 10
_CAUSE_SHOWN = 200
_ONE_WRITE_BYTES = 1 << 16
_TOO_LONG = "it took too long"


class ConnectionFailed(Exception):
    """The connection could not be made, broke off, or did not carry HTTP."""

    def __init__(self, cause: str, is_permanent: bool = False) -> None:
        super().__init__(cause)
        #: True if another attempt would fail in the same way.
        self.is_permanent = is_permanent


class StaleConnection(ConnectionFailed):
    """A connection that had been idle closed without an answer, as when the worker was already closing it."""


@dataclass(frozen=True)
class StreamedBody:
    """A request body that is read in blocks, and from its start again for each attempt."""

    size: int
    block_at: Callable[[int], bytes]


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]
    #: Returns the next part of the body, and no bytes at its end.
    receive: Callable[[], Awaitable[bytes]]

    async def read(self, max_bytes: int) -> bytes:
        """Returns the whole body. Raises WorkerError if it is longer than `max_bytes`."""
        data = bytearray()
        while part := await self.receive():
            data += part
            if len(data) > max_bytes:
                raise WorkerError(f"The worker's answer is longer than the limit of {max_bytes} bytes.")
        return bytes(data)


class Transport:
    """The connections to one URL. Threads may share it."""

    def __init__(self, url: str, ca_file: Location | None, waiter: Waiter) -> None:
        self._base = _checked_url(url)
        self._threads = HttpThreadOwner(_tls_context(self._base, ca_file))
        self._waiter = waiter

    @contextlib.asynccontextmanager
    async def request(
        self,
        method: str,
        route: str,
        headers: Mapping[str, str],
        body: bytes | StreamedBody,
        deadline: float,
        use: ConnectionUse,
    ) -> AsyncIterator[Response]:
        """Gives the response as soon as its head has come, which may be before the whole body has gone.

        `deadline`, by time.monotonic, covers everything up to the response's last byte. Leaving the block before that
        byte hangs up. Every failure of the connection is raised as ConnectionFailed.
        """
        if (seconds := deadline - time.monotonic()) <= 0:
            raise ConnectionFailed(_TOO_LONG)
        if sys.is_finalizing():
            raise ConnectionFailed("Python is shutting down; close runs before that", is_permanent=True)
        url = self._url(route)
        with contextlib.ExitStack() as stack:
            try:
                thread = stack.enter_context(self._threads.use())
            except (OSError, RuntimeError) as error:
                raise ConnectionFailed(f"this process cannot start the client's thread: {error}") from None
            request = _Request(thread, use)

            async def outcome(future: Future[T]) -> T:
                try:
                    return await self._waiter.result(future)
                except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
                    raise _explain(error, is_stale=use.is_reused and not request.is_answered) from None

            def on_thread(step: Coroutine[Any, Any, T]) -> Awaitable[T]:
                return outcome(asyncio.run_coroutine_threadsafe(step, thread.loop))

            async def receive() -> bytes:
                if request.whole_body is None:
                    return await on_thread(head.content.readany())
                part, request.whole_body = request.whole_body, b""
                return part

            try:
                thread.loop.call_soon_threadsafe(request.start, method, url, headers, body, seconds)
                offset = 0
                while isinstance(body, StreamedBody) and offset < body.size:
                    block = await self._waiter.call(body.block_at, offset)
                    if not await on_thread(request.write(block)):
                        break
                    offset += len(block)
                head = await outcome(request.head)
                yield Response(head.status, head.headers, receive)
            finally:
                if request.whole_body is None:
                    thread.loop.call_soon_threadsafe(request.close)

    def call_socket(self, headers: Mapping[str, str]) -> CallSocket:
        """It is opened when it is first used."""
        return CallSocket(self._threads, self._url(CALL_SOCKET_ROUTE), headers, self._waiter)

    def _url(self, route: str) -> URL:
        return self._base.with_path(self._base.raw_path.rstrip("/") + route, encoded=True)

    def close(self) -> None:
        """Closes the idle connections. A later request opens new ones."""
        if not sys.is_finalizing():
            self._threads.close()


class _Request:
    """The part of a request that runs on the HTTP thread."""

    def __init__(self, thread: HttpThread, use: ConnectionUse) -> None:
        self.is_answered = False
        self._thread, self._use = thread, use
        self._blocks: asyncio.Queue[bytes] = asyncio.Queue(maxsize=1)
        self.head: Future[aiohttp.ClientResponse] = Future()
        self.head.set_running_or_notify_cancel()
        #: A small answer comes whole with its head. Taking it at once spares three more turns of this thread.
        self.whole_body: bytes | None = None

    def start(
        self, method: str, url: URL, headers: Mapping[str, str], body: bytes | StreamedBody, seconds: float
    ) -> None:
        async def send() -> aiohttp.ClientResponse:
            CONNECTION_USE.set(self._use)
            data = self._stream(body.size) if isinstance(body, StreamedBody) else _payload(body)
            timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS)
            response = await self._thread.session.request(
                method, url, headers=headers, data=data, timeout=timeout, allow_redirects=False
            )
            self.is_answered, self._use.body = True, response.content
            self._use.fail_unfinished_body()
            return response

        self._sending = asyncio.create_task(send())
        self._sending.add_done_callback(self._pass_on)

    def _pass_on(self, sending: "asyncio.Task[aiohttp.ClientResponse]") -> None:
        if (
            error := aiohttp.ClientConnectionError("the client was closed")
            if sending.cancelled()
            else sending.exception()
        ):
            self.head.set_exception(error)
            return
        if (content := sending.result().content).is_eof() and not content.exception():
            self.whole_body = content.read_nowait()
            self.close()
        self.head.set_result(sending.result())

    async def write(self, block: bytes) -> bool:
        """Waits until there is room for the next block of the body. Returns False if no more of it is wanted."""
        putting = asyncio.create_task(self._blocks.put(block))
        try:
            await asyncio.wait([putting, self._sending], return_when=asyncio.FIRST_COMPLETED)
        finally:
            putting.cancel()
        return not self._sending.done()

    def close(self) -> None:
        """Hangs up, unless the response is complete and its connection is back in the pool."""
        if self._use.transport:
            self._use.transport.abort()
        self._sending.cancel()
        if self.is_answered:
            self._sending.result().close()

    async def _stream(self, size: int) -> AsyncIterator[bytes]:
        while size:
            yield (block := await self._blocks.get())
            size -= len(block)


def _payload(body: bytes) -> bytes | io.BytesIO | None:
    """aiohttp sends bytes in one write with the head, and warns of large ones."""
    return io.BytesIO(body) if len(body) > _ONE_WRITE_BYTES else body or None


def _explain(error: Exception, is_stale: bool) -> ConnectionFailed:
    match error:
        case aiohttp.ClientConnectorCertificateError(certificate_error=ssl.SSLCertVerificationError() as cause):
            advice = "name its CA's certificate in SANDBOX_WORKER_CA_FILE"
            return ConnectionFailed(f"its certificate is not trusted: {cause.verify_message}; {advice}", True)
        case TimeoutError():
            return ConnectionFailed(_TOO_LONG)
        case aiohttp.ClientConnectorError(os_error=ConnectionError(errno=int(number))):
            return ConnectionFailed(os.strerror(number))
        case aiohttp.ClientConnectionError() if is_stale:
            return StaleConnection("it closed the connection")
        case aiohttp.ServerDisconnectedError():
            return ConnectionFailed("it closed the connection")
        case aiohttp.ClientResponseError() | HttpProcessingError():
            return ConnectionFailed(f"it sent invalid HTTP: {error.message[:_CAUSE_SHOWN]}")
    return ConnectionFailed(str(error)[:_CAUSE_SHOWN])


def _checked_url(url: str) -> URL:
    # The URL is shown in messages and kept in the ledger, so it may hold no secret.
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        is_plain = re.fullmatch("[!-~]+", url) and not re.search("[@?#]", url)
        if is_plain and parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0:
            return URL(url, encoded=True)
    raise refuse("SANDBOX_WORKER_URL", "must look like http://127.0.0.1:8787, with no user, password or query")


def _tls_context(url: URL, ca_file: Location | None) -> ssl.SSLContext | None:
    if ca_file and url.scheme != "https":
        raise refuse("SANDBOX_WORKER_CA_FILE", "is for TLS; begin SANDBOX_WORKER_URL with https://, or unset this")
    try:
        return ssl.create_default_context(cafile=ca_file) if url.scheme == "https" else None
    except OSError as error:
        raise refuse("", f"cannot be read as CA certificates in PEM form: {error}", str(ca_file)) from None
