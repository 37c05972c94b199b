"""One connection from a sandbox: a single request, a tunnel, or a tunnel that is opened to see each request in it."""

import asyncio
import contextlib
import socket
import time
from dataclasses import dataclass

from hw_egress import messages
from hw_egress.access import WEBSOCKET, Grant
from hw_egress.client_hello import HelloReader, is_tls
from hw_egress.dial_line import Destination
from hw_egress.exchange import Exchange, Outgoing
from hw_egress.masking import Mask
from hw_egress.messages import Headers
from hw_egress.rules import Refused, join_authority, normalise, split_authority
from hw_egress.service import Service
from hw_egress.streams import CHUNK_BYTES, SocketStream, Stream, copy, first_of, then_wait

_LINGER_SECONDS = 2
#: Sending one of these again does no harm (RFC 9110, 9.2.1).
_SAFE_METHODS = (b"GET", b"HEAD", b"OPTIONS")


@dataclass
class _Server:
    """The connection to the host."""

    socket: SocketStream
    has_request_line: bool
    #: What requests are written to, and whom its TLS was verified by. None until the first request.
    stream: Stream | None = None
    authority: str | None = None


class Connection:
    """Serves one client socket. Afterwards its public fields say where it went, and why it was refused if it was."""

    def __init__(self, client: socket.socket, service: Service) -> None:
        self._socket = SocketStream(client)
        self._client: Stream = self._socket
        self._server: _Server | None = None
        self._service = service
        self._last_activity = time.monotonic()
        self._exchange: Exchange | None = None
        #: Whether the client could now read an answer of ours as HTTP.
        self._speaks_http = True
        self.host, self.port = "", 0
        self.refusal: str | None = None
        #: Whether something was carried whole before the refusal, so that the host counts as reached too.
        self.has_served = False
        self.sent = self.received = 0

    def close(self) -> None:
        self._socket.socket.close()
        self._drop_server()

    def _drop_server(self) -> None:
        if self._server:
            self._server.socket.socket.close()
            self._server = None

    def refuse_over_limit(self) -> None:
        """Answers 429 and closes, because the operation has `max_connections` open already."""
        self.refusal = "too_many_connections"
        with contextlib.suppress(OSError):
            self._socket.socket.send(messages.refusal(Refused(self.refusal, 429)))
            self._socket.socket.recv(CHUNK_BYTES)  # closing with unread bytes would reset, and lose the answer
        self.close()

    async def serve(self) -> None:
        with contextlib.suppress(OSError):  # either side has gone
            try:
                self._socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await first_of(self._handle(), self._watch_idleness())
            except Refused as refused:
                self.refusal = refused.reason
                if self._speaks_http and not (self._exchange and self._exchange.is_answered):
                    is_head = self._exchange is not None and self._exchange.request.method == b"HEAD"
                    await self._end_with(messages.refusal(refused, with_body=not is_head))

    async def _end_with(self, last: bytes) -> None:
        """Closing with unread bytes would reset the connection, and lose the answer (RFC 9112, 9.6)."""
        self._drop_server()
        async with asyncio.timeout(_LINGER_SECONDS):
            await self._client.send(last)
            await self._client.finish()
            if not (self._exchange and self._exchange.is_request_read and self._socket.is_quiet()):
                while await self._socket.receive():
                    await asyncio.sleep(0)

    async def _watch_idleness(self) -> None:
        while (left := self._last_activity + self._service.rules.idle_seconds - time.monotonic()) > 0:
            await asyncio.sleep(left)
        if self._exchange is None and self.has_served:
            self._speaks_http = False  # it has asked nothing, and could take an answer for that to its next request
        raise Refused("idle_timeout", 504 if self._exchange and self._exchange.is_request_read else 408)

    async def _charge(self, sent: int, received: int) -> None:
        """Only the server's side counts as activity, so a head that trickles in meets the idle limit."""
        await asyncio.sleep(0)  # a socket that is always ready would never let other connections run
        self._service.charge(sent + received)
        self.sent += sent
        self.received += received
        self._last_activity = time.monotonic()

    async def _read_request(self, received: bytes) -> Exchange | None:
        self._exchange = None
        self._exchange = await Exchange.read(self._client, received, self._service.rules.max_header_bytes)
        return self._exchange

    async def _handle(self) -> None:
        if not (exchange := await self._read_request(b"")):
            return
        if exchange.request.method == b"CONNECT":
            self._aim(exchange.request.target.decode(), None)
            await self._tunnel(exchange.unread)
        elif url := messages.absolute_url(exchange.request):
            self._aim(url.authority, 443 if url.is_secure else 80)
            await self._forward(exchange, url.path, url.is_secure, is_in_tunnel=False)
            await self._end_with(b"")
        else:
            raise Refused("bad_request", 400)

    def _aim(self, authority: str, default_port: int | None) -> None:
        self.host = authority[:100]  # visible ASCII, as h11 has checked
        self.host, self.port = split_authority(authority, default_port)
        self._service.rules.check_host(self.host, self.port)

    async def _dial(self, request: str | None = None) -> _Server:
        self._drop_server()
        if not self._service.bytes_left:
            raise Refused("byte_limit")
        self.refusal = "unfinished"
        connected, has_request_line = await self._service.dial(Destination(self.host, self.port, request))
        self.refusal, self._server = None, _Server(SocketStream(connected, self._charge), has_request_line)
        return self._server

    async def _tunnel(self, early: bytes) -> None:
        access = self._service.access
        if (is_opened := access.opens(self.host)) and not access.has_certificate(self.host):
            raise Refused("name_too_deep")
        server = (await self._dial()).socket
        self._speaks_http = False
        await self._client.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
        if is_opened:
            await self._serve_opened(await self._check_client_hello(early))
            return

        async def send_to_server() -> None:
            await copy(self._client, server, await self._check_client_hello(early))

        try:
            await first_of(copy(server, self._client, b""), then_wait(send_to_server()))
        except asyncio.CancelledError:
            self.has_served = True  # it has gone idle, or the operation has ended
            raise

    async def _check_client_hello(self, early: bytes) -> bytes:
        """The tunnel's first bytes. A TLS ClientHello is held back until it is whole, and names no other host."""
        data = early or await self._client.receive()
        if not data or not is_tls(data[0]):
            return data
        reader, opening = HelloReader(), bytearray(data)
        while (names := reader.feed(data)) is None:
            if not (data := await self._client.receive()):
                raise Refused("bad_client_hello")
            opening += data
        with contextlib.suppress(Refused):
            if all(normalise(name) == self.host for name in names):
                return bytes(opening)
        raise Refused("sni_mismatch")

    async def _serve_opened(self, received: bytes) -> None:
        if is_secure := bool(received) and is_tls(received[0]):
            self.refusal = "tls_failed"  # the operation may end before its client's alert has been read
            self._client, received = await self._service.tls.accept(self._client, received), b""
            self.refusal = None
        self._speaks_http = True
        while exchange := await self._read_request(received):
            await self._forward(exchange, self._path_in_tunnel(exchange, is_secure), is_secure, is_in_tunnel=True)
            if not exchange.client_goes_on:
                await self._end_with(b"")
                return
            received = exchange.unread

    def _path_in_tunnel(self, exchange: Exchange, is_secure: bool) -> str:
        """Refuses a request that names another host than the tunnel's."""
        request = exchange.request
        named, path = (
            [value.decode("latin-1") for name, value in request.headers if name == b"host"],
            request.target.decode(),
        )
        if url := messages.absolute_url(request):
            named, path = [*named, url.authority], url.path
        is_path = (path.startswith("/") and "#" not in path) or (path, request.method) == ("*", b"OPTIONS")
        if not is_path or request.method.upper() == b"CONNECT" or (url and url.is_secure != is_secure):
            raise Refused("bad_request", 400)
        if any(split_authority(authority, self.port) != (self.host, self.port) for authority in named):
            raise Refused("host_mismatch", 421)
        return path

    async def _forward(self, exchange: Exchange, path: str, is_secure: bool, is_in_tunnel: bool) -> None:
        request, access = exchange.request, self._service.access
        has_body, is_websocket = messages.has_body(request), messages.wants_websocket(request)
        grant = access.grant(self.host, WEBSOCKET if is_websocket else request.method.decode(), path, is_secure)
        if messages.hops_left(request) == 0:
            await exchange.answer_here()
            return
        # A server that leaves a body unread would take it for the start of the next request, with that one's headers.
        last = messages.UPGRADE if is_websocket else [] if is_in_tunnel and not has_body else messages.CLOSE
        headers = self._headers(exchange, grant, is_secure) + last

        server = self._server
        is_reusable = request.method in _SAFE_METHODS and server and server.authority == grant.authority
        if not (server and (server.stream is None or is_reusable) and server.socket.is_quiet()):
            server = await self._dial(
                None if is_secure or is_in_tunnel or is_websocket else f"{request.method.decode()} {path}"
            )
        was_used = server.stream is not None
        if server.stream is None:
            server.authority, server.stream = grant.authority, server.socket
            if is_secure:
                server.stream = await self._service.tls.connect(server.socket, self.host, grant.authority)

        for name in grant.headers:
            self._service.count_use(name, self.host)
        mask = Mask(access.hidden if access.opens(self.host) else ())
        try:
            await exchange.relay(server.stream, Outgoing(path, headers, server.has_request_line), mask, is_in_tunnel)
        except Refused as refused:
            if was_used and refused.reason == "bad_response" and not exchange.is_answered:
                raise ConnectionResetError from None  # the server closed as the request left, and a client tries again
            raise
        self.has_served = True
        if not exchange.server_goes_on:
            self._drop_server()

    def _headers(self, exchange: Exchange, grant: Grant, is_secure: bool) -> Headers:
        own = [(b"Host", join_authority(self.host, self.port, 443 if is_secure else 80).encode())]
        own += grant.headers.values()
        if (hops := messages.hops_left(exchange.request)) is not None:
            own.append((b"Max-Forwards", b"%d" % (hops - 1)))
        dropped = set(messages.OVERRIDING) if self._service.access.opens(self.host) else set()
        if grant.headers:  # a secret could not be found in a compressed answer
            own.append((b"Accept-Encoding", b"identity"))
            dropped.add(b"sec-websocket-extensions")
        return own + messages.passed_on(exchange.request, dropped | {name for name, _ in own})
