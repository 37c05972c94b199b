"""What a proxy changes in the head of a request or a response that it passes on (RFC 9110, 7.6). Pure."""

import re
from collections.abc import Iterable
from email.utils import formatdate
from http import HTTPStatus
from typing import NamedTuple

import h11

from hw_egress.rules import Refused

Headers = list[tuple[bytes, bytes]]

_ABSOLUTE_TARGET = re.compile(r"(https?)://([^/?#]*)([^#]*)", re.IGNORECASE)
_FRAMING = {b"content-length", b"transfer-encoding"}
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer", b"upgrade"}
_HOP_BY_HOP |= {b"proxy-authenticate", b"proxy-authentication-info", b"proxy-authorization"}
#: Servers let these take the place of the method, the path or the host that a rule was held against.
OVERRIDING = {b"x-http-method", b"x-http-method-override", b"x-method-override", b"x-original-url", b"x-rewrite-url"}
OVERRIDING |= {b"forwarded", b"x-forwarded-host", b"x-host"}
UPGRADE: Headers = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
CLOSE: Headers = [(b"Connection", b"close")]


class Url(NamedTuple):
    is_secure: bool
    authority: str
    #: In the form that a server is sent.
    path: str


def absolute_url(request: h11.Request) -> Url | None:
    if not (match := _ABSOLUTE_TARGET.fullmatch(request.target.decode())):
        return None
    path = "*" if request.method == b"OPTIONS" and not match[3] else "/" + match[3].removeprefix("/")
    return Url(match[1].lower() == "https", match[2], path)


def tokens(message: h11.Request | h11.Response | h11.InformationalResponse, name: bytes) -> set[bytes]:
    return {token.strip().lower() for each, value in message.headers if each == name for token in value.split(b",")}


def has_body(request: h11.Request) -> bool:
    """Refuses framing that two parsers could read differently (RFC 9112, 6.1)."""
    lengths, is_chunked = tokens(request, b"content-length"), bool(tokens(request, b"transfer-encoding"))
    if is_chunked and (lengths or request.http_version < b"1.1"):
        raise Refused("bad_request", 400)
    return is_chunked or any(map(int, lengths))


def wants_websocket(request: h11.Request) -> bool:
    """No other upgrade is passed on: after one to HTTP/2, no request could be checked."""
    is_asked = b"upgrade" in tokens(request, b"connection") and b"websocket" in tokens(request, b"upgrade")
    return is_asked and request.method == b"GET" and request.http_version >= b"1.1" and not has_body(request)


def hops_left(request: h11.Request) -> int | None:
    """Max-Forwards, for the two methods that it applies to."""
    values = tokens(request, b"max-forwards") if request.method in (b"OPTIONS", b"TRACE") else set()
    return min((int(value) for value in values if value.isdigit() and len(value) < 10), default=None)


def passed_on(
    message: h11.Request | h11.Response | h11.InformationalResponse, without: Iterable[bytes] = ()
) -> Headers:
    """The end-to-end headers, and Via. A CGI server reads `_` in a name as `-`, so `without` covers both."""
    dropped = (_HOP_BY_HOP | tokens(message, b"connection")) - _FRAMING
    replaced = {name.lower().replace(b"_", b"-") for name in without}
    kept = [
        (name, value)
        for name, value in message.headers.raw_items()
        if name.lower() not in dropped and name.lower().replace(b"_", b"-") not in replaced
    ]
    return [*kept, (b"Via", message.http_version + b" humanwork")]


def date() -> Headers:
    return [(b"Date", formatdate(usegmt=True).encode())]


def refusal(refused: Refused, with_body: bool = True) -> bytes:
    body = f"The sandbox's egress proxy refused this request: {refused.reason}\n"
    head = f"HTTP/1.1 {refused.status} {HTTPStatus(refused.status).phrase} ({refused.reason})\r\n"
    head += f"X-Humanwork-Refused: {refused.reason}\r\nContent-Type: text/plain\r\nConnection: close\r\n"
    head += f"Date: {formatdate(usegmt=True)}\r\nContent-Length: {len(body)}\r\n\r\n"
    return (head + body if with_body else head).encode()
