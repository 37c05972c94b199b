"""The path of one call of a session: record it, send it, verify it as the next of its chain, record that."""

import contextlib
import json
import secrets
from dataclasses import dataclass
from typing import Any, NamedTuple

from hw_client import gate
from hw_client.dispatcher import Dispatcher
from hw_client.errors import LedgerError, WorkerError
from hw_client.exchanges import DEFAULT_TIMEOUT_MS, PATIENCE_SECONDS, EventReader, OnOutput
from hw_client.sender import Call
from hw_spec.calls import CallRequest, CallResult
from hw_spec.chain import Chain
from hw_spec.limits import MIB
from hw_spec.result import Result
from hw_spec.service import CALLS_ROUTE, CANCEL_CALL_ROUTE, EVENT_STREAM
from hw_spec.verifier import EvidenceRejected

#: Long enough for the supervisor to give up on a call that does not heed an interrupt.
_CANCEL_SECONDS = 40


@dataclass(frozen=True)
class SentCall:
    request: CallRequest
    hash: str
    #: The bytes that every attempt sends.
    body: bytes


class _State(NamedTuple):
    """One value, because the session's result is checked against it on another thread."""

    chain: Chain
    #: A call that may have been taken, and whose answer has not been verified.
    unanswered: SentCall | None = None


class CallSender:
    """One thread or task uses it at a time."""

    def __init__(self, dispatcher: Dispatcher, chain: Chain) -> None:
        self._dispatcher = dispatcher
        self._state = _State(chain)
        self._socket = dispatcher.sender.call_socket(chain.dispatch)
        #: An answer that the ledger has not taken yet. No call follows until it has, or the rows would have a gap.
        self._unrecorded: CallResult | None = None

    def close(self) -> None:
        self._socket.close()

    def require_end(self, result: Result) -> None:
        chain, unanswered = self._state
        chain.require_end(result, unanswered.hash if unanswered else None)

    async def call(
        self, name: str, args: dict[str, Any], timeout_ms: int | None, on_output: OnOutput | None
    ) -> CallResult:
        """An earlier call without an answer is settled first: cancelled, unless it is over."""
        await self._record_answer()
        if earlier := self._state.unanswered:
            await self._send(earlier, CANCEL_CALL_ROUTE, _CANCEL_SECONDS, None)
        chain, dispatcher = self._state.chain, self._dispatcher
        fields = chain.next_fields() | {"call": name, "args": args, "nonce": secrets.token_hex(16)}
        fields |= {} if timeout_ms is None else {"timeoutMs": timeout_ms}
        async with dispatcher.refusals.waiting():
            with gate.refusing(fields | {"op": f"session.{name}"}):
                sent = SentCall(*CallRequest.hashed(fields), json.dumps(fields, ensure_ascii=False).encode())
        if ledger := dispatcher.ledger():
            await dispatcher.waiter.call(ledger.record_call, sent.request, sent.hash, chain.dispatch_hash)
        self._state = _State(chain, sent)
        return await self.resend(on_output)

    async def resend(self, on_output: OnOutput | None) -> CallResult:
        """Sends the unanswered call. If the caller is interrupted meanwhile, so is the call."""
        if (sent := self._state.unanswered) is None:
            raise RuntimeError("Every call of this session has its answer, so there is none to send again.")
        seconds = (sent.request.timeout_ms or DEFAULT_TIMEOUT_MS) / 1000 + PATIENCE_SECONDS
        try:
            return await self._send(sent, CALLS_ROUTE, seconds, on_output)
        except (GeneratorExit, WorkerError, EvidenceRejected):
            raise
        except BaseException:
            if self._state.unanswered:
                with contextlib.suppress(WorkerError, EvidenceRejected, LedgerError):
                    await self._send(sent, CANCEL_CALL_ROUTE, _CANCEL_SECONDS, None)
            raise

    async def _send(self, sent: SentCall, route: str, seconds: float, on_output: OnOutput | None) -> CallResult:
        dispatcher, ledger = self._dispatcher, self._dispatcher.ledger()
        events = EventReader(on_output, None, dispatcher.answer_max_bytes) if on_output else None
        try:
            data = await self._fetch(sent, route, seconds, events)
            # Checking a large answer would hold up the async client's event loop.
            is_large = len(data) > MIB
            chain, result = (
                await dispatcher.waiter.call(self._verify, data, sent) if is_large else self._verify(data, sent)
            )
        except (WorkerError, EvidenceRejected) as error:
            if ledger:
                with contextlib.suppress(LedgerError):  # its row stays pending
                    await dispatcher.waiter.call(ledger.record_call_failure, sent.hash, error)
            if isinstance(error, WorkerError) and error.problem and error.problem.status in (400, 413):
                self._state = _State(self._state.chain)  # it was not taken, and cancelling it would be refused too
            raise
        self._state, self._unrecorded = _State(chain), result
        await self._record_answer()
        if events:
            await events.show(events.transcript.rest_of(result.stdout_bytes, result.stderr_bytes))
        return result

    async def _fetch(self, sent: SentCall, route: str, seconds: float, events: EventReader | None) -> bytes:
        """Returns the answer's bytes, not yet verified."""
        if route == CALLS_ROUTE and not events and (data := await self._socket.ask(sent.body, seconds)) is not None:
            return data
        dispatcher = self._dispatcher
        call = Call(route, seconds, sent.request, sent.body, {"Accept": EVENT_STREAM} if events else {})
        read = events.read if events else lambda response: response.read(dispatcher.answer_max_bytes)
        return await dispatcher.sender.call(call, read, dispatcher.retry_seconds)

    async def _record_answer(self) -> None:
        if self._unrecorded and (ledger := self._dispatcher.ledger()):
            try:
                await self._dispatcher.waiter.call(ledger.record_call_result, self._unrecorded)
            except LedgerError as error:
                error.call = self._unrecorded
                raise
        self._unrecorded = None

    def _verify(self, data: bytes, sent: SentCall) -> tuple[Chain, CallResult]:
        return self._state.chain.verify(self._dispatcher.parse_answer(data), sent.request, sent.hash)
