"""The path of one dispatch from the gate on: record, send, verify, record. Both clients run this code."""

import contextlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hw_client import settings
from hw_client.errors import IdsTaken, LedgerError, WorkerError
from hw_client.exchanges import PATIENCE_SECONDS, Exchange, Sending
from hw_client.link import SMALL_ANSWER_BYTES, Answer, Call, Link, Tally
from hw_client.waiting import Waiter
from hw_spec.dispatch import Dispatch, OperationIds
from hw_spec.errors import InputError, refuse
from hw_spec.hashing import canonical_digest
from hw_spec.limits import MIB
from hw_spec.manifest import Manifest
from hw_spec.policy import Policy
from hw_spec.result import Result
from hw_spec.service import CANCEL_ROUTE, HEALTH_ROUTE, CancelAnswer, Health, Problem
from hw_spec.verifier import EvidenceRejected, Violation, verify
from hw_spec.wire import check_value_count, load_json, read_file

if TYPE_CHECKING:
    from hw_client.ledger import Ledger

_HEALTH_SECONDS = 60
_FAREWELL_SECONDS = 5
#: About what a small JSON value costs once it is parsed.
_BYTES_PER_VALUE = 64


class Core:
    def __init__(self, url: str, token: str, policy: Policy, options: settings.Options, waiter: Waiter) -> None:
        for name in options.keys() - settings.Options.__annotations__.keys():
            raise TypeError(f"unknown option {name!r}; use one of: {', '.join(settings.Options.__annotations__)}")
        options = settings.DEFAULTS | options
        self.link, self.waiter = Link(url, token, options["ca_file"], waiter), waiter
        self.policy = policy
        #: Takes the worker's word for its mode and its key.
        self.is_credulous = False
        self.manifest = None
        if path := options["manifest"]:
            self.manifest = Manifest.from_toml(read_file(Path(path)), os.fspath(path))
        self._retry_seconds, self._answer_max_bytes = options["retry_seconds"], options["answer_max_bytes"]
        self._ledger_given = options["ledger"] if "ledger" in options else settings.default_ledger(os.environ)
        self._ledger: Ledger | None = None

    def ledger(self) -> "Ledger | None":
        """Opened on first need. Of two threads that race here, one only wastes a connection."""
        if self._ledger is None and (given := self._ledger_given) is not None:
            from hw_client.ledger import Ledger

            self._ledger = given if isinstance(given, Ledger) else Ledger(given)
        return self._ledger

    def close(self) -> None:
        self.link.close()
        if self._ledger and self._ledger is not self._ledger_given:
            self._ledger.close()

    async def dispatch(self, dispatch: Dispatch, exchange: Exchange) -> Result:
        """`dispatch` has passed the gate."""
        body, sent, dispatch_hash = _serialise(dispatch)
        await self._require_keys()
        if self._ledger is None and self._ledger_given is not None:
            await self.waiter.call(self.ledger)
        ledger = self._ledger
        sending = Sending(self.link, self.waiter, dispatch, body, self._retry_seconds, self._answer_max_bytes)
        result, is_sent, may_have_run = None, False, False
        try:
            if ledger:
                may_have_run = await self.waiter.call(ledger.record_dispatch, dispatch, dispatch_hash, self.link.url)
            is_sent = True
            result = await self._verified(await exchange.send(sending), sent)
            await exchange.conclude(sending, result)
        except GeneratorExit:
            raise
        except BaseException as error:
            if isinstance(error, WorkerError):
                error.may_have_run |= may_have_run
            try:
                if is_sent and result is None and not isinstance(error, WorkerError | EvidenceRejected):
                    await self._abandon(dispatch)
            finally:
                if ledger and (is_sent or not isinstance(error, LedgerError)):
                    await self.waiter.call(_record, ledger, dispatch_hash, sending.tally, result, error)
            if isinstance(error, WorkerError):
                raise _with_dispatch(error, dispatch, result) from None
            raise
        if ledger:
            await self.waiter.call(_record, ledger, dispatch_hash, sending.tally, result, None)
        return result

    async def cancel(self, org_id: str, run_id: str, op_id: str) -> bool:
        ids = OperationIds.from_wire({"orgId": org_id, "runId": run_id, "opId": op_id})
        data = await self.link.call(
            Call(CANCEL_ROUTE, PATIENCE_SECONDS, ids, ids.to_json()), _small, self._retry_seconds
        )
        try:
            return CancelAnswer.from_json(data).cancelled
        except InputError as error:
            raise self._no_worker(error) from None

    async def health(self) -> Health:
        data = await self.link.call(Call(HEALTH_ROUTE, _HEALTH_SECONDS, statuses=(200, 503)), _small)
        try:
            health = Health.from_json(data)
            if self.is_credulous and health.mode and health.receipt_key:
                self.policy = Policy.from_wire(
                    {"policyVersion": 1, "mode": health.mode, "trustedKeys": [health.receipt_key]}
                )
        except InputError as error:
            raise self._no_worker(error) from None
        return health

    def _no_worker(self, error: InputError) -> WorkerError:
        return WorkerError(f"{self.link.url} answered, but not as a worker of this release does: {error}")

    async def _require_keys(self) -> None:
        """Nothing is run whose result could only be rejected."""
        if self.is_credulous and not self.policy.trusted_keys:
            await self.health()
            if not self.policy.trusted_keys:
                problem = Problem.of(503, "Its supervisor is not available. Try again shortly.")
                raise WorkerError(f"The worker answered 503: {problem.detail}", problem)
        if not self.policy.trusted_keys:
            raise refuse(
                "policy",
                "it trusts no key, so every result would be rejected; pass a policy or set SANDBOX_POLICY, with the "
                "line that `hw-supervisor key` prints in trustedKeys. `hw-sandbox up` writes one for development",
            )

    async def _verified(self, data: bytes, sent: dict[str, Any]) -> Result:
        policy = self.policy
        try:
            return await self.waiter.call(self._verify, data, sent) if len(data) > MIB else self._verify(data, sent)
        except EvidenceRejected:
            if self.is_credulous:
                # Its owner may have restarted the supervisor with another mode or root.
                with contextlib.suppress(WorkerError):
                    await self.health()
            if self.policy == policy:
                raise
        return self._verify(data, sent)

    def _verify(self, data: bytes, sent: dict[str, Any]) -> Result:
        try:
            check_value_count(data, self._answer_max_bytes // _BYTES_PER_VALUE)
            answer = load_json(data)
        except InputError as error:
            raise EvidenceRejected([Violation("field_invalid", "", f"cannot be read: {error}")]) from None
        return verify(answer, sent, self.policy)

    async def _abandon(self, dispatch: Dispatch) -> None:
        """Nobody will take the result. Should this fail, the hang-up ends the operation a little later."""
        ids = OperationIds(org_id=dispatch.org_id, run_id=dispatch.run_id, op_id=dispatch.op_id)
        with contextlib.suppress(WorkerError):
            await self.link.call(Call(CANCEL_ROUTE, _FAREWELL_SECONDS, ids, ids.to_json()), _small)


async def _small(answer: Answer) -> bytes:
    return await answer.whole(SMALL_ANSWER_BYTES)


def _serialise(dispatch: Dispatch) -> tuple[bytes, dict[str, Any], str]:
    """The bytes that every attempt sends, the same as the verifier reads them, and their `dispatchHash`."""
    try:
        body = dispatch.as_sent()
        sent = json.loads(body)
        return body, sent, canonical_digest(sent)
    except (ValueError, RecursionError):
        raise refuse("args", "has no RFC 8785 form; send JSON values, valid Unicode and integers below 2^53") from None


def _with_dispatch(error: WorkerError, dispatch: Dispatch, result: Result | None) -> WorkerError:
    if result is None and error.problem and error.problem.status == 409:
        taken = IdsTaken(
            f"{error} This dispatch did not run. Even the same request is another dispatch with a new nonce: to get a "
            "result again after a crash, store what prepare() returns and send that. To run anew, choose another opId.",
            error.problem,
        )
        taken.may_have_run, error = error.may_have_run, taken
    error.dispatch = dispatch
    return error


def _record(
    ledger: "Ledger", dispatch_hash: str, tally: Tally, result: Result | None, error: BaseException | None
) -> None:
    try:
        _record_outcome(ledger, dispatch_hash, tally, result, error)
    except LedgerError as failure:
        if error is None:
            failure.result = result
            raise
        # The caller must still learn of a rejection, or of its own cancellation.
        error.add_note(f"Its row is still pending. {failure}")


def _record_outcome(
    ledger: "Ledger", dispatch_hash: str, tally: Tally, result: Result | None, error: BaseException | None
) -> None:
    if isinstance(error, EvidenceRejected):
        ledger.record_rejection(dispatch_hash, error.violations)
    elif result:
        ledger.record_result(dispatch_hash, result, may_have_run_before=tally.requests - tally.refusals > 1)
    elif not isinstance(error, WorkerError):
        ledger.record_no_result(dispatch_hash, "cancelled", "abandoned")
    elif error.problem:
        reason = f"http_{error.problem.status}"
        ledger.record_no_result(dispatch_hash, "failed" if error.may_have_run else "blocked", reason)
    else:
        ledger.record_no_result(dispatch_hash, "failed", "no_answer")
