"""How the sync client and the async client wait, which is the only difference between them.

The client is written once, as coroutines that do all their waiting through a Waiter. The blocking waiter never
suspends a coroutine, so `finish` can run one to its end without an event loop, even in a thread that has one.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Waiter(Protocol):
    async def result(self, future: Future[T]) -> T:
        """Waits for work that another thread is doing."""

    async def sleep(self, seconds: float) -> None: ...

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function that blocks, such as a write to the ledger. Even a cancelled caller waits for its end."""


class Blocking:
    """Waits by blocking the calling thread."""

    async def result(self, future: Future[T]) -> T:
        # Ctrl-C can turn the future's own wait, which is a Condition's, into a RuntimeError. A plain lock is safe.
        (is_done := threading.Lock()).acquire()
        future.add_done_callback(lambda _: is_done.release())
        is_done.acquire()
        return future.result()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)


class OnEventLoop:
    """Waits without blocking the caller's event loop."""

    async def result(self, future: Future[T]) -> T:
        return await asyncio.wrap_future(future)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        running = asyncio.get_running_loop().run_in_executor(None, function, *arguments)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            # A thread cannot be stopped, and the caller is about to close its file or settle its row.
            await asyncio.gather(running, return_exceptions=True)
            raise


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that waits only through `Blocking`, and returns its value."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    coroutine.close()
    raise TypeError("Client cannot wait for a coroutine; pass it a plain function, or use AsyncClient.")
