"""The thread on which a client's HTTP session runs.

aiohttp needs an event loop. With a loop of its own, the sync client also works in a thread that already runs one, and
the async client keeps its connections from one of the caller's loops to the next.
"""

import asyncio
import contextlib
import functools
import logging
import os
import signal
import socket
import ssl
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import aiohttp

from hw_client.connector import new_session

_log = logging.getLogger("hw_client")


class HttpThread:
    """Runs an event loop and an aiohttp session until it is stopped."""

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        self.loop = _Loop()
        #: The requests that are using it.
        self.users = 0
        self._tls, self._stopping = tls, asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="hw_client-http", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Tells the thread to close its connections and end, and returns at once."""
        with contextlib.suppress(RuntimeError):  # it has ended already
            self.loop.call_soon_threadsafe(self._stopping.set)

    def join(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        # Signals are for the program's own threads.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        async with self.session:
            await self._stopping.wait()

    @functools.cached_property
    def session(self) -> aiohttp.ClientSession:
        """The session, which only code on `loop` may touch."""
        return new_session(self._tls)


class HttpThreadOwner:
    """Starts a client's thread with its first request, and starts another after `close` or a fork."""

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        self._tls, self._lock = tls, threading.RLock()
        self._current: HttpThread | None = None
        _OWNERS.add(self)

    @contextlib.contextmanager
    def use(self) -> Iterator[HttpThread]:
        """Gives the thread, and keeps it running until the block ends."""
        with self._lock:
            thread = self._current = self._current or HttpThread(self._tls)
            thread.users += 1
        try:
            yield thread
        finally:
            with self._lock:
                thread.users -= 1
                if not thread.users and thread is not self._current:
                    thread.stop()

    def close(self) -> None:
        """Ends the thread and its connections. If requests are using it, the last of them does that instead."""
        with self._lock:
            thread, self._current = self._current, None
            if not thread or thread.users:
                return
        thread.stop()
        thread.join()

    def forget(self) -> None:
        """Drops the parent's thread in a forked child, where it does not run."""
        self._lock, self._current = threading.RLock(), None

    def __del__(self) -> None:
        if self._current:
            self._current.stop()


class _Loop(asyncio.SelectorEventLoop):
    """asyncio's own loop, whatever kind the program has chosen for itself."""

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        """Keeps the loop's complaints, such as about a session that is open at exit, off the program's stderr."""
        _log.debug("%s", context["message"])

    async def getaddrinfo(self, host: Any, port: Any, **_: Any) -> Any:
        """Looks a name up in a plain thread. asyncio's executor takes no more work once the main thread has ended."""
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()

        def look_up() -> None:
            try:
                answer.set_result(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=look_up, name="hw_client-dns", daemon=True).start()
        return await asyncio.wrap_future(answer)


_OWNERS: "weakref.WeakSet[HttpThreadOwner]" = weakref.WeakSet()


def _forget_inherited_threads() -> None:
    for owner in _OWNERS:
        owner.forget()


os.register_at_fork(after_in_child=_forget_inherited_threads)
