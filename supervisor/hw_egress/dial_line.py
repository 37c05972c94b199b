"""Both ends of the socket on which the proxy asks its dialer for a connection, and gets a descriptor back."""

import asyncio
import contextlib
import itertools
import json
import os
import socket
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from hw_egress.rules import Refused

_MESSAGE_MAX_BYTES = 1 << 17
_RETRY_SECONDS = 0.01


class Destination(NamedTuple):
    host: str
    port: int
    #: The method and the path, if the connection is for one request without TLS.
    request: str | None = None


class Dialled(NamedTuple):
    connected: socket.socket
    #: Whether the dialer has begun that request, as it does at an upstream proxy. Its headers come next.
    has_request_line: bool = False


Dial = Callable[[Destination], Awaitable[Dialled]]


class DialLine:
    """The proxy's end."""

    def __init__(self, line: socket.socket, loop: asyncio.AbstractEventLoop) -> None:
        self._line = line
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Dialled]] = {}
        line.setblocking(False)
        loop.add_reader(line, self._receive)

    async def dial(self, wanted: Destination) -> Dialled:
        number = next(self._numbers)
        if len(message := json.dumps([number, *wanted]).encode()) > _MESSAGE_MAX_BYTES:
            raise Refused("header_too_large", 414)
        self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            await _when_there_is_room(lambda: self._line.send(message))
            return await self._waiting[number]
        finally:
            del self._waiting[number]

    def _receive(self) -> None:
        message, fds, _, _ = socket.recv_fds(self._line, _MESSAGE_MAX_BYTES, 1)
        if not message:
            os._exit(1)  # the dialer is gone, and the supervisor takes a missing report for a failure
        number, outcome = json.loads(message)
        if (answer := self._waiting.get(number)) is None or answer.done():
            for fd in fds:
                os.close(fd)
        elif fds:
            (connected := socket.socket(fileno=fds[0])).setblocking(False)
            answer.set_result(Dialled(connected, outcome))
        else:  # a descriptor is dropped on its way if this process has too many
            answer.set_exception(Refused(*outcome) if isinstance(outcome, list) else Refused("connect_failed", 502))


async def serve_dials(line: socket.socket, dial: Dial) -> None:
    """The dialer's end. It stops at the first message that is malformed."""
    line.setblocking(False)
    with line:
        async with asyncio.TaskGroup() as dials:
            while message := await asyncio.get_running_loop().sock_recv(line, _MESSAGE_MAX_BYTES):
                number, host, port, request = json.loads(message)
                dials.create_task(_answer(line, dial, number, Destination(host, port, request)))


async def _answer(line: socket.socket, dial: Dial, number: int, wanted: Destination) -> None:
    outcome: object
    with contextlib.ExitStack() as stack:
        try:
            connected, outcome = await dial(wanted)
            fds = [stack.enter_context(connected).fileno()]
        except Refused as refused:
            outcome, fds = [refused.reason, refused.status], []
        except OSError:
            outcome, fds = ["connect_failed", 502], []
        await _when_there_is_room(lambda: socket.send_fds(line, [json.dumps([number, outcome]).encode()], fds))


async def _when_there_is_room(send: Callable[[], int]) -> None:
    while True:
        try:
            send()
            return
        except BlockingIOError:
            await asyncio.sleep(_RETRY_SECONDS)
