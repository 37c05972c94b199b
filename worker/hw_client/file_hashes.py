"""Remembers the hashes that a run's own results gave its files.

A worker has the token, so it can overwrite a file with a dispatch of its own. Reading that file then gives a result
that is signed and true. Only the hash from the result that wrote the file tells the two apart.
"""

import contextlib
import itertools
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from hw_client.errors import FileUnconfirmed
from hw_client.waiting import Waiter
from hw_spec.dispatch import Dispatch
from hw_spec.errors import refuse
from hw_spec.reasons import OUTCOME_LOST
from hw_spec.result import Result
from hw_spec.text import quoted
from hw_spec.verifier import EvidenceRejected, Violation

_WRITE_NOTHING = frozenset({"artifact_read", "artifact_download", "artifact_list", "run_close"})
#: Beyond the retry window, for the result of an operation whose files are already in the store.
_SETTLE_SECONDS = 10
_POLL_SECONDS = 0.01

_Key = tuple[str, str | None]


@dataclass(eq=False)
class Expected:
    """The hashes that one read may find. With none, nothing is known, and any will do."""

    path: str
    hashes: set[str]
    is_named: bool = False


class FileHashes:
    """The hashes that each file of one run may have.

    Results do not say which of two overlapping operations wrote last, so a path can have several good hashes.
    """

    def __init__(self, is_shared: bool) -> None:
        self._is_shared = is_shared
        self._lock, self._clock = threading.Lock(), itertools.count(1)
        #: For each path, its possible hashes, and the tick by which each had been written.
        self._files: dict[str, dict[str, int]] = {}
        #: The tick before which a dispatch cannot have run.
        self._made: dict[_Key, int] = {}
        self._in_flight: list[_Key] = []
        #: The dispatches that may have written files that no result has listed.
        self._unreported: set[_Key] = set()
        self._reads: set[Expected] = set()

    def record_new(self, dispatch: Dispatch) -> None:
        """Notes that a dispatch was made just now. Any other may bring an old result, which replaces no newer hash."""
        if self._may_write(dispatch):
            with self._lock:
                self._made[_key(dispatch)] = next(self._clock)

    @contextlib.contextmanager
    def sending(self, dispatch: Dispatch) -> Iterator[None]:
        """Counts the dispatch as in flight until the block ends."""
        if not self._may_write(dispatch):
            yield
            return
        with self._lock:
            self._in_flight.append(key := _key(dispatch))
            self._unreported.add(key)
        try:
            yield
        finally:
            with self._lock:
                self._in_flight.remove(key)

    def record_result(self, dispatch: Dispatch, result: Result) -> None:
        """Notes the hashes of the files that a verified result lists."""
        if not self._may_write(dispatch) or result.reason in OUTCOME_LOST:
            return
        with self._lock:
            made, now = self._made.pop(_key(dispatch), 0), next(self._clock)
            for output in result.outputs:
                overlapping = {old: tick for old, tick in self._files.get(output.path, {}).items() if tick > made}
                self._files[output.path] = overlapping | {output.sha256: now}
                for read in self._reads:
                    if read.path == output.path:
                        read.hashes.add(output.sha256)
            self._unreported.discard(_key(dispatch))

    @contextlib.contextmanager
    def reading(self, path: str, sha256: str | None) -> Iterator[Expected]:
        """Gives the hashes that a read may find, and adds those of results that arrive until the block ends."""
        if sha256 is not None:
            if not re.fullmatch("sha256:[0-9a-f]{64}", sha256):
                raise refuse("sha256", "must be 'sha256:' and 64 lowercase hex digits, as in a result's outputs")
            yield Expected(path, {sha256}, is_named=True)
            return
        with self._lock:
            expected = Expected(path, set(self._files.get(path, ())))
            if expected.hashes:
                self._reads.add(expected)
        try:
            yield expected
        finally:
            with self._lock:
                self._reads.discard(expected)

    async def check(self, expected: Expected, found: str, waiter: Waiter, retry_seconds: float) -> None:
        """Raises EvidenceRejected or FileUnconfirmed unless `found` is one of the expected hashes.

        An operation's files reach the store before its result gets here, so this first waits for those in flight.
        """
        deadline = time.monotonic() + retry_seconds + _SETTLE_SECONDS
        with self._lock:
            suspects = set() if expected.is_named else set(self._unreported)
        while True:
            with self._lock:
                if not expected.hashes or found in expected.hashes:
                    return
                suspects &= self._unreported
                if suspects.isdisjoint(self._in_flight) or time.monotonic() > deadline:
                    break
            await waiter.sleep(_POLL_SECONDS)
        if suspects:
            raise FileUnconfirmed(
                f"{quoted(expected.path)} has changed, and no result says what {min(op for op, _ in suspects)} wrote. "
                "Send that dispatch again with this run's send(), write the file anew, or name the sha256 to accept."
            )
        message = "is of a file that something else has changed; if others may write to this run, pass shared=True"
        if expected.is_named:
            message = "is of a file with another hash than the one that was asked for"
        raise EvidenceRejected([Violation("file_replaced", "payload", message)])

    def _may_write(self, dispatch: Dispatch) -> bool:
        return not self._is_shared and dispatch.op not in _WRITE_NOTHING


def _key(dispatch: Dispatch) -> _Key:
    return dispatch.op_id, dispatch.nonce
