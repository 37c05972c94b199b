"""A session's WebSocket, on which a small call costs less than as a request of its own.

It reports no failure. Where it has no answer, the same call is posted, which runs it at most once and names any fault.
"""

import asyncio
import contextlib
from collections.abc import Mapping

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from hw_client.connector import CONNECTION_USE, ConnectionUse
from hw_client.http_thread import HttpThread, HttpThreadOwner
from hw_client.waiting import Waiter
from hw_spec.errors import InputError
from hw_spec.service import CALL_SOCKET_MAX_BYTES, Problem

_OPENING_SECONDS = 10
#: For the frames around an answer, and the head that opens the socket.
_SLACK_BYTES = 16 * 1024
_FAILURES = (aiohttp.ClientError, HttpProcessingError, OSError)


class CallSocket:
    """One caller uses it at a time, and any may close it. Apart from those two methods, it runs on the HTTP thread."""

    def __init__(self, threads: HttpThreadOwner, url: URL, headers: Mapping[str, str], waiter: Waiter) -> None:
        self._threads, self._url, self._headers, self._waiter = threads, url, headers, waiter
        self._thread: HttpThread | None = None
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._use = ConnectionUse()
        #: False once it is closed, or has been refused, as by a proxy that passes no WebSocket on.
        self._is_usable = True
        self._is_busy = False

    async def ask(self, call: bytes, seconds: float) -> bytes | None:
        """Returns the answer's bytes, not yet verified, or None if the call must be posted."""
        if not self._is_usable or len(call) >= CALL_SOCKET_MAX_BYTES:
            return None
        with contextlib.ExitStack() as stack:
            try:
                thread = stack.enter_context(self._threads.use())
            except (OSError, RuntimeError):
                return None
            asking = asyncio.run_coroutine_threadsafe(self._ask(thread, call, seconds), thread.loop)
            stack.callback(asking.cancel)  # for a caller who is interrupted
            return await self._waiter.result(asking)

    def close(self) -> None:
        """An answer that is on its way is still taken."""
        self._is_usable = False
        if self._thread:
            with contextlib.suppress(RuntimeError):  # the thread has ended, and its connections with it
                self._thread.loop.call_soon_threadsafe(self._hang_up_if_idle)

    async def _ask(self, thread: HttpThread, call: bytes, seconds: float) -> bytes | None:
        self._is_busy, is_in_step = True, False
        try:
            socket = self._socket if self._thread is thread and not self._use.failure else None
            socket = socket or await self._open(thread)
            self._use.bytes_left = CALL_SOCKET_MAX_BYTES + _SLACK_BYTES
            async with asyncio.timeout(seconds):
                await socket.send_bytes(call)
                message = await socket.receive()
            self._use.bytes_left = 0
            if message.type == aiohttp.WSMsgType.TEXT:
                is_in_step = _is_too_large(message.data)
                self._is_usable &= is_in_step
            elif message.type == aiohttp.WSMsgType.BINARY:
                is_in_step = True
                return bytes(message.data)
        except _FAILURES:
            pass
        finally:
            self._is_busy = False
            if not (is_in_step and self._is_usable):
                self._hang_up()
        return None

    async def _open(self, thread: HttpThread) -> aiohttp.ClientWebSocketResponse:
        if self._thread is thread:
            self._hang_up()
        self._socket = None
        self._thread, self._use = thread, ConnectionUse(bytes_left=_SLACK_BYTES, may_reconnect=False)
        CONNECTION_USE.set(self._use)
        try:
            async with asyncio.timeout(_OPENING_SECONDS):
                self._socket = await thread.session.ws_connect(self._url, headers=self._headers, autoclose=False)
        except _FAILURES:
            self._is_usable = False
            raise
        return self._socket

    def _hang_up_if_idle(self) -> None:
        if not self._is_busy:
            self._hang_up()

    def _hang_up(self) -> None:
        socket, self._socket = self._socket, None
        if self._use.transport:
            self._use.transport.abort()
        if socket:
            self._releasing = asyncio.create_task(socket.close())  # it has nobody left to wait for


def _is_too_large(problem: str) -> bool:
    with contextlib.suppress(InputError):
        return Problem.from_json(problem.encode()).status == 413
    return False
