"""Records what the gate refuses. The refusal reaches the caller whatever becomes of its row."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TYPE_CHECKING

from hw_client.errors import LedgerError
from hw_client.gate import Refusal
from hw_client.waiting import Waiter
from hw_spec.errors import InputError

if TYPE_CHECKING:
    from hw_client.ledger import Ledger


class RefusalRecorder:
    def __init__(self, ledger: "Callable[[], Ledger | None]", worker: str, waiter: Waiter) -> None:
        self._ledger, self._worker, self._waiter = ledger, worker, waiter

    @contextlib.contextmanager
    def blocking(self) -> Iterator[None]:
        """Records a refusal in the block. For a plain function."""
        try:
            yield
        except Refusal as refusal:
            self._record(refusal)
            raise

    @contextlib.asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        """The same for a coroutine, whose event loop goes on meanwhile."""
        try:
            yield
        except Refusal as refusal:
            await self._waiter.call(self._record, refusal)
            raise

    def _record(self, refusal: Refusal) -> None:
        # A refusal can pass through several blocks, and is recorded by the first.
        request, refusal.request = refusal.request, None
        try:
            if request is not None and (ledger := self._ledger()):
                ledger.record_refusal(request, refusal.reason, refusal.faults, self._worker)
        except (LedgerError, InputError) as failure:
            refusal.add_note(f"The ledger has no row for this refusal. {failure}")
