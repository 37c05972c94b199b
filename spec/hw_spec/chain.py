"""Decides whether a session's calls may be believed: each receipt, their order, and the result that ends them. Pure."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from hw_spec.calls import CALL_PAYLOAD_TYPE, CallRequest, CallResult, Opening, call_statement
from hw_spec.dispatch import Dispatch
from hw_spec.errors import InputError
from hw_spec.hashing import canonical_digest, digest
from hw_spec.policy import Policy
from hw_spec.reasons import Reason
from hw_spec.result import Result
from hw_spec.rules import RULES, Evidence
from hw_spec.verifier import EvidenceRejected, Violation, bulk_violations, open_receipt, violations

_OPENING_FIELDS = frozenset(str(field.alias) for field in Opening.model_fields.values())
#: An opening is held to every rule that a result's fields of the same names are.
_OPENING_RULES = tuple(rule for rule in RULES if rule.location[0] in _OPENING_FIELDS)
_SAME_AS_IN_THE_CALL = ("org_id", "run_id", "op_id", "call_number", "previous", "call")


@dataclass(frozen=True)
class Chain:
    """The calls of one session that have been verified so far. Verifying another gives a longer chain."""

    dispatch: Dispatch
    dispatch_hash: str
    policy: Policy
    #: The `previous` of the next call.
    head: str
    length: int = 0

    @classmethod
    def of(cls, dispatch: Mapping[str, Any], policy: Policy) -> Self:
        """`dispatch` is exactly the one that opened the session, as parsed JSON."""
        dispatch_hash = canonical_digest(dict(dispatch))
        return cls(Dispatch.from_wire(dict(dispatch)), dispatch_hash, policy, head=dispatch_hash)

    def next_fields(self) -> dict[str, Any]:
        """The fields that make a call the next of this session."""
        ids = {"orgId": self.dispatch.org_id, "runId": self.dispatch.run_id, "opId": self.dispatch.op_id}
        owner = {"specialistId": self.dispatch.specialist_id} if self.dispatch.specialist_id else {}
        return {"schemaVersion": 2, **ids, **owner, "callNumber": self.length + 1, "previous": self.head}

    def verify(self, answer: object, call: CallRequest, call_hash: str) -> tuple[Self, CallResult]:
        """Raises EvidenceRejected unless `answer` is what a trusted host signed for `call`, as the next of this chain.

        `call` and its hash come from `CallRequest.hashed`, of exactly what was sent.
        """
        result, wire = _parse(answer)
        signed = open_receipt(result.receipt, self.policy.trusted_keys, CALL_PAYLOAD_TYPE)
        found = [*self._misplaced(result, call, call_hash), *_inconsistent(result, call), *self._unfit(result, wire)]
        if _statement(wire, call.nonce) != signed:
            found.append(Violation("receipt_mismatch", "receipt", "does not sign this answer to this call"))
        if found:
            raise EvidenceRejected(found)
        return replace(self, head=digest(signed), length=self.length + 1), result

    def require_end(self, result: Result, unanswered: str | None = None) -> None:
        """Raises EvidenceRejected unless a verified result names the end of this chain.

        `unanswered` is the hash of a next call that was sent, and whose answer has not come. It covers `previous`.
        """
        end = result.session
        if end is None:
            # Such as `interrupted`, which knows of no sandbox. The verifier lets no success be like that.
            is_named = result.status != "ok"
        elif end.call_count == self.length + 1:
            is_named = end.last_call_hash == unanswered
        else:
            is_named = (end.call_count, end.last_receipt_hash or self.dispatch_hash) == (self.length, self.head)
        if not is_named:
            message = f"does not end with the {self.length} calls that were verified: one is missing, or another's"
            raise EvidenceRejected([Violation("chain_broken", "session", message)])

    def _misplaced(self, result: CallResult, call: CallRequest, call_hash: str) -> Iterator[Violation]:
        if result.call_hash != call_hash or any(getattr(result, n) != getattr(call, n) for n in _SAME_AS_IN_THE_CALL):
            yield Violation("call_mismatch", "callHash", "is another call's; this one's is " + call_hash)
        if result.dispatch_hash != self.dispatch_hash or result.key != self.dispatch.key:
            yield Violation("session_mismatch", "dispatchHash", "is another session's")
        if result.call_number != self.length + 1:
            yield Violation("chain_broken", "callNumber", f"is {result.call_number}, but {self.length + 1} is next")
        if result.previous != self.head:
            yield Violation("chain_broken", "previous", "is not the hash of the receipt that came before")

    def _unfit(self, result: CallResult, wire: Mapping[str, Any]) -> Iterator[Violation]:
        if not self.policy.allow_sessions:
            yield Violation("session_not_allowed", "", "is a session's, and the policy lacks allowSessions = true")
        if result.mode != self.policy.mode:
            yield Violation("mode_mismatch", "mode", f"is {result.mode!r}, but the policy's is {self.policy.mode!r}")
        if (result.opening is None) == (result.call_number == 1):
            yield Violation("evidence_missing", "opening", "must be in the first call's receipt, and in no other")
        elif result.opening:
            evidence = Evidence(wire["opening"] | {"status": "ok", "payload": None}, set(), self.dispatch, self.policy)
            for code, location, check in _OPENING_RULES:
                if message := check(evidence, evidence.read(*location)):
                    yield Violation(code, ".".join(map(str, ("opening", *location))), str(message))
            if result.opening.idle_ms > (self.dispatch.args.get("idleMs") or result.opening.idle_ms):
                yield Violation("limit_looser", "opening.idleMs", "is longer than the dispatch's")


def _parse(answer: object) -> tuple[CallResult, Mapping[str, Any]]:
    if not isinstance(answer, dict):
        raise EvidenceRejected([Violation("field_invalid", "", "should be an object of named fields")])
    if found := bulk_violations(CallResult, answer):
        raise EvidenceRejected(found)
    try:
        return CallResult.from_wire(answer), answer
    except InputError:
        raise EvidenceRejected(
            [Violation("field_invalid", "", "does not have the fields of a call's answer")]
        ) from None


def _statement(wire: Mapping[str, Any], nonce: str | None) -> bytes | None:
    with contextlib.suppress(ValueError):  # text that is not Unicode
        return call_statement(wire, nonce)
    return None


def _inconsistent(result: CallResult, call: CallRequest) -> Iterator[Violation]:
    is_ok = result.status == "ok"
    if result.status != (Reason(result.reason).status if result.reason else "ok") or is_ok == bool(result.message):
        yield Violation("outcome_inconsistent", "status", "does not fit the reason and the message")
    if is_ok and (result.exit_code or result.signal or result.state_lost):
        yield Violation("outcome_inconsistent", "status", "is 'ok' beside a failed program or a lost state")
    if result.timeout_ms > (call.timeout_ms or result.timeout_ms):
        yield Violation("limit_looser", "timeoutMs", f"is {result.timeout_ms}, but the call's is {call.timeout_ms}")


def session_violations(
    result: object, dispatch: Mapping[str, Any], calls: Sequence[object], policy: Policy
) -> list[Violation]:
    """What a whole session would be rejected for. Each of `calls` is `{"call": what was sent, "result": its answer}`.

    The calls are judged up to the first that is rejected. Its fields are named as in `calls.2.previous`.
    """
    if found := violations(result, dispatch, policy):
        return found
    chain = Chain.of(dispatch, policy)
    for index, each in enumerate(calls):
        try:
            if not isinstance(each, dict):
                raise EvidenceRejected([Violation("field_invalid", "", "should be an object of named fields")])
            chain, _ = chain.verify(each.get("result"), *CallRequest.hashed(each.get("call")))
        except InputError as error:
            return _at(index, [Violation("call_invalid", "", f"answers a call that is not valid: {error}")])
        except EvidenceRejected as rejected:
            return _at(index, rejected.violations)
    try:
        chain.require_end(Result.from_wire(result))
    except EvidenceRejected as rejected:
        return rejected.violations
    return []


def _at(index: int, found: Iterable[Violation]) -> list[Violation]:
    return [replace(each, field=f"calls.{index}.{each.field}".removesuffix(".")) for each in found]
