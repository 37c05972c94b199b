"""How the sync client and the async client wait, which is the only difference between them.

The client is written once, as coroutines that do all their waiting through a Waiter. The blocking waiter never
suspends a coroutine, so `finish` can run one to its end without an event loop, even in a thread that has one.
"""

import asyncio
import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Waiter(Protocol):
    async def result(self, future: Future[T]) -> T:
        """Waits for work that another thread is doing."""

    async def sleep(self, seconds: float) -> None: ...

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function that blocks, such as a write to the ledger. Even a cancelled caller waits for its end."""

    def start(self, coroutine: Coroutine[Any, Any, None]) -> object:
        """Runs a coroutine beside the caller, for as long as the returned object is kept. It must not raise."""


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

    def start(self, coroutine: Coroutine[Any, Any, None]) -> object:
        thread = threading.Thread(target=finish, args=(coroutine,), name="hw_client-session", daemon=True)
        thread.start()
        return thread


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

    def start(self, coroutine: Coroutine[Any, Any, None]) -> object:
        return asyncio.create_task(coroutine)


class Turns:
    """Lets threads and tasks through one at a time, in the order of their arrival."""

    def __init__(self) -> None:
        self._line: deque[Future[None]] = deque()
        self._lock = threading.Lock()

    @contextlib.asynccontextmanager
    async def take(self, waiter: Waiter) -> AsyncIterator[None]:
        mine: Future[None] = Future()
        with self._lock:
            self._line.append(mine)
            is_first = len(self._line) == 1
        try:
            if not is_first:
                await waiter.result(mine)
            yield
        finally:
            with self._lock:
                self._line.remove(mine)
                with contextlib.suppress(IndexError, InvalidStateError):
                    self._line[0].set_result(None)


def blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    """The sync form of a method that is written as a coroutine."""

    @functools.wraps(method)
    def call(owner: Any, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return finish(method(owner, *arguments, **keywords))

    return call


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that waits only through `Blocking`, and returns its value."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    coroutine.close()
    raise TypeError("Client cannot wait for a coroutine; pass it a plain function, or use AsyncClient.")
