"""HTTP/1.1 to one address, on connections that are kept alive. It follows no redirect and uses no proxy."""

import contextlib
import errno
import os
import re
import select
import socket
import ssl
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar
from urllib.parse import urlsplit

import h11

from hw_client.settings import Location
from hw_client.waiting import READ, WRITE, Waiter
from hw_spec.errors import refuse

T = TypeVar("T")
#: Gives the next part of a body, and nothing at its end.
Parts = Callable[[], Awaitable[bytes]]

CHUNK_BYTES = 256 * 1024
_CONNECT_SECONDS = 10
_IDLE_KEPT = 64
# A host that loses power sends no reset. With these, its silence is noticed within a minute.
_SOCKET_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class Broken(Exception):
    """The connection failed. `lasting` if another would fail too."""

    def __init__(self, cause: object, lasting: bool = False) -> None:
        super().__init__(str(cause))
        self.lasting = lasting


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    authority: str
    prefix: str
    tls: ssl.SSLContext | None

    @classmethod
    def parse(cls, url: str, ca_file: Location | None) -> "Address":
        try:
            parts = urlsplit(url)
            host, port = parts.hostname or "", parts.port
            usable = parts.scheme in ("http", "https") and re.fullmatch("[!-~]+", url) and host.encode("idna")
        except ValueError:
            usable = False
        # The URL is shown in messages and kept in the ledger, so it may hold no secret.
        if not usable or re.search("[@?#]", url):
            raise refuse("SANDBOX_WORKER_URL", "must look like http://127.0.0.1:8787, with no user, password or query")
        if ca_file and parts.scheme != "https":
            raise refuse("SANDBOX_WORKER_CA_FILE", "is for TLS; begin SANDBOX_WORKER_URL with https://, or unset this")
        try:
            tls = ssl.create_default_context(cafile=ca_file) if parts.scheme == "https" else None
        except OSError as error:
            raise refuse("", f"cannot be read as CA certificates in PEM form: {error}", str(ca_file)) from None
        return cls(host, port or (443 if tls else 80), parts.netloc, parts.path.rstrip("/"), tls)


