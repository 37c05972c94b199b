"""The worker's connections to the supervisor's Unix socket. Each carries one request at a time, and is reused."""

import asyncio
from dataclasses import dataclass
from types import TracebackType
from typing import Self

from hw_spec.service import FRAME, Interim, ResultHead, ends_answer

#: Results and files move in pieces of this size. A caller who does not read costs the worker only a few of them.
PIECE_BYTES = 1 << 16
#: Each idle connection costs the supervisor a thread.
_IDLE_MAX = 16
_STOPPED = "The supervisor stopped before it answered, and its sandboxes with it."


class SupervisorUnavailable(Exception):
    """The supervisor cannot be reached, has stopped, or is stuck. The caller is told so with a 503."""


def stuck(seconds: float) -> SupervisorUnavailable:
    return SupervisorUnavailable(f"The supervisor has not responded for {seconds} s, so it may be stuck.")


@dataclass(frozen=True)
class Frame:
    """A message from the supervisor. Its code is an HTTP status, which ends the answer, or an `Interim`."""

    code: int
    body: bytes


class _Reader(asyncio.StreamReader):
    """Takes a reset for the end of the stream, where asyncio would drop the answer that came before it.

    The kernel resets a connection that the supervisor closes with a part of an upload unread.
    """

    def set_exception(self, exc: Exception) -> None:
        self.feed_eof()


class SupervisorConnection:
    """A context manager for one request. Leaving it before the answer has ended tells the supervisor of a hang-up."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, idle: list["SupervisorConnection"]
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._idle = idle
        self._has_last_frame = False
        #: How many raw bytes of a result or a file are still to be read with `read_piece`.
        self.unread_bytes = 0
        self.is_reusable = True

    def __enter__(self) -> Self:
        self._has_last_frame = False
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        # Whatever is left of this answer would reach the next caller as theirs.
        is_answered = self._has_last_frame and not self.unread_bytes
        if is_answered and self.is_reusable and len(self._idle) < _IDLE_MAX:
            self._idle.append(self)
        else:
            self.close()

    def close(self) -> None:
        self._writer.transport.abort()

    def is_open(self) -> bool:
        return not (self._reader.at_eof() or self._writer.is_closing())

    def send_request(self, verb: int, body: bytes) -> None:
        self._writer.write(FRAME.pack(verb, len(body)) + body)

    async def send_content(self, data: bytes) -> None:
        """Sends a piece of an upload. It bypasses the transport, which a failed write would close, answer unread."""
        try:
            with self._writer.get_extra_info("socket").dup() as peer:
                await asyncio.get_running_loop().sock_sendall(peer, data)
        except OSError:
            raise SupervisorUnavailable(_STOPPED) from None

    async def receive(self) -> Frame:
        """Waits for the next frame, for as long as an operation may take."""
        code, length = FRAME.unpack(await self._read_exactly(FRAME.size))
        body = await self._read_exactly(length)
        if code == Interim.RESULT:
            self.unread_bytes = ResultHead.from_json(body).size_bytes
        elif code == Interim.CONTENT:
            self.unread_bytes = int(body)
        self._has_last_frame = ends_answer(code)
        return Frame(code, body)

    async def receive_within(self, seconds: float) -> Frame:
        """Waits for a frame that a working supervisor sends promptly."""
        try:
            return await asyncio.wait_for(self.receive(), seconds)
        except TimeoutError:
            raise stuck(seconds) from None

    async def read_piece(self, size: int) -> bytes:
        """Reads exactly `size` of the raw bytes that the last frame announced."""
        piece = await self._read_exactly(size)
        self.unread_bytes -= size
        return piece

    async def _read_exactly(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except (OSError, asyncio.IncompleteReadError):
            raise SupervisorUnavailable(_STOPPED) from None


class SupervisorPool:
    """Hands out an idle connection to the supervisor, or opens a new one."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._idle: list[SupervisorConnection] = []

    async def connect(self) -> SupervisorConnection:
        while self._idle:
            if (connection := self._idle.pop()).is_open():
                return connection
            connection.close()
        # The limit bounds the read-ahead, so a large transfer also returns to the event loop every few pieces.
        loop, reader = asyncio.get_running_loop(), _Reader(limit=PIECE_BYTES)
        try:
            transport, protocol = await loop.create_unix_connection(
                lambda: asyncio.StreamReaderProtocol(reader), self._path
            )
        except OSError as error:
            raise SupervisorUnavailable(f"The supervisor cannot be reached ({error.strerror}); nothing ran.") from None
        return SupervisorConnection(reader, asyncio.StreamWriter(transport, protocol, reader, loop), self._idle)

    async def ask(self, verb: int, body: bytes = b"", *, seconds: float) -> Frame:
        """Makes a request whose answer is one frame, and waits at most `seconds` for it."""
        with await self.connect() as connection:
            connection.send_request(verb, body)
            return await connection.receive_within(seconds)
