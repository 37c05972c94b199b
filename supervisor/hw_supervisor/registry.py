"""Gives each dispatch its one outcome: it runs it, joins it to the operation in flight, or finds its result."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO, Protocol

from hw_spec.dispatch import OperationKey
from hw_spec.reasons import Reason
from hw_spec.service import CancelAnswer
from hw_supervisor.capacity import Allowance
from hw_supervisor.endings import Ending, Refusal, cancelled, draining
from hw_supervisor.record import Caller, Record
from hw_supervisor.store.outcomes import BARRED, EXPIRED, Outcome
from hw_supervisor.store.stores import Stores

#: Takes the name of a stream and its next bytes.
Listener = Callable[[str, bytes], None]

_LOOK_SECONDS = 0.2
_EVENT_MAX_BYTES = 1 << 16
_NEW_ID = "Look at the run's files, and if it is still wanted use a new opId."
_INTERRUPTED = f"The supervisor stopped while this operation was under way, so it may have run in part. {_NEW_ID}"
_EXPIRED = f"This dispatch has run, but its result was dropped for room, or when its run was closed. {_NEW_ID}"


class Performer(Protocol):
    def perform(self, record: Record) -> bytes: ...

    def decline(self, record: Record, ending: Ending) -> bytes:
        """Signs a result for a dispatch that is not run."""

    def account_for(self, record: Record) -> None:
        """Counts and logs an operation, which need not delay the answer."""


@dataclass
class _Entry:
    record: Record
    done: bool = False
    result: bytes | None = None
    failure: Exception | None = None

    def outcome(self) -> bytes:
        if self.result:
            return self.result
        failure, self.failure = self.failure, None  # or its traceback and this entry would keep each other alive
        assert failure
        try:
            raise failure
        finally:
            del failure


class Registry:
    def __init__(self, stores: Stores, performer: Performer) -> None:
        self._stores = stores
        self._outcomes = stores.outcomes
        self._joiners = Allowance("copies of running dispatches", each=128, together=512)
        self._performer = performer
        self._entries: dict[OperationKey, _Entry] = {}
        self._mutex = threading.Lock()
        self.closed = False

    def in_flight(self) -> list[Record]:
        with self._mutex:
            return [entry.record for entry in self._entries.values()]

    def submit(
        self,
        record: Record,
        caller: Caller,
        deliver: Callable[[bytes], object],
        listener: Listener | None = None,
        may_start: bool = True,
    ) -> object:
        """Delivers the result's JSON. Raises Refusal, or ConnectionError if the caller hangs up."""
        key = record.dispatch.key
        while True:
            with self._mutex:
                entry = self._entries.get(key)
                kept = None if entry else self._outcomes.open(key)
                if not entry and not kept:
                    if self.closed or not may_start:
                        raise draining()
                    entry = self._entries[key] = _Entry(record)
                    record.control.callers.append(caller)
            if kept:
                return deliver(self._recall(record, kept))
            assert entry
            if entry.record is record:
                return self._lead(entry, caller, deliver, listener)
            if entry.record.dispatch_hash != record.dispatch_hash:
                raise _taken()
            with self._joiners.one_for(key.org, record.request_bytes):
                with entry.record.control.changed:
                    entry.record.control.callers.append(caller)
                self._follow(entry, caller, listener)
            if entry.result:
                return deliver(entry.result)
            # The first caller was refused, perhaps for a fault of its own. Nothing ran, so this one takes its turn.

    def _lead(
        self, entry: _Entry, caller: Caller, deliver: Callable[[bytes], object], listener: Listener | None
    ) -> object:
        """On the caller's thread, which saves two hand-overs; but a slow listener must never hold up a sandbox."""
        if listener and self._run_apart(entry):
            self._follow(entry, caller, listener)
            return deliver(entry.outcome())
        self._run(entry)
        try:
            return deliver(entry.outcome())
        finally:
            self._account_for(entry)

    def _run_apart(self, entry: _Entry) -> bool:
        def run() -> None:
            self._run(entry)
            self._account_for(entry)

        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError:
            return False
        return True

    def _account_for(self, entry: _Entry) -> None:
        if entry.result:
            self._performer.account_for(entry.record)

    def _run(self, entry: _Entry) -> None:
        try:
            entry.result = self._performer.perform(entry.record)
        except Exception as error:
            entry.failure = error
        finally:
            with self._mutex:
                del self._entries[entry.record.dispatch.key]
            entry.done = True
            entry.record.control.announce()

    def _follow(self, entry: _Entry, caller: Caller, listener: Listener | None) -> None:
        record, control = entry.record, entry.record.control
        sent = {"stdout": 0, "stderr": 0}

        def news() -> list[tuple[str, bytes]]:
            streams = record.live.items() if listener else ()
            fresh = [(name, bytes(s.data[sent[name] : sent[name] + _EVENT_MAX_BYTES])) for name, s in streams]
            return [(name, data) for name, data in fresh if data]

        try:
            while True:
                with control.changed:
                    done, fresh = entry.done, news()
                    if not done and not fresh:
                        control.changed.wait(_LOOK_SECONDS)
                for name, data in fresh:
                    assert listener
                    listener(name, data)
                    sent[name] += len(data)
                if done and not fresh:
                    return
                if caller.is_gone():
                    raise ConnectionResetError
        finally:
            with control.changed:
                control.callers.remove(caller)

    def _recall(self, record: Record, file: BinaryIO) -> bytes:
        with file:
            outcome = Outcome.read(file)
        if outcome.dispatch_hash == BARRED:
            return self._performer.decline(record, cancelled("a cancel arrived before its dispatch"))
        if outcome.dispatch_hash not in (None, record.dispatch_hash):
            raise _taken()
        if outcome.result is None:
            return self._performer.decline(record, Ending(Reason.INTERRUPTED, _INTERRUPTED))
        if outcome.result == EXPIRED:
            return self._performer.decline(record, Ending(Reason.RESULT_EXPIRED, _EXPIRED))
        return outcome.result

    def cancel(self, key: OperationKey, may_bar: bool) -> CancelAnswer:
        """Returns after the cleanup. Once it has, the operation is over or will never start."""
        stopped = False
        while True:
            with self._mutex:
                entry = self._entries.get(key)
                kept = None if entry else self._outcomes.open(key)
                if not entry and not kept:
                    if not stopped and not may_bar:
                        return CancelAnswer(cancelled=False)
                    if not stopped and self._stores.budget.is_overdrawn(key.org):
                        raise Refusal(429, "This worker has no room to record a cancel, and starts nothing new.")
                    bar = self._stores.claim_unopened(key, BARRED)
                    break
            if kept:
                with kept:
                    return CancelAnswer(cancelled=stopped, barred=Outcome.head(kept) == BARRED)
            assert entry
            entry.record.control.stop(cancelled("it was asked to"))
            _wait(entry)
            stopped = bool(entry.record.ending and entry.record.ending.reason == Reason.CANCELLED)
        try:
            bar.flush()
        finally:
            os.close(bar.fd)
        return CancelAnswer(cancelled=stopped, barred=True)

    def close(self) -> None:
        """Cancels what is still in flight, and waits for its results."""
        with self._mutex:
            self.closed = True
            entries = list(self._entries.values())
        for entry in entries:
            entry.record.control.stop(cancelled("it is shutting down"))
        for entry in entries:
            _wait(entry)


def _wait(entry: _Entry) -> None:
    with entry.record.control.changed:
        entry.record.control.changed.wait_for(lambda: entry.done)


def _taken() -> Refusal:
    return Refusal(409, "opId: another dispatch of this run has that id. Send the very same one, or use a new opId.")
