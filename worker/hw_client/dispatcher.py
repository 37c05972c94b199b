"""The path of one dispatch from the gate on: record it, send it, verify its result, record that.

The sync client and the async client both run this code.
"""

import contextlib
import json
import logging
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hw_client import gate, settings, versions
from hw_client.errors import IdsTaken, LedgerError, MayHaveRunTwice, WorkerError
from hw_client.exchanges import PATIENCE_SECONDS, Delivery, Exchange
from hw_client.refusals import RefusalRecorder
from hw_client.sender import SMALL_ANSWER_BYTES, Attempts, Call, Sender
from hw_client.transport import Response
from hw_client.versions import Prepared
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

#: Is given each dispatch just before it is recorded and sent.
OnDispatch = Callable[[Dispatch], object]

_HEALTH_SECONDS = 60
_ABANDON_SECONDS = 5
#: About what a small JSON value costs once it is parsed.
_BYTES_PER_VALUE = 64
#: These change nothing but their own worker's files. Any other may run a program, since a manifest can add names.
_FILE_OPERATIONS = (
    *("artifact_download", "artifact_list", "artifact_read", "artifact_upload", "artifact_write"),
    *("folder_export", "folder_import", "folder_move", "folder_remove", "run_close"),
)

_log = logging.getLogger("hw_client")


