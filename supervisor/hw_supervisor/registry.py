"""The operations in flight, by their ids."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass

from hw_spec.dispatch import Dispatch, OperationKey
from hw_spec.reasons import Reason
from hw_spec.result import Result
from hw_supervisor.endings import Ending
from hw_supervisor.record import Record


class Refusal(Exception):
    """A dispatch that gets an HTTP problem and no result."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


@dataclass
class _Entry:
    record: Record
    task: asyncio.Task[Result]
    callers: int = 0
    grace: asyncio.TimerHandle | None = None


class Registry:
    def __init__(
        self, perform: Callable[[Record], Coroutine[None, None, Result]], capacity: int, grace_seconds: float
    ) -> None:
        self._perform = perform
        self._capacity = capacity
        self._grace_seconds = grace_seconds
        self._entries: dict[OperationKey, _Entry] = {}
        self._closed = False

    async def submit(self, dispatch: Dispatch, dispatch_hash: str) -> Result:
        """Runs the dispatch, or joins it if it is running. Cancelling this call is a hang-up."""
        entry = self._entries.get(dispatch.key) or self._start(Record(dispatch, dispatch_hash))
        if entry.record.dispatch_hash != dispatch_hash:
            raise Refusal(409, "opId: another dispatch with these ids is running. Use a new opId.")
        entry.callers += 1
        if entry.grace:
            entry.grace.cancel()
        try:
            return await asyncio.shield(entry.task)
        finally:
            entry.callers -= 1
            if not entry.callers and not entry.task.done():
                ending = _cancelled("its caller hung up")
                entry.grace = asyncio.get_running_loop().call_later(self._grace_seconds, entry.record.stop, ending)

    def _start(self, record: Record) -> _Entry:
        if self._closed:
            raise Refusal(503, "The supervisor is shutting down. Send the dispatch again shortly.")
        if len(self._entries) >= self._capacity:
            raise Refusal(429, f"{self._capacity} operations are running, which is the most. Try again shortly.")
        entry = self._entries[record.dispatch.key] = _Entry(record, asyncio.create_task(self._run(record)))
        return entry

    async def _run(self, record: Record) -> Result:
        try:
            return await self._perform(record)
        finally:
            del self._entries[record.dispatch.key]

    async def cancel(self, key: OperationKey, cause: str = "it was asked to") -> bool:
        """Returns after the cleanup. False if there was nothing left to cancel."""
        entry = self._entries.get(key)
        if entry is None:
            return False
        entry.record.stop(_cancelled(cause))
        return (await asyncio.shield(entry.task)).status == "cancelled"

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*(self.cancel(key, "it is shutting down") for key in list(self._entries)))


def _cancelled(cause: str) -> Ending:
    message = f"The supervisor cancelled the operation because {cause}. Dispatch it again if it is still wanted."
    return Ending(Reason.CANCELLED, message)
