"""A session's life: the request that stays open for all of it, and the way each call is sent."""

import contextlib
import json
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Future, InvalidStateError
from typing import Any

from hw_client.call_sender import CallSender
from hw_client.errors import CallFailed, OperationFailed, SessionEnded, WorkerError
from hw_client.exchanges import PATIENCE_SECONDS, Delivery, EventReader, Exchange, OnOutput
from hw_client.run_core import RunCore
from hw_client.sender import Call
from hw_client.versions import Prepared
from hw_client.waiting import Turns
from hw_spec.calls import CallResult, Opening
from hw_spec.chain import Chain
from hw_spec.dispatch import Dispatch
from hw_spec.errors import refuse
from hw_spec.result import Result
from hw_spec.service import EVENT_STREAM, OPS_ROUTE
from hw_spec.verifier import EvidenceRejected

_LONGEST_LIFE_SECONDS = 86_400


class _SessionExchange(Exchange):
    """Keeps the dispatch's request open. The supervisor takes a hang-up of it for a client that has vanished."""

    def __init__(self, calls: CallSender, opened: Future[None]) -> None:
        self._calls, self._opened = calls, opened

    async def send(self, delivery: Delivery) -> bytes:
        events = EventReader(lambda _: None, None, delivery.answer_max_bytes)
        events.on_open = lambda: _settle(self._opened)
        seconds = _LONGEST_LIFE_SECONDS + PATIENCE_SECONDS
        call = Call(OPS_ROUTE, seconds, delivery.dispatch, delivery.body, {"Accept": EVENT_STREAM})
        return await delivery.send(call, events.read)

    def vet(self, result: Result) -> None:
        self._calls.require_end(result)


class SessionCore:
    """Threads or tasks may share a session. Its calls go one at a time, in the order in which they were made."""

    def __init__(self, run: RunCore[Any], args: dict[str, Any], fields: Mapping[str, Any]) -> None:
        self._run, self._args, self._fields = run, args, fields
        self._dispatcher, self._waiter = run._dispatcher, run._dispatcher.waiter
        self._turns = Turns()
        self._is_over = False
        self._ended: Future[None] = Future()
        self._outcome: Result | BaseException | None = None
        #: The dispatch that has opened it, and how its sandbox is confined. Both are set once it is open.
        self.dispatch: Dispatch
        self.opening: Opening
        self._ended.set_running_or_notify_cancel()  # so that a waiter who is cancelled does not cancel it for the rest

    @property
    def result(self) -> Result | None:
        """The operation's verified result, once the session has ended. It is `ok` only if it was closed."""
        return self._outcome if isinstance(self._outcome, Result) else None

    @property
    def has_ended(self) -> bool:
        """Also if its result was lost or rejected."""
        return self._is_over

    async def _open(self) -> None:
        """Raises OperationFailed if the session is denied."""
        await self._dispatcher.require_keys()
        policy, run = self._dispatcher.policy, self._run
        if not policy.allow_sessions:
            raise refuse(
                "policy", "it accepts no session; add allowSessions = true, once you have read docs/sessions.md"
            )
        life = {"timeoutMs": policy.ceilings.timeout_ms} if policy.ceilings.timeout_ms else {}
        limits = life | dict(self._fields.get("limits") or {})
        opened: Future[None] = Future()
        async with self._dispatcher.refusals.waiting(), run._turn():
            prepared = run._prepare(
                "session", self._args, **{"schema_version": 2, **self._fields, "limits": limits or None}
            )
            self.dispatch = prepared.dispatch
            self._calls = CallSender(self._dispatcher, Chain.of(json.loads(self.dispatch.as_sent()), policy))
            self._holder = self._waiter.start(self._hold(prepared, opened))
            try:
                await self._waiter.result(opened)
                if self._ended.done():
                    raise OperationFailed(await self._result())
                first = succeeded(await self._call("open", {}))
            except GeneratorExit:
                raise
            except BaseException:
                await self._abandon()
                raise
            if first.opening:
                self.opening, run.store_id = first.opening, first.opening.store_id or run.store_id
            run._sessions.add(self)
            if self._is_over:  # it has ended since that call
                run._sessions.discard(self)

    async def _hold(self, prepared: Prepared, opened: Future[None]) -> None:
        try:
            self._outcome = await self._run._perform(prepared, _SessionExchange(self._calls, opened))
        except Exception as error:
            self._outcome = error
        finally:
            self._is_over = True
            self._calls.close()
            self._run._sessions.discard(self)
            _settle(self._ended)
            _settle(opened)

    async def _result(self) -> Result:
        await self._waiter.result(self._ended)
        if isinstance(self._outcome, Result):
            return self._outcome
        raise self._outcome or WorkerError("The session was cancelled with its event loop, and has no result here.")

    async def _call(
        self, name: str, args: dict[str, Any], timeout_ms: int | None = None, on_output: OnOutput | None = None
    ) -> CallResult:
        async with self._turns.take(self._waiter):
            return await self._call_in_turn(name, args, timeout_ms, on_output)

    async def _call_in_turn(
        self, name: str, args: dict[str, Any], timeout_ms: int | None = None, on_output: OnOutput | None = None
    ) -> CallResult:
        async with self._while_open():
            return await self._calls.call(name, args, timeout_ms, on_output)

    async def _resend(self, *, on_output: OnOutput | None = None) -> CallResult:
        """After a WorkerError: sends that call again. It runs at most once, and its answer is the same."""
        async with self._turns.take(self._waiter), self._while_open():
            return await self._calls.resend(on_output)

    @contextlib.asynccontextmanager
    async def _while_open(self) -> AsyncIterator[None]:
        """A session whose chain cannot go on is ended, so that its result says why."""
        if not hasattr(self, "_calls"):
            raise RuntimeError("This session has not been opened; use `async with run.session()`, or await it.")
        if not self._ended.done():
            try:
                yield
                return
            except EvidenceRejected:
                await self._abandon()
                raise
            except WorkerError as error:
                if not (error.problem and error.problem.status == 409):
                    raise
            await self._cancel()
        raise SessionEnded(await self._result())

    async def _close(self) -> Result:
        """Ends the session, and returns its verified result whatever its status. Safe to repeat."""
        try:
            succeeded(await self._call("close", {}))
        except SessionEnded:
            pass
        except GeneratorExit:
            raise
        except BaseException:
            await self._abandon()
            raise
        return await self._result()

    async def _cancel(self) -> Result:
        """Ends the session at once, also during a call. Its files are kept, and its result is `cancelled`."""
        if not self._ended.done():
            await self._dispatcher.cancel(*self.dispatch.key)
        return await self._result()

    async def _abandon(self) -> None:
        """Should this fail, the idle limit ends the session."""
        with contextlib.suppress(Exception):
            await self._cancel()

    async def _close_after_block(self, error: BaseException | None) -> None:
        """A failure to close never hides the error that ended the block."""
        if error is None:
            await self._close()
        elif not isinstance(error, GeneratorExit):
            with contextlib.suppress(Exception):
                await self._close()


def succeeded(call: CallResult) -> CallResult:
    if call.status != "ok":
        raise CallFailed(call)
    return call


def _settle(future: Future[None]) -> None:
    with contextlib.suppress(InvalidStateError):
        future.set_result(None)