class Dispatcher:
    def __init__(self, url: str, token: str, policy: Policy, options: settings.Options, waiter: Waiter) -> None:
        for name in options.keys() - settings.Options.__annotations__.keys():
            raise TypeError(f"unknown option {name!r}; use one of: {', '.join(settings.Options.__annotations__)}")
        options = settings.DEFAULTS | options
        self.sender, self.waiter = Sender(url, token, options["ca_file"], waiter), waiter
        self.policy = policy
        #: True to take the worker's word for its mode and its key.
        self.trusts_worker = False
        self.manifest = None
        if path := options["manifest"]:
            self.manifest = Manifest.from_toml(read_file(Path(path)), os.fspath(path))
        self.retry_seconds, self.answer_max_bytes = options["retry_seconds"], options["answer_max_bytes"]
        self._ledger_given = options["ledger"] if "ledger" in options else settings.default_ledger(os.environ)
        self._ledger: Ledger | None = None
        self._versions = versions.VersionMemory()
        self.refusals = RefusalRecorder(self.ledger, self.sender.url, waiter)

    def ledger(self) -> "Ledger | None":
        """Opens the ledger when it is first needed. Of two threads that race here, one only wastes a connection."""
        if self._ledger is None and (given := self._ledger_given) is not None:
            from hw_client.ledger import Ledger

            self._ledger = given if isinstance(given, Ledger) else Ledger(given)
        return self._ledger

    def close(self) -> None:
        self.sender.close()
        if self._ledger and self._ledger is not self._ledger_given:
            self._ledger.close()

    def prepare(self, request: gate.Request) -> Prepared:
        """The caller records a refusal, with `refusals`, since only it knows whether it may block."""
        with gate.refusing(request):
            return versions.prepare(request, self.policy, self.manifest)

    async def dispatch(self, prepared: Prepared, exchange: Exchange, on_dispatch: OnDispatch | None = None) -> Result:
        """Sends a dispatch in the newest version that it may have, and steps down if the worker refuses that."""
        await self.require_keys()
        if self._ledger is None and self._ledger_given is not None:
            await self.waiter.call(self.ledger)
        announce = on_dispatch or (lambda dispatch: None)
        if newer := self._versions.newer_form(prepared):
            announce(newer)
            delivery = await self._delivery(newer)
            try:
                return await self._perform(delivery, exchange)
            except WorkerError as error:
                if not delivery.attempts.sent:
                    announce(prepared.dispatch)
                    await self._replace_unsent(error, delivery, prepared.dispatch)
                if error.may_have_run or not versions.is_version_refusal(error):
                    raise
            _log.info("sending %s in schemaVersion %d instead", newer.key, prepared.dispatch.schema_version)
        announce(prepared.dispatch)
        return await self._perform(await self._delivery(prepared.dispatch), exchange)

    async def cancel(self, org_id: str, run_id: str, op_id: str) -> bool:
        ids = OperationIds.from_wire({"orgId": org_id, "runId": run_id, "opId": op_id})
        call = Call(CANCEL_ROUTE, PATIENCE_SECONDS, ids, ids.to_json())
        data = await self.sender.call(call, _read_small, self.retry_seconds)
        try:
            return CancelAnswer.from_json(data).cancelled
        except InputError as error:
            raise self._not_a_worker(error) from None

    async def health(self) -> Health:
        data = await self.sender.call(Call(HEALTH_ROUTE, _HEALTH_SECONDS, statuses=(200, 503)), _read_small)
        try:
            health = Health.from_json(data)
            if self.trusts_worker and health.mode and health.receipt_key:
                self.policy = Policy.from_wire(
                    {
                        "policyVersion": 1,
                        "mode": health.mode,
                        "trustedKeys": [health.receipt_key],
                        "allowSessions": True,
                    }
                )
        except InputError as error:
            raise self._not_a_worker(error) from None
        return health

    async def _delivery(self, dispatch: Dispatch) -> Delivery:
        async with self.refusals.waiting():
            with gate.refusing(dispatch):
                body, sent, dispatch_hash = _serialise(dispatch)
        limits = self.retry_seconds, self.answer_max_bytes
        return Delivery(self.sender, self.waiter, dispatch, body, sent, dispatch_hash, *limits)

    async def _perform(self, delivery: Delivery, exchange: Exchange) -> Result:
        """Records one dispatch, sends it, verifies its result, and records how it ended."""
        ledger, dispatch = self._ledger, delivery.dispatch
        result, is_recorded, may_have_run_before = None, False, False
        try:
            if ledger:
                record = ledger.record_dispatch
                may_have_run_before = await self.waiter.call(record, dispatch, delivery.hash, self.sender.url)
            is_recorded = True
            result = await self._verified(await exchange.send(delivery), delivery.sent)
            await exchange.conclude(delivery, result)
        except GeneratorExit:
            raise
        except BaseException as error:
            if isinstance(error, WorkerError):
                error.may_have_run |= may_have_run_before or result is not None
            try:
                if is_recorded and result is None and not isinstance(error, WorkerError | EvidenceRejected):
                    await self._abandon(dispatch)
            finally:
                if ledger and (is_recorded or not isinstance(error, LedgerError)):
                    await self.waiter.call(_record, ledger, delivery.hash, delivery.attempts, result, error)
            if isinstance(error, WorkerError):
                raise self._explained(error, dispatch, result) from None
            raise
        if ledger:
            await self.waiter.call(_record, ledger, delivery.hash, delivery.attempts, result, None)
        if (may_have_run_before or delivery.attempts.not_refused > 1) and self._could_run_elsewhere(delivery):
            warnings.warn(MayHaveRunTwice(result), stacklevel=1)
        return result

    def _could_run_elsewhere(self, delivery: Delivery) -> bool:
        """One worker never runs a dispatch twice, and only the worker that has its storeId runs one that has that."""
        is_fleet = len(self.policy.trusted_keys) > 1 or delivery.attempts.met_a_balancer
        return is_fleet and not delivery.dispatch.store_id and delivery.dispatch.op not in _FILE_OPERATIONS

    def _explained(self, error: WorkerError, dispatch: Dispatch, result: Result | None) -> WorkerError:
        """Adds the dispatch to an error, and advice where the worker's own words would mislead."""
        if versions.is_version_refusal(error):
            self._versions.note_refusal()
            error.args = (versions.explain_refusal(error, dispatch, self.policy),)
        elif result is None and error.problem and error.problem.status == 409:
            taken = IdsTaken(
                f"{error} This dispatch did not run. Even the same request is another dispatch with a new nonce: to "
                "get a result again after a crash, store what prepare() returns and send that. To run anew, choose "
                "another opId.",
                error.problem,
            )
            taken.may_have_run, error = error.may_have_run, taken
        error.dispatch = dispatch
        return error

    async def _replace_unsent(self, error: WorkerError, unsent: Delivery, older: Dispatch) -> None:
        """Gives the error, and the row, the older form of a dispatch that never left this process.

        The caller may send the error's dispatch again later, and it is not known which version the worker speaks.
        """
        if self._ledger:
            try:
                await self.waiter.call(self._ledger.replace_unsent, unsent.hash, (await self._delivery(older)).hash)
            except LedgerError:
                return  # the error keeps the dispatch that the row names
        error.dispatch = older

    def _not_a_worker(self, error: InputError) -> WorkerError:
        return WorkerError(f"{self.sender.url} answered, but not as a worker of this release does: {error}")

    async def require_keys(self) -> None:
        """Refuses to send anything while the policy trusts no key, since every result would be rejected."""
        if self.trusts_worker and not self.policy.trusted_keys:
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
            # Checking a large result would hold up the async client's event loop.
            return await self.waiter.call(self._verify, data, sent) if len(data) > MIB else self._verify(data, sent)
        except EvidenceRejected:
            if self.trusts_worker:
                # Its owner may have restarted the supervisor with another mode or root.
                with contextlib.suppress(WorkerError):
                    await self.health()
            if self.policy == policy:
                raise
        return self._verify(data, sent)

    def _verify(self, data: bytes, sent: dict[str, Any]) -> Result:
        return verify(self.parse_answer(data), sent, self.policy)

    def parse_answer(self, data: bytes) -> object:
        try:
            check_value_count(data, self.answer_max_bytes // _BYTES_PER_VALUE)
            return load_json(data)
        except InputError as error:
            raise EvidenceRejected([Violation("field_invalid", "", f"cannot be read: {error}")]) from None

    async def _abandon(self, dispatch: Dispatch) -> None:
        """Cancels an operation whose result nobody will take. Should this fail, the hang-up ends it a little later."""
        ids = OperationIds(org_id=dispatch.org_id, run_id=dispatch.run_id, op_id=dispatch.op_id)
        with contextlib.suppress(WorkerError):
            await self.sender.call(Call(CANCEL_ROUTE, _ABANDON_SECONDS, ids, ids.to_json()), _read_small)


async def _read_small(response: Response) -> bytes:
    return await response.read(SMALL_ANSWER_BYTES)


def _serialise(dispatch: Dispatch) -> tuple[bytes, dict[str, Any], str]:
    """Returns the bytes that every attempt sends, the same as the verifier reads them, and their `dispatchHash`."""
    try:
        body = dispatch.as_sent()
        sent = json.loads(body)
        return body, sent, canonical_digest(sent)
    except (ValueError, RecursionError):
        raise refuse("args", "has no RFC 8785 form; send JSON values, valid Unicode and integers below 2^53") from None


def _record(
    ledger: "Ledger", dispatch_hash: str, attempts: Attempts, result: Result | None, error: BaseException | None
) -> None:
    """Records how a dispatch ended. A failure of the ledger never hides `error`."""
    try:
        _record_outcome(ledger, dispatch_hash, attempts, result, error)
    except LedgerError as failure:
        if error is None:
            failure.result = result
            raise
        # The caller must still learn of a rejection, or of its own cancellation.
        error.add_note(f"Its row is still pending. {failure}")


def _record_outcome(
    ledger: "Ledger", dispatch_hash: str, attempts: Attempts, result: Result | None, error: BaseException | None
) -> None:
    if isinstance(error, EvidenceRejected):
        ledger.record_rejection(dispatch_hash, error.violations)
    elif result:
        ledger.record_result(dispatch_hash, result, may_have_run_before=attempts.not_refused > 1)
    elif not isinstance(error, WorkerError):
        ledger.record_no_result(dispatch_hash, "cancelled", "abandoned")
    elif error.problem:
        reason = f"http_{error.problem.status}"
        ledger.record_no_result(dispatch_hash, "failed" if error.may_have_run else "blocked", reason)
    else:
        ledger.record_no_result(dispatch_hash, "failed", "no_answer")