class Connection:
    """Carries one exchange at a time. Its socket never blocks, so the same code serves both waiters."""

    def __init__(self, sock: socket.socket, waiter: Waiter) -> None:
        self._socket, self._waiter = sock, waiter
        self._http = h11.Connection(h11.CLIENT)
        self._pid = os.getpid()
        #: For everything that is done on it from now on, by time.monotonic.
        self.deadline = time.monotonic() + _CONNECT_SECONDS

    async def open(self, address: Address, target: tuple[object, ...]) -> None:
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in _SOCKET_OPTIONS.keys() & vars(socket).keys():
            self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _SOCKET_OPTIONS[name])
        while (failure := self._socket.connect_ex(target)) in (errno.EINPROGRESS, errno.EALREADY):
            await self._wait(WRITE)
        if failure not in (0, errno.EISCONN):
            raise OSError(failure, os.strerror(failure))
        if address.tls:
            secure = address.tls.wrap_socket(self._socket, server_hostname=address.host, do_handshake_on_connect=False)
            self._socket = secure
            await self._until_done(secure.do_handshake)

    async def request(self, head: h11.Request, body: bytes | Parts) -> h11.Response:
        """The head of the answer, which may come before the whole body has gone."""
        try:
            # A worker that refuses a large body may answer and close. Its answer can still be read.
            with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
                await self._send_all(head, body)
        except (OSError, h11.ProtocolError) as error:
            raise Broken(error) from None
        while not isinstance(event := await self._next_event(), h11.Response):
            pass
        return event

    async def receive(self) -> bytes:
        """The next part of the answer's body, and nothing at its end."""
        while self._http.their_state is h11.SEND_BODY:
            if isinstance(event := await self._next_event(), h11.Data) and event.data:
                return bytes(event.data)
        return b""

    def recycle(self) -> bool:
        """Makes it ready for another exchange, if the last one ended cleanly."""
        if set(self._http.states.values()) != {h11.DONE} or self._http.trailing_data != (b"", False):
            return False
        self._http.start_next_cycle()
        return True

    def is_usable(self) -> bool:
        """An idle connection that can be read has been closed. One from before a fork is the parent's."""
        poll = select.poll()
        poll.register(self._socket, READ)
        return self._pid == os.getpid() and not poll.poll(0)

    def close(self) -> None:
        if self._pid == os.getpid():
            # The worker must see the hang-up even if a forked child holds a copy.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    async def _send_all(self, head: h11.Request, body: bytes | Parts) -> None:
        data = self._http.send(head)
        if isinstance(body, bytes):
            data += self._http.send(h11.Data(body))
        else:
            while part := await body():
                if not await self._send(data + self._http.send(h11.Data(part))):
                    return
                data = b""
        if await self._send(data):
            self._http.send(h11.EndOfMessage())

    async def _send(self, data: bytes) -> bool:
        """False if the other side spoke first."""
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self._socket.send(rest[:CHUNK_BYTES]) :]
            except (BlockingIOError, ssl.SSLWantWriteError, ssl.SSLWantReadError):
                await self._wait(READ | WRITE)
                with contextlib.suppress(BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                    self._http.receive_data(self._socket.recv(CHUNK_BYTES))
                    return False
        return True

    async def _next_event(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                # Waiting first also keeps a fast sender from outrunning the deadline, or holding the event loop.
                await self._wait(READ)
                data = await self._until_done(partial(self._socket.recv, CHUNK_BYTES))
                if not data and self._http.their_state is h11.SEND_RESPONSE:
                    raise Broken("it closed the connection")
                self._http.receive_data(data)
        except (OSError, h11.ProtocolError) as error:
            raise Broken(str(error)[:200]) from None
        if event is h11.PAUSED:
            raise Broken("it left HTTP for another protocol", lasting=True)
        return event

    async def _until_done(self, step: Callable[[], T]) -> T:
        while True:
            try:
                return step()
            except (BlockingIOError, ssl.SSLWantReadError):
                await self._wait(READ)
            except ssl.SSLWantWriteError:
                await self._wait(WRITE)

    async def _wait(self, events: int) -> None:
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError("it took too long")
        await self._waiter.ready(self._socket, events, seconds)


class Pool:
    """Has no lock that a fork could leave held: a deque's ends are atomic."""

    def __init__(self, address: Address, waiter: Waiter) -> None:
        self._address, self._waiter = address, waiter
        self._idle: deque[Connection] = deque()
        weakref.finalize(self, _close_all, self._idle)

    def idle(self) -> Connection | None:
        with contextlib.suppress(IndexError):
            while not (connection := self._idle.pop()).is_usable():
                connection.close()
            return connection
        return None

    async def new(self) -> Connection:
        address, failure = self._address, Broken("it has no address")
        try:
            targets = await self._waiter.call(socket.getaddrinfo, address.host, address.port, 0, socket.SOCK_STREAM)
        except OSError as error:
            raise Broken(error) from None
        for family, kind, protocol, _, target in targets:
            try:
                with contextlib.ExitStack() as unless_opened:
                    connection = Connection(socket.socket(family, kind, protocol), self._waiter)
                    unless_opened.callback(connection.close)
                    await connection.open(address, target)
                    unless_opened.pop_all()
                return connection
            except ssl.SSLCertVerificationError as error:
                advice = "name its CA's certificate in SANDBOX_WORKER_CA_FILE"
                raise Broken(f"its certificate is not trusted: {error.verify_message}; {advice}", True) from None
            except OSError as error:
                failure = Broken(error)
        raise failure

    def release(self, connection: Connection) -> None:
        if len(self._idle) < _IDLE_KEPT and connection.recycle():
            self._idle.append(connection)
        else:
            connection.close()

    def close(self) -> None:
        _close_all(self._idle)


def _close_all(idle: deque[Connection]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            idle.pop().close()
