"""One connection from a sandbox: a single HTTP request, or a CONNECT tunnel."""

import asyncio
import contextlib
import re
import socket
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import h11

from hw_egress.client_hello import HelloReader, is_tls
from hw_egress.dial import dial
from hw_egress.rules import ProxyRules, Refused, normalise, split_authority

_CHUNK_BYTES = 1 << 17
_RESPONSE_HEADER_MAX_BYTES = 1 << 18
_ABSOLUTE_TARGET = re.compile(r"http://([^/?#]*)([^#]*)", re.IGNORECASE)
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"te", b"upgrade"}

Receive = Callable[[], Awaitable[bytes]]


@dataclass
class Quota:
    """What all the connections of one operation draw on together."""

    bytes_left: int
    lookups: asyncio.Semaphore


class Connection:
    """Serves one client socket. Afterwards its public fields say where it went, and why it was refused if it was."""

    def __init__(self, client: socket.socket, rules: ProxyRules, quota: Quota) -> None:
        self._client = client
        self._upstream: socket.socket | None = None
        self._rules = rules
        self._quota = quota
        self._loop = asyncio.get_running_loop()
        self._last_activity = time.monotonic()
        self._answered = False
        self.host, self.port = "", 0
        self.refusal: str | None = None
        self.sent = self.received = 0

    def close(self) -> None:
        self._client.close()
        if self._upstream:
            self._upstream.close()

    def refuse_over_limit(self) -> None:
        """Answers 429 and closes, because the operation has `max_connections` open already."""
        self._refuse(Refused("too_many_connections", 429))
        self.close()

    def _refuse(self, refused: Refused) -> None:
        self.refusal = refused.reason
        if not self._answered:
            body = f"The sandbox's egress proxy refused this request: {refused.reason}\n"
            head = f"HTTP/1.1 {refused.status} {HTTPStatus(refused.status).phrase} ({refused.reason})\r\n"
            head += f"X-Humanwork-Refused: {refused.reason}\r\nContent-Type: text/plain\r\nConnection: close\r\n"
            with contextlib.suppress(OSError):
                self._client.send(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
                self._client.recv(_CHUNK_BYTES)  # closing with unread bytes would reset, and lose the answer

    async def serve(self) -> None:
        try:
            self._client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await _first_of(self._handle(), self._watch_idleness())
        except Refused as refused:
            self._refuse(refused)
        except OSError:
            pass  # either side has gone

    async def _watch_idleness(self) -> None:
        while (left := self._last_activity + self._rules.idle_seconds - time.monotonic()) > 0:
            await asyncio.sleep(left)
        # A tunnel that a client keeps open and unused has not been refused anything.
        if not self._answered:
            raise Refused("idle_timeout", 504 if self._upstream else 408)

    async def _from_client(self) -> bytes:
        return await self._loop.sock_recv(self._client, _CHUNK_BYTES)

    async def _to_client(self, data: bytes) -> None:
        self._answered = True
        await self._loop.sock_sendall(self._client, data)

    async def _from_upstream(self) -> bytes:
        assert self._upstream
        data = await self._loop.sock_recv(self._upstream, _CHUNK_BYTES)
        await self._charge(data)
        self.received += len(data)
        return data

    async def _to_upstream(self, data: bytes) -> None:
        assert self._upstream
        await self._charge(data)
        self.sent += len(data)
        await self._loop.sock_sendall(self._upstream, data)

    async def _charge(self, data: bytes) -> None:
        """Counts `data` against the operation's byte limit."""
        await asyncio.sleep(0)  # a socket that is always ready would never let other operations run
        if len(data) > self._quota.bytes_left:
            self._quota.bytes_left = 0
            raise Refused("byte_limit")
        self._quota.bytes_left -= len(data)
        self._last_activity = time.monotonic()

    async def _handle(self) -> None:
        parser = h11.Connection(h11.SERVER, max_incomplete_event_size=self._rules.max_header_bytes)
        request = await self._read_head(parser)
        if request is None:
            return
        target = request.target.decode()
        if request.method == b"CONNECT":
            await self._dial(target, None)
            await self._tunnel(parser.trailing_data[0])
        elif absolute := _ABSOLUTE_TARGET.fullmatch(target):
            await self._dial(absolute[1], 80)
            await self._forward(parser, request, absolute[2])
        else:
            raise Refused("bad_request", 400)

    async def _read_head(self, parser: h11.Connection) -> h11.Request | None:
        """Reading does not count as activity, so a head that trickles in meets the idle limit."""
        room = self._rules.max_header_bytes
        try:
            while (event := parser.next_event()) is h11.NEED_DATA:
                if room == 0:
                    raise Refused("header_too_large", 431)
                data = await self._loop.sock_recv(self._client, room)
                room -= len(data)
                parser.receive_data(data)
        except h11.RemoteProtocolError:
            raise Refused("bad_request", 400) from None
        return event if isinstance(event, h11.Request) else None

    async def _dial(self, authority: str, default_port: int | None) -> None:
        self.host = authority[:100]  # visible ASCII, as h11 has checked
        self.host, self.port = split_authority(authority, default_port)
        if not self._quota.bytes_left:
            raise Refused("byte_limit")
        self.refusal = "unfinished"
        self._upstream = await dial(self._rules, self.host, self.port, self._quota.lookups)
        self.refusal = None

    async def _tunnel(self, early: bytes) -> None:
        assert self._upstream
        await self._to_client(b"HTTP/1.1 200 Connection established\r\n\r\n")

        async def send_upstream(upstream: socket.socket) -> None:
            data = await self._check_client_hello(early or await self._from_client())
            while data:
                await self._to_upstream(data)
                data = await self._from_client()
            upstream.shutdown(socket.SHUT_WR)

        async def send_to_client() -> None:
            while data := await self._from_upstream():
                await self._to_client(data)

        await _first_of(send_to_client(), _then_wait(send_upstream(self._upstream)))

    async def _check_client_hello(self, data: bytes) -> bytes:
        """Holds back a TLS ClientHello until it is whole, and names no host but the CONNECT's."""
        if not data or not is_tls(data[0]):
            return data
        reader, opening = HelloReader(), bytearray(data)
        while (names := reader.feed(data)) is None:
            if not (data := await self._from_client()):
                raise Refused("bad_client_hello")
            opening += data
        with contextlib.suppress(Refused):
            if all(normalise(name) == self.host for name in names):
                return bytes(opening)
        raise Refused("sni_mismatch")

    async def _forward(self, client: h11.Connection, request: h11.Request, path: str) -> None:
        """Both messages are parsed and written anew, so no second request can hide in the first."""
        server = h11.Connection(h11.CLIENT, max_incomplete_event_size=_RESPONSE_HEADER_MAX_BYTES)
        host = (f"[{self.host}]" if ":" in self.host else self.host) + (f":{self.port}" if self.port != 80 else "")
        names = {name for name, _ in request.headers}
        if {b"content-length", b"transfer-encoding"} <= names:
            raise Refused("bad_request", 400)
        headers = [(b"Host", host.encode()), *_end_to_end(request.headers.raw_items(), b"host")]
        target = path if path.startswith("/") else f"/{path}"

        async def send_upstream() -> None:
            event: Any = h11.Request(method=request.method, target=target, headers=headers)
            while True:
                await self._to_upstream(server.send(event) or b"")
                if isinstance(event, h11.EndOfMessage):
                    return
                event = await _next_event(client, self._from_client, Refused("bad_request", 400))

        async def send_to_client() -> None:
            event = None
            while not isinstance(event, h11.EndOfMessage):
                event = await _next_event(server, self._from_upstream, Refused("bad_response", 502))
                if isinstance(event, h11.Response):
                    kept = _end_to_end(event.headers.raw_items())
                    event = h11.Response(status_code=event.status_code, reason=event.reason, headers=kept)
                await self._to_client(client.send(event) or b"")

        try:
            await _first_of(_then_wait(send_upstream()), send_to_client())
        except h11.LocalProtocolError:
            raise Refused("bad_response", 502) from None


def _end_to_end(headers: Iterable[tuple[bytes, bytes]], *also: bytes) -> list[tuple[bytes, bytes]]:
    """The headers to pass on: all but the hop-by-hop ones and those in `also`, with `Connection: close`."""
    kept = [(name, value) for name, value in headers if name.lower() not in (*_HOP_BY_HOP, *also)]
    return [*kept, (b"Connection", b"close")]


async def _next_event(parser: h11.Connection, receive: Receive, if_malformed: Refused) -> Any:
    try:
        while (event := parser.next_event()) is h11.NEED_DATA:
            parser.receive_data(await receive())
    except h11.RemoteProtocolError:
        raise if_malformed from None
    if event is h11.PAUSED or isinstance(event, h11.ConnectionClosed):
        raise if_malformed
    return event


async def _then_wait(sending: Awaitable[None]) -> None:
    """The answer still matters after all has been sent, or the other side has stopped reading."""
    with contextlib.suppress(BrokenPipeError):
        await sending
    await asyncio.Future()


async def _first_of(*jobs: Awaitable[None]) -> None:
    """Ends as the first of the jobs does, once the others have been stopped."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
