"""The worker's lines to the supervisor. Each carries one request at a time, and is kept for the next."""

import asyncio
from types import TracebackType

from hw_spec.service import FRAME

#: Each idle line costs the supervisor a thread.
_IDLE_MAX = 16
_STOPPED = "The supervisor stopped before it answered, and its sandboxes with it."


class SupervisorUnavailable(Exception):
    pass


class Line:
    """A context manager for one request. Leaving it before the answer has ended tells the supervisor of a hang-up."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, idle: list["Line"]) -> None:
        self.reader = reader
        self._writer = writer
        self._idle = idle
        self._answered = False

    def __enter__(self) -> "Line":
        self._answered = False
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._answered and len(self._idle) < _IDLE_MAX:
            self._idle.append(self)
        else:
            self.close()

    def close(self) -> None:
        self._writer.transport.abort()

    def is_open(self) -> bool:
        return not (self.reader.at_eof() or self._writer.is_closing())

    def ask(self, verb: int, body: bytes) -> None:
        self._writer.write(FRAME.pack(verb, len(body)) + body)

    async def send_content(self, data: bytes) -> None:
        """Past the transport, which a failed write would close with the supervisor's answer unread."""
        try:
            with self._writer.get_extra_info("socket").dup() as peer:
                await asyncio.get_running_loop().sock_sendall(peer, data)
        except OSError:
            raise SupervisorUnavailable(_STOPPED) from None

    async def receive(self) -> tuple[int, bytes]:
        """The next message: an HTTP status, which ends the answer, or an `Interim`."""
        try:
            code, length = FRAME.unpack(await self.reader.readexactly(FRAME.size))
            body = await self.reader.readexactly(length)
        except (OSError, asyncio.IncompleteReadError):
            raise SupervisorUnavailable(_STOPPED) from None
        self._answered = code >= 200
        return code, body


class Link:
    def __init__(self, path: str) -> None:
        self._path = path
        self._idle: list[Line] = []

    async def line(self) -> Line:
        while self._idle:
            if (line := self._idle.pop()).is_open():
                return line
            line.close()
        try:
            return Line(*await asyncio.open_unix_connection(self._path, limit=1 << 18), self._idle)
        except OSError as error:
            raise SupervisorUnavailable(f"The supervisor cannot be reached ({error.strerror}); nothing ran.") from None

    async def ask(self, verb: int, body: bytes = b"") -> tuple[int, bytes]:
        with await self.line() as line:
            line.ask(verb, body)
            return await line.receive()
