"""One connection on the supervisor's socket. It carries one request at a time, and closing it is a hang-up."""

import contextlib
import os
import select
import socket
import struct
from collections.abc import Iterator

from hw_spec.config import REQUEST_CEILING_BYTES
from hw_spec.service import FRAME, Interim, ResultHead, ends_answer
from hw_supervisor import linux
from hw_supervisor.operation.values import SignedResult
from hw_supervisor.policy.endings import Refusal

#: The worker cuts slow callers off much sooner. This is for a worker that is stuck.
_STALL_SECONDS = 660
_CHUNK_BYTES = 1 << 16
_LIVE = {"stdout": Interim.STDOUT, "stderr": Interim.STDERR, "open": Interim.OPEN}


class Connection:
    def __init__(self, peer: socket.socket) -> None:
        self._peer = peer
        #: False once an upload has broken off, since what comes next is then not a request.
        self.is_usable = True
        self._has_answered = False
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            peer.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _STALL_SECONDS, 0))

    def is_gone(self) -> bool:
        return linux.readable(self._peer.fileno(), 0, select.POLLRDHUP)

    def receive(self) -> tuple[int, bytes]:
        """The next message. Raises OSError when there will be none."""
        code, length = FRAME.unpack(self._exactly(FRAME.size))
        self._has_answered = False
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
        self.is_usable = False
        try:
            self.send(Interim.CONTINUE, b"")
            for start in range(0, size, _CHUNK_BYTES):
                yield self._exactly(min(_CHUNK_BYTES, size - start))
        except OSError:
            raise Refusal(400, "The upload broke off, so nothing was written. Send it again.") from None
        self.is_usable = True

    def stop_reading(self) -> None:
        """From another thread: makes `content` break off."""
        with contextlib.suppress(OSError):
            self._peer.shutdown(socket.SHUT_RD)

    def send(self, code: int, body: bytes) -> None:
        self._peer.sendall(self._frame(code, body))

    def send_output(self, stream: str, data: bytes) -> None:
        self.send(_LIVE[stream], data)

    def send_result(self, result: SignedResult) -> None:
        """A kept result can be dropped while it is being sent. It then ends short, and the connection is closed."""
        head = ResultHead(size_bytes=result.size_bytes, placed=result.is_claimed)
        buffer, left = self._frame(Interim.RESULT, head.to_json()), result.size_bytes
        for piece in result.pieces():
            buffer, left = buffer + piece, left - len(piece)
            if len(buffer) >= _CHUNK_BYTES:
                self._peer.sendall(buffer)
                buffer = b""
        if left:
            raise ConnectionAbortedError
        self._peer.sendall(buffer)

    def send_file(self, fd: int) -> None:
        size, sent = os.fstat(fd).st_size, 0
        self.send(Interim.CONTENT, b"%d" % size)
        while sent < size:
            if not (count := os.sendfile(self._peer.fileno(), fd, sent, size - sent)):
                raise ConnectionAbortedError
            sent += count

    def _frame(self, code: int, body: bytes) -> bytes:
        """A second answer to one request would reach whoever has the connection next, so it closes it instead."""
        if self._has_answered:
            raise ConnectionAbortedError
        self._has_answered = ends_answer(code)
        return FRAME.pack(code, len(body)) + body
