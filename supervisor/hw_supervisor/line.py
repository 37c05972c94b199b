"""One connection on the supervisor's socket. It carries one request at a time, and closing it is a hang-up."""

import contextlib
import json
import os
import select
import socket
import struct
from collections.abc import Iterator

from hw_spec.config import REQUEST_CEILING_BYTES
from hw_spec.reasons import NOT_KEPT
from hw_spec.service import FRAME, Interim, ResultHead
from hw_supervisor.endings import Refusal
from hw_supervisor.launcher import readable

#: The worker cuts slow callers off much sooner. This is for a worker that is stuck.
_STALL_SECONDS = 660
_CHUNK_BYTES = 1 << 16
_DELIVERY_SECONDS = 0.001


class Line:
    def __init__(self, peer: socket.socket) -> None:
        self._peer = peer
        #: False once an upload has broken off, and what comes next is not a request.
        self.in_step = True
        self.has_answered = False
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            peer.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _STALL_SECONDS, 0))

    def is_gone(self) -> bool:
        return readable(self._peer.fileno(), 0, select.POLLRDHUP)

    def receive(self) -> tuple[int, bytes]:
        """The next message. Raises OSError when there will be none."""
        code, length = FRAME.unpack(self._exactly(FRAME.size))
        self.has_answered = False
        if length > REQUEST_CEILING_BYTES:
            raise ConnectionAbortedError
        return code, self._exactly(length)

    def _exactly(self, size: int) -> bytes:
        data = self._peer.recv(size, socket.MSG_WAITALL) if size else b""
        while len(data) < size:
            if not (more := self._peer.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionResetError
            data += more
        return data

    def content(self, size: int) -> Iterator[bytes]:
        """Asks for an upload's bytes."""
        self.in_step = False
        try:
            self.send(Interim.CONTINUE, b"")
            for start in range(0, size, _CHUNK_BYTES):
                yield self._exactly(min(_CHUNK_BYTES, size - start))
        except OSError:
            raise Refusal(400, "The upload broke off, so nothing was written. Send it again.") from None
        self.in_step = True

    def stop_reading(self) -> None:
        """From another thread: makes `content` break off."""
        with contextlib.suppress(OSError):
            self._peer.shutdown(socket.SHUT_RD)

    def send(self, code: int, body: bytes) -> None:
        """A second answer to one request would reach whoever has the line next, so it closes the line instead."""
        if self.has_answered:
            raise ConnectionAbortedError
        self.has_answered = code >= 200 or code in (Interim.CONTENT, Interim.RESULT)
        self._peer.sendall(FRAME.pack(code, len(body)) + body)

    def send_result(self, result: bytes) -> None:
        fields = json.loads(result)
        placed = fields["reason"] not in NOT_KEPT or fields["sandboxProfileHash"] is not None
        self.send(Interim.RESULT, ResultHead(size_bytes=len(result), placed=placed).to_json())
        self._peer.sendall(result)

    def stand_back(self) -> None:
        """Leaves the processor to the worker while it delivers an answer, unless more is asked."""
        readable(self._peer.fileno(), _DELIVERY_SECONDS)

    def send_output(self, stream: str, data: bytes) -> None:
        self.send(Interim.STDOUT if stream == "stdout" else Interim.STDERR, data)

    def send_file(self, fd: int) -> None:
        size, sent = os.fstat(fd).st_size, 0
        self.send(Interim.CONTENT, b"%d" % size)
        while sent < size:
            if not (count := os.sendfile(self._peer.fileno(), fd, sent, size - sent)):
                raise ConnectionAbortedError
            sent += count
