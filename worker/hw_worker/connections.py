"""Cuts off connections that are slow to ask, slow to listen, idle, or too many."""

import asyncio
import contextlib
import socket
import ssl
import time
from collections.abc import Callable
from typing import Any, cast

from hw_spec.config import WorkerConfig

_SWEEP_SECONDS = 0.5
#: Beside maxConnections, a quarter as many may be in their TLS handshake.
_HANDSHAKE_SHARE = 4


class Connection(asyncio.Protocol):
    """Stands in front of aiohttp's protocol, which waits for a request's head for ever."""

    def __init__(self, inner: asyncio.Protocol, connections: "Connections") -> None:
        self._inner = inner
        self._connections = connections
        self._config = connections.config
        self._is_idle = self._must_be_silent = False
        #: None while a handler has it, and keeps its own time.
        self.deadline: float | None = time.monotonic() + self._config.request_seconds

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._inner.connection_made(transport)
        self._connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.open.pop(self, None)
        self._inner.connection_lost(error)

    def data_received(self, data: bytes) -> None:
        if self._must_be_silent:
            self.transport.abort()
            return
        if self._is_idle:
            self._is_idle, self.deadline = False, time.monotonic() + self._config.request_seconds
        self._inner.data_received(data)

    def eof_received(self) -> Any:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def begin_request(self, is_whole: bool = False) -> None:
        """A handler takes over, and keeps its own deadlines. If `is_whole`, a caller who sends more is cut off."""
        self._is_idle, self._must_be_silent, self.deadline = False, is_whole, None

    def end_request(self) -> None:
        """The caller now has `idleSeconds` to read the rest of the answer and to begin its next request."""
        self._must_be_silent = False
        self._is_idle, self.deadline = True, time.monotonic() + self._config.idle_seconds


class Connections:
    """All open HTTP connections. Calling it makes the protocol for a new one, as asyncio's servers expect."""

    def __init__(self, config: WorkerConfig, http: Callable[[], asyncio.Protocol]) -> None:
        self.config = config
        self._http = http
        self.open: dict[Connection, None] = {}  # oldest first
        self._handshakes: dict[asyncio.Task[object], None] = {}

    def __call__(self) -> Connection:
        return Connection(self._http(), self)

    async def accept_tls(self, listener: socket.socket, context: ssl.SSLContext) -> None:
        """Accepts TLS connections, and bounds how many are in their handshake.

        asyncio's own server shows a connection only after its handshake, though each costs 270 KiB from the start.
        """
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                peer, _ = await loop.sock_accept(listener)
            except OSError:  # out of descriptors, or the peer has gone
                await asyncio.sleep(0.05)
                continue
            self._handshakes[asyncio.create_task(self._handshake(peer, context))] = None
            await asyncio.sleep(0)
            if len(self._handshakes) > self.config.max_connections // _HANDSHAKE_SHARE + 1:
                del self._handshakes[oldest := next(iter(self._handshakes))]
                oldest.cancel()

    async def _handshake(self, peer: socket.socket, context: ssl.SSLContext) -> None:
        loop, seconds = asyncio.get_running_loop(), self.config.request_seconds
        try:
            with contextlib.suppress(OSError):
                await loop.connect_accepted_socket(self, peer, ssl=context, ssl_handshake_timeout=seconds)
        finally:
            self._handshakes.pop(cast(asyncio.Task[object], asyncio.current_task()), None)

    def add(self, new: Connection) -> None:
        """At `maxConnections`, drops the oldest with no request under way, so idle ones cannot lock others out."""
        self.open[new] = None
        if len(self.open) > self.config.max_connections:
            self._abort(next(connection for connection in self.open if connection.deadline))

    def _abort(self, connection: Connection) -> None:
        del self.open[connection]
        connection.transport.abort()

    def close(self) -> None:
        """Closes every connection. Each leaves `open` once its last answer has been sent."""
        for connection in self.open:
            connection.transport.close()

    async def drop_overdue(self) -> None:
        """Drops each connection that passes its deadline, until it is cancelled."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = time.monotonic()
            for connection in [each for each in self.open if each.deadline and each.deadline < now]:
                self._abort(connection)
