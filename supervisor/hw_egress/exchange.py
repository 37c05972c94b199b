"""One request and its response. Both are parsed and written anew, so no second request can hide in the first."""

import re
from dataclasses import dataclass
from typing import Any

import h11

from hw_egress import messages
from hw_egress.masking import FrameMask, Mask
from hw_egress.messages import Headers
from hw_egress.rules import Refused
from hw_egress.streams import Stream, copy, first_of, then_wait

_RESPONSE_HEAD_MAX_BYTES = 1 << 18
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_NOT_ASCII = re.compile(rb"[\x80-\xff]")


@dataclass(frozen=True)
class Outgoing:
    """The request as its server gets it."""

    target: str
    headers: Headers
    #: Whether the dialer has sent its first line already, to an upstream proxy.
    has_request_line: bool


class Exchange:
    def __init__(self, client: Stream, parser: h11.Connection, request: h11.Request) -> None:
        self.request = request
        #: Whether the client has had the head of a final response.
        self.is_answered = False
        self._client = client
        self._parser = parser
        self._server_parser = h11.Connection(h11.CLIENT, max_incomplete_event_size=_RESPONSE_HEAD_MAX_BYTES)

    @classmethod
    async def read(cls, client: Stream, received: bytes, max_head_bytes: int) -> "Exchange | None":
        """Reads a request's head. None if the client has closed instead."""
        data, searched, skipped = bytearray(received), 0, 0
        while True:
            if not searched:  # empty lines may come first (RFC 9112, 2.2)
                skipped += len(data) - len(data := data.lstrip(b"\r\n"))
            end = _END_OF_HEAD.search(data, max(0, searched - 2))
            if skipped + (end.end() if end else len(data) + 1) > max_head_bytes:
                raise Refused("header_too_large", 431)
            if end or (data and not 0x21 <= data[0] <= 0x7E):
                return cls._parse(client, bytes(data))
            searched = len(data)
            if not (more := await client.receive()):
                return cls._parse(client, bytes(data)) if data else None
            data += more

    @classmethod
    def _parse(cls, client: Stream, data: bytes) -> "Exchange":
        """curl and others send a query's bytes as they were typed, which no URI may have."""
        line, newline, rest = data.partition(b"\n")
        parser = h11.Connection(h11.SERVER)
        parser.receive_data(_NOT_ASCII.sub(lambda byte: b"%%%02X" % byte[0][0], line) + newline + rest)
        try:
            request = parser.next_event()
        except h11.RemoteProtocolError as error:
            raise Refused("bad_request", 501 if error.error_status_hint == 501 else 400) from None
        except ValueError:  # a Content-Length of more digits than Python converts
            raise Refused("bad_request", 400) from None
        if not isinstance(request, h11.Request):
            raise Refused("bad_request", 400)
        if not request.http_version.startswith(b"1."):
            raise Refused("bad_request", 505)
        return cls(client, parser, request)

    @property
    def unread(self) -> bytes:
        """What the client has sent beyond the part that has been parsed."""
        return self._parser.trailing_data[0]

    @property
    def client_goes_on(self) -> bool:
        return self._parser.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}

    @property
    def server_goes_on(self) -> bool:
        parser = self._server_parser
        return parser.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE} and parser.trailing_data == (b"", False)

    @property
    def is_request_read(self) -> bool:
        return self._parser.their_state is not h11.SEND_BODY

    async def answer_here(self) -> None:
        """For a request whose Max-Forwards has run out."""
        headers = [*messages.date(), (b"Content-Length", b"0"), *messages.CLOSE]
        status = 200 if self.request.method == b"OPTIONS" else 501
        await self._to_client(h11.Response(status_code=status, headers=headers), h11.EndOfMessage())

    async def relay(self, server: Stream, outgoing: Outgoing, mask: Mask, keeps_client: bool) -> None:
        """If the server agrees to a WebSocket, this lasts as long as that."""
        request = h11.Request(method=self.request.method, target=outgoing.target, headers=outgoing.headers)
        head = self._server_parser.send(request) or b""
        await server.send(head.partition(b"\n")[2] if outgoing.has_request_line else head)
        try:
            await first_of(
                then_wait(self._send_body(server)), self._send_response(server, outgoing, mask, keeps_client)
            )
        except h11.LocalProtocolError:
            raise Refused("bad_response", 502) from None
        if self._parser.our_state is h11.SWITCHED_PROTOCOL:
            to_client = copy(server, self._client, self._server_parser.trailing_data[0], FrameMask(mask).feed)
            await first_of(to_client, then_wait(copy(self._client, server, self.unread)))

    async def _send_body(self, server: Stream) -> None:
        """Trailers are left out: a server may take them for headers, which nothing has checked."""
        while isinstance(event := await _next(self._parser, self._client, Refused("bad_request", 400)), h11.Data):
            await server.send(self._server_parser.send(event) or b"")
        if end := self._server_parser.send(h11.EndOfMessage()):
            await server.send(end)

    async def _send_response(self, server: Stream, outgoing: Outgoing, mask: Mask, keeps_client: bool) -> None:
        malformed = Refused("bad_response", 502)
        while isinstance(event := await _next(self._server_parser, server, malformed), h11.InformationalResponse):
            if event.status_code == 101:
                if messages.tokens(event, b"upgrade") != {b"websocket"}:
                    raise malformed
                self.is_answered = True
                await self._to_client(_head(event, messages.UPGRADE, mask))
                return
            if self.request.http_version >= b"1.1":  # an older client would take it for the answer (RFC 9110, 15.2)
                await self._to_client(_head(event, [], mask))
        if event.status_code == 407 and outgoing.has_request_line:
            raise Refused("upstream_auth_failed", 502)
        added = [] if messages.tokens(event, b"date") else messages.date()
        head = _head(event, added if keeps_client else added + messages.CLOSE, mask)
        self.is_answered = True
        await self._to_client(head)
        while isinstance(event := await _next(self._server_parser, server, malformed), h11.Data):
            if data := mask.feed(event.data):
                await self._to_client(h11.Data(data))
        # Only a chunked body can have trailers, and it is chunked for the client unless that speaks HTTP/1.0.
        trailers = _masked(event.headers.raw_items(), mask) if self.request.http_version >= b"1.1" else []
        held = [h11.Data(data)] if (data := mask.flush()) else []
        await self._to_client(*held, h11.EndOfMessage(headers=trailers))

    async def _to_client(self, *events: Any) -> None:
        await self._client.send(b"".join(self._parser.send(event) or b"" for event in events))


def _head(response: h11.Response | h11.InformationalResponse, added: Headers, mask: Mask) -> Any:
    headers = _masked(messages.passed_on(response), mask) + added
    return type(response)(status_code=response.status_code, reason=mask.whole(response.reason), headers=headers)


def _masked(headers: Headers, mask: Mask) -> Headers:
    return [(mask.whole(name), mask.whole(value)) for name, value in headers]


async def _next(parser: h11.Connection, source: Stream, if_malformed: Refused) -> Any:
    try:
        while (event := parser.next_event()) is h11.NEED_DATA:
            parser.receive_data(await source.receive())
    except (h11.RemoteProtocolError, ValueError):
        raise if_malformed from None
    if event is h11.PAUSED or isinstance(event, h11.ConnectionClosed):
        raise if_malformed
    return event
