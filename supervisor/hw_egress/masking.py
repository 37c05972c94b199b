"""Overwrites a secret that a server hands back, also when it comes in pieces. Lengths do not change. Pure."""

import string
from collections.abc import Collection

_TOKEN_BYTES = (string.ascii_letters + string.digits + "-._~+/=").encode()
_PRINTABLE_BYTES = bytes(range(0x20, 0x7F)) + bytes(range(0x80, 0x100))


class Mask:
    def __init__(self, secrets: Collection[bytes]) -> None:
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._most_held = len(self._secrets[0]) - 1 if secrets else 0
        self._alphabet = _PRINTABLE_BYTES if b"".join(secrets).translate(None, _TOKEN_BYTES) else _TOKEN_BYTES
        self._held = b""

    def whole(self, data: bytes) -> bytes:
        for secret in self._secrets:
            if secret in data:
                data = data.replace(secret, b"*" * len(secret))
        return data

    def feed(self, piece: bytes) -> bytes:
        """Holds back an end that is made of a secret's kind of characters. A line's end never waits.

        It must not matter whether that end begins the real secret, or the delay would give it away byte by byte.
        """
        data = self.whole(self._held + piece if self._held else piece)
        end = data[max(0, len(data) - self._most_held) :]
        self._held = bytes(end[len(end.rstrip(self._alphabet)) :])
        return data[: -len(self._held)] if self._held else data

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return held


class FrameMask:
    """The same for a server's WebSocket frames (RFC 6455, 5.2). The end of a frame never waits."""

    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        self._head = bytearray()
        self._payload_left = 0

    def feed(self, piece: bytes) -> bytes:
        passed, at = bytearray(), 0
        while at < len(piece):
            if self._payload_left:
                payload = piece[at : at + self._payload_left]
                at, self._payload_left = at + len(payload), self._payload_left - len(payload)
                passed += self._mask.feed(payload) + (b"" if self._payload_left else self._mask.flush())
            else:
                passed.append(piece[at])
                self._take_head_byte(piece[at])
                at += 1
        return bytes(passed)

    def _take_head_byte(self, byte: int) -> None:
        self._head.append(byte)
        if len(self._head) >= 2:
            length = self._head[1] & 0x7F
            if len(self._head) == {126: 4, 127: 10}.get(length, 2):
                self._payload_left = int.from_bytes(self._head[2:]) if length >= 126 else length
                self._head.clear()
