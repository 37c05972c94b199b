"""Sets up aiohttp for a worker that may be hostile, in a process that may fork."""

import asyncio
import contextlib
import os
import socket
import ssl
import weakref
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection

_IDLE_SECONDS = 300
# A host that loses power sends no reset. With these, its silence is noticed within a minute.
_KEEPALIVE_OPTIONS = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}

_SOCKETS: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


@dataclass
class ConnectionUse:
    """What one request did with a connection."""

    #: False as long as no byte of the request can have left this process.
    is_connected: bool = False
    #: True if the connection had carried an earlier request.
    is_reused: bool = False
    #: The connection, for as long as this request holds it.
    transport: asyncio.Transport | None = None
    #: Why the connection ended while this request held it.
    failure: BaseException | None = None
    #: The response's body, once the head has come.
    body: aiohttp.StreamReader | None = None
    #: If set, how many more bytes the worker may send before it loses the connection.
    bytes_left: int | None = None
    #: False to refuse a second connection, since aiohttp cannot be told to follow no redirect for a WebSocket.
    may_reconnect: bool = True

    def fail_unfinished_body(self) -> None:
        """aiohttp closes a connection whose body is badly framed, but leaves the body's reader waiting."""
        if self.failure and self.body and not self.body.is_eof() and not self.body.exception():
            self.body.set_exception(self.failure)


#: The task that makes a request sets this, and the connector fills it in.
CONNECTION_USE: ContextVar[ConnectionUse] = ContextVar("CONNECTION_USE")


def new_session(tls: ssl.SSLContext | None) -> aiohttp.ClientSession:
    """Returns a session that uses no proxy, keeps no cookie and decompresses nothing."""
    connector = _Connector(
        ssl=tls or True,
        limit=0,
        keepalive_timeout=_IDLE_SECONDS,
        resolver=aiohttp.ThreadedResolver(),
        use_dns_cache=False,
        socket_factory=_new_socket,
    )
    return aiohttp.ClientSession(
        connector=connector,
        trust_env=False,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
    )


class _Connector(aiohttp.TCPConnector):
    """Reports each request's connection in `CONNECTION_USE`, and guards the connection while it is idle."""

    async def connect(self, *arguments: Any, **keywords: Any) -> Connection:
        if (use := CONNECTION_USE.get()).is_connected and not use.may_reconnect:
            raise aiohttp.ClientConnectionError("it asked for a second connection")
        connection = await super().connect(*arguments, **keywords)
        transport, protocol = connection.transport, connection.protocol
        use.is_connected = True
        if transport is not None and protocol is not None:
            use.transport, use.is_reused = transport, isinstance(transport.get_protocol(), _IdleGuard)
            transport.set_protocol(_InUse(protocol, use))

            def on_release() -> None:
                use.transport = None
                if transport.get_write_buffer_size():
                    transport.abort()  # a plain close would wait for a worker that no longer reads
                elif not transport.is_closing():
                    transport.set_protocol(_IdleGuard(transport, protocol))

            connection.add_callback(on_release)
        return connection


class _InUse(asyncio.Protocol):
    """Passes everything on to aiohttp, and tells the request when its connection ends."""

    def __init__(self, protocol: ResponseHandler, use: ConnectionUse) -> None:
        self._protocol, self._use = protocol, use

    def data_received(self, data: bytes) -> None:
        if (use := self._use).bytes_left is not None:
            use.bytes_left -= len(data)
            if use.bytes_left < 0 and use.transport:
                use.transport.abort()
                return
        self._protocol.data_received(data)

    def eof_received(self) -> None:
        self._protocol.eof_received()

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._use.failure = self._protocol.exception() or aiohttp.ServerDisconnectedError()
        self._protocol.connection_lost(exc)
        self._use.fail_unfinished_body()


class _IdleGuard(asyncio.Protocol):
    """Closes an idle connection on which the worker sends anything. aiohttp would queue such answers without limit."""

    def __init__(self, transport: asyncio.Transport, protocol: asyncio.Protocol) -> None:
        self._transport, self._protocol = transport, protocol

    def data_received(self, data: bytes) -> None:
        self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._protocol.connection_lost(exc)


class _Socket(socket.socket):
    """Drops what can no longer be sent, so that the answer of a worker that has refused a body and closed is read.

    After a failed write, asyncio would close the connection with that answer unread.
    """

    def send(self, data: Any, flags: int = 0, /) -> int:
        try:
            return super().send(data, flags)
        except ConnectionError:
            return len(data)

    def sendmsg(self, buffers: Iterable[Any], /, *arguments: Any) -> int:
        parts = list(buffers)
        try:
            return super().sendmsg(parts, *arguments)
        except ConnectionError:
            return sum(map(len, parts))


def _new_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    _SOCKETS.add(sock := _Socket(*address[:3]))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in _KEEPALIVE_OPTIONS.keys() & vars(socket).keys():
        sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE_OPTIONS[name])
    return sock


def _close_inherited_sockets() -> None:
    """Closes a forked child's copies of the sockets, which would hide its parent's hang-up from the worker."""
    for sock in _SOCKETS:
        with contextlib.suppress(OSError):
            sock.close()


os.register_at_fork(after_in_child=_close_inherited_sockets)
