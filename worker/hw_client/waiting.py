"""The only difference between the sync client and the async one: how they wait.

The client is written once, as coroutines that do all their waiting through a Waiter. A blocking waiter never
suspends them, so `finish` runs one to its end without an event loop, even inside somebody else's.
"""

import contextlib
import select
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

READ, WRITE = select.POLLIN, select.POLLOUT


class Waiter(Protocol):
    async def ready(self, sock: socket.socket, events: int, seconds: float) -> None:
        """Until the socket is ready for one of `events`, or the time is up."""

    async def sleep(self, seconds: float) -> None: ...

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """For work that blocks: files, the ledger and name look-ups. It is never left running."""


class Blocking:
    async def ready(self, sock: socket.socket, events: int, seconds: float) -> None:
        poll = select.poll()
        poll.register(sock, events)
        poll.poll(min(seconds, 86_400) * 1000)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)


class OnEventLoop:
    """Imports asyncio only when it is used, because the command has no time for it."""

    async def ready(self, sock: socket.socket, events: int, seconds: float) -> None:
        import asyncio

        loop, woken, fd = asyncio.get_running_loop(), asyncio.Event(), sock.fileno()
        with contextlib.ExitStack() as stack:
            stack.callback(loop.call_later(seconds, woken.set).cancel)
            if events & READ:
                loop.add_reader(fd, woken.set)
                stack.callback(loop.remove_reader, fd)
            if events & WRITE:
                loop.add_writer(fd, woken.set)
                stack.callback(loop.remove_writer, fd)
            await woken.wait()

    async def sleep(self, seconds: float) -> None:
        import asyncio

        await asyncio.sleep(seconds)

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        import asyncio

        running = asyncio.get_running_loop().run_in_executor(None, function, *arguments)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            # A thread cannot be stopped, and the caller is about to close its file or settle its row.
            await asyncio.gather(running, return_exceptions=True)
            raise


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    coroutine.close()
    raise TypeError("Client cannot wait for a coroutine; pass it a plain function, or use AsyncClient.")
