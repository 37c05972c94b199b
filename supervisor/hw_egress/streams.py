"""The two sides of a connection as streams of bytes, and ways to work on both at once."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from typing import Protocol

CHUNK_BYTES = 1 << 17


class Stream(Protocol):
    async def receive(self) -> bytes:
        """Empty at the end."""

    async def send(self, data: bytes) -> None: ...

    async def finish(self) -> None:
        """Says that nothing more will be sent."""


class SocketStream:
    def __init__(self, connected: socket.socket, charge: Callable[[int, int], Awaitable[None]] | None = None) -> None:
        """`charge` is told how many bytes are about to be sent, or have been received. It may refuse them."""
        self.socket = connected
        self._charge = charge
        self._loop = asyncio.get_running_loop()

    async def receive(self) -> bytes:
        data = await self._loop.sock_recv(self.socket, CHUNK_BYTES)
        if self._charge:
            await self._charge(0, len(data))
        return data

    async def send(self, data: bytes) -> None:
        if self._charge:
            await self._charge(len(data), 0)
        await self._loop.sock_sendall(self.socket, data)

    async def finish(self) -> None:
        self.socket.shutdown(socket.SHUT_WR)

    def is_quiet(self) -> bool:
        """Whether the other side has neither sent anything that is unread, nor closed."""
        try:
            self.socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False


async def copy(source: Stream, sink: Stream, first: bytes, change: Callable[[bytes], bytes] | None = None) -> None:
    data = first or await source.receive()
    while data:
        await sink.send(change(data) if change else data)
        data = await source.receive()
    await sink.finish()


async def then_wait(sending: Awaitable[None]) -> None:
    """The answer still matters after all has been sent, or the other side has stopped reading."""
    with contextlib.suppress(BrokenPipeError):
        await sending
    await asyncio.Future()


async def first_of(*jobs: Awaitable[None]) -> None:
    """Ends as the first of the jobs does, once the others have been stopped."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
