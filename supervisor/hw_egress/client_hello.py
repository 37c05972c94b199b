"""Finds the server name in a TLS ClientHello. Pure."""

from hw_egress.rules import Refused

MAX_BYTES = 1 << 16
_HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME = 22, 1, 0


def is_tls(first_byte: int) -> bool:
    """Any kind of record counts, because servers skip some that come before the hello."""
    return 20 <= first_byte <= 24


def _malformed() -> Refused:
    return Refused("bad_client_hello")


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.rest = memoryview(data)

    def take(self, size: int) -> bytes:
        if size > len(self.rest):
            raise _malformed()
        taken, self.rest = self.rest[:size], self.rest[size:]
        return bytes(taken)

    def vector(self, length_bytes: int) -> bytes:
        return self.take(int.from_bytes(self.take(length_bytes)))


class HelloReader:
    """Takes a client's first bytes in any pieces. A hello may be split over many records."""

    def __init__(self) -> None:
        self._records = bytearray()
        self._message = bytearray()
        self._seen = 0

    def feed(self, data: bytes) -> list[str] | None:
        """The names in the hello once it is whole, and None until then."""
        self._records += data
        while len(self._records) >= 5:
            size = int.from_bytes(self._records[3:5])
            self._seen += 0 if len(self._records) < 5 + size else 5 + size
            if self._records[0] != _HANDSHAKE or size == 0 or self._seen > MAX_BYTES:
                raise _malformed()
            if len(self._records) < 5 + size:
                return None
            self._message += self._records[5 : 5 + size]
            del self._records[: 5 + size]
            if len(self._message) >= 4 + int.from_bytes(self._message[1:4]):
                return _names(bytes(self._message))
        return None


def _names(message: bytes) -> list[str]:
    outer = _Reader(message)
    if outer.take(1)[0] != _CLIENT_HELLO:
        raise _malformed()
    hello = _Reader(outer.vector(3))
    hello.take(2 + 32)  # version and random
    for length_bytes in (1, 2, 1):  # session id, cipher suites, compression methods
        hello.vector(length_bytes)
    extensions = _Reader(hello.vector(2) if hello.rest else b"")
    if hello.rest or outer.rest:
        raise _malformed()
    names = []
    while extensions.rest:
        kind, body = int.from_bytes(extensions.take(2)), extensions.vector(2)
        entries = _Reader(_Reader(body).vector(2) if kind == _SERVER_NAME else b"")
        while entries.rest:
            entries.take(1)
            names.append(entries.vector(2).decode("latin-1"))
    return names
