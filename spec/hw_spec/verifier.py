"""Decides whether a result may be believed. Pure: the result, the dispatch and the policy are all that it reads."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from hw_spec.bulk import bulk_faults
from hw_spec.dispatch import Dispatch
from hw_spec.dsse import Envelope, NotAuthentic, UntrustedKey
from hw_spec.egress import NEW_EGRESS_REASONS
from hw_spec.errors import InputError
from hw_spec.hashing import canonical, canonical_digest
from hw_spec.limits import LimitOverrides
from hw_spec.policy import Policy
from hw_spec.reasons import NEW_REASONS
from hw_spec.receipt import PAYLOAD_TYPE, statement
from hw_spec.result import NEW_FIELDS, Result, Usage
from hw_spec.rules import RULES, Evidence, Location, Unreadable
from hw_spec.text import inert
from hw_spec.versions import EGRESS_LISTS, NEWEST
from hw_spec.wire import WireModel, load_json

_MAX_SHOWN = 20
_MAX_LISTED = 100
_HOW_TO_TRUST = "run `hw-supervisor key` on the sandbox host, and add the line that it prints to trustedKeys"
_ALL_FIELDS = tuple(str(field.alias) for field in Result.model_fields.values())
#: The fields of a result, by its version.
_FIELDS = {1: tuple(name for name in _ALL_FIELDS if name not in NEW_FIELDS), NEWEST: _ALL_FIELDS}
#: The models let Python code leave these out. A result on the wire has them all.
_DEFAULTED: dict[Location, list[str]] = {
    parent: [str(field.alias) for field in model.model_fields.values() if not field.is_required()]
    for parent, model in (((), Result), (("usage",), Usage))
}
#: What a value without an RFC 8785 form raises.
_NOT_CANONICAL = (ValueError, RecursionError)
#: What is wrong with the shape of a result: where, the violation's code, and its message.
_Fault = tuple[Location, str, str]


@dataclass(frozen=True)
class Violation:
    """`field` is a path such as `limits.timeoutMs`, or empty for the whole. No message quotes a program's output."""

    code: str
    field: str
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.field or 'the result'} {self.message}"


class EvidenceRejected(Exception):
    """The result must be treated as unsandboxed. It is not attached, so that its output cannot be used by mistake."""

    def __init__(self, violations: Iterable[Violation]) -> None:
        self.violations = list(violations)
        super().__init__(self.violations)

    def __str__(self) -> str:
        more = len(self.violations) - _MAX_SHOWN
        shown = [*map(str, self.violations[:_MAX_SHOWN]), *([f"and {more} more"] if more > 0 else [])]
        return "the evidence was rejected: " + "; ".join(shown)


def verify(result: object, dispatch: Mapping[str, Any], policy: Policy) -> Result:
    """The result, if its evidence holds. That does not make it a success: look at its `status`.

    `result` and `dispatch` are parsed JSON, and the dispatch is exactly the one that was sent.
    """
    parsed, found = _judge(result, dispatch, policy)
    if found or parsed is None:
        raise EvidenceRejected(found)
    return parsed.model_copy(update={"payload": _as_signed(parsed.payload)}) if parsed.payload else parsed


def violations(result: object, dispatch: Mapping[str, Any], policy: Policy) -> list[Violation]:
    """What `verify` would reject the result for, up to a hundred."""
    return _judge(result, dispatch, policy)[1]


def audit(receipt: object, trusted_keys: Iterable[str], payload_type: str = PAYLOAD_TYPE) -> dict[str, Any]:
    """What a trusted host signed. It needs neither the dispatch nor the output, and applies no policy."""
    if bulk_violations(Envelope, receipt):
        raise EvidenceRejected([Violation("receipt_invalid", "receipt", "is malformed: it holds too much")])
    try:
        signed = load_json(open_receipt(Envelope.from_wire(receipt), list(trusted_keys), payload_type))
    except InputError as error:
        raise EvidenceRejected([Violation("receipt_invalid", "receipt", f"is malformed: {error}")]) from None
    if not isinstance(signed, dict):
        raise EvidenceRejected([Violation("receipt_invalid", "receipt", "does not sign a result")])
    return signed


def _judge(result: object, sent: Mapping[str, Any], policy: Policy) -> tuple[Result | None, list[Violation]]:
    if not isinstance(result, dict):
        return None, [Violation("field_invalid", "", "should be an object of named fields")]
    if found := bulk_violations(Result, result):
        return None, found
    of_the_dispatch: list[Violation] = []
    dispatch, dispatch_hash = _read_dispatch(sent, of_the_dispatch)
    # The dispatch decides the version, so that a result cannot choose the rules that it is held to.
    version = dispatch.schema_version if dispatch else NEWEST if result.get("schemaVersion") == NEWEST else 1
    parsed, faults = _parse(result, version)
    found = [Violation(code, _dotted(location), message) for location, code, message in faults] + of_the_dispatch
    faulty = {location for location, _, _ in faults}

    if dispatch and ("dispatchHash",) not in faulty and result.get("dispatchHash") != dispatch_hash:
        found.append(
            Violation("dispatch_mismatch", "dispatchHash", "is another dispatch's; this one's is " + dispatch_hash)
        )
    evidence = Evidence(result, faulty, dispatch, policy)
    for code, location, check in RULES:
        try:
            if message := check(evidence, evidence.read(*location)):
                found.append(Violation(code, _dotted(location), str(message)))
        except Unreadable:
            continue

    invalid = {location[0] for location in faulty if location}
    if "receipt" not in invalid:
        try:
            signed = open_receipt(
                parsed.receipt if parsed else Envelope.from_wire(result["receipt"]), policy.trusted_keys
            )
        except EvidenceRejected as rejected:
            found += rejected.violations
        else:
            if dispatch:
                found += _receipt_mismatches(result, _FIELDS[version], invalid, signed, dispatch.nonce)
    return parsed, found[:_MAX_LISTED]


def bulk_violations(model: type[WireModel], value: object) -> list[Violation]:
    """Faults in a value that is too large to be left to pydantic."""
    faults = map(_fault, itertools.islice(bulk_faults(model, value), _MAX_LISTED))
    return [Violation(code, _dotted(location), message) for location, code, message in faults]


def _as_signed(value: Any) -> Any:
    """`value` with whole floats as integers. RFC 8785 writes 3.0 as 3, so a worker could swap the two unnoticed."""
    if isinstance(value, dict):
        return dict(zip(value, map(_as_signed, value.values()), strict=True))
    if isinstance(value, list):
        return list(map(_as_signed, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _parse(result: dict[str, Any], version: int) -> tuple[Result | None, list[_Fault]]:
    """The model if there can be one, and each way in which the result lacks the shape that `version` gives it."""
    parsed, faults = _validate(result)
    if version == 1:
        faults = [fault for fault in faults if not fault[0] or fault[0][0] not in NEW_FIELDS]
        faults += _newer_than_version_1(result)
    if type(said := result.get("schemaVersion")) is int and said in _FIELDS and said != version:
        faults.append((("schemaVersion",), "field_invalid", f"is {said}, but the dispatch's is {version}"))
    return parsed, faults


def _validate(result: dict[str, Any]) -> tuple[Result | None, list[_Fault]]:
    """The model if there can be one, and the faults that the result has as one of the newest version."""
    try:
        parsed, faults = Result.model_validate(result, by_alias=True, by_name=False), []
    except ValidationError as error:
        parsed, faults = None, [_fault(detail) for detail in error.errors(include_url=False, include_input=False)]
        # pydantic gives up on an object at a key that is not Unicode, so none of its fields has been checked.
        if any(not location for location, _, _ in faults):
            return None, faults + _validate({name: result[name] for name in _ALL_FIELDS if name in result})[1]
    for parent, names in _DEFAULTED.items():
        if isinstance(holder := result.get(str(parent[0])) if parent else result, dict):
            faults += [((*parent, name), "field_missing", "is missing") for name in names if name not in holder]
    return parsed, faults


def _newer_than_version_1(result: dict[str, Any]) -> Iterator[_Fault]:
    """The fields and reasons that only version 2 has. The result may be malformed in any other way too."""
    for name in NEW_FIELDS:
        if name in result:
            yield (name,), "field_unknown", "is not a field of a version 1 result"
    if _gives_one_of(NEW_REASONS, result):
        yield ("reason",), "field_invalid", "is not a reason of version 1"
    egress = result.get("egress")
    for name in EGRESS_LISTS:
        hosts = egress.get(name) if isinstance(egress, dict) else None
        for index, host in enumerate(hosts if isinstance(hosts, list) else ()):
            if _gives_one_of(NEW_EGRESS_REASONS, host):
                yield ("egress", name, index, "reason"), "field_invalid", "is not a reason of version 1"


def _gives_one_of(reasons: Mapping[str, str], holder: object) -> bool:
    return isinstance(holder, dict) and isinstance(reason := holder.get("reason"), str) and reason in reasons


def _fault(detail: ErrorDetails) -> _Fault:
    location = detail["loc"]
    if detail["type"] == "missing":
        return location, "field_missing", "is missing"
    if detail["type"] == "extra_forbidden":
        advice = LimitOverrides.refused_names.get(str(location[-1]))
        return location, "field_unknown", "is not a field of a result" + (f": {advice}" if advice else "")
    if detail["type"] == "model_type":
        return location, "field_invalid", "should be an object of named fields"
    cause = detail.get("ctx", {}).get("error") or detail["msg"].removeprefix("Input ")
    return location, "field_invalid", f"is not valid: {cause}"


def _dotted(location: Location) -> str:
    return ".".join(inert(str(step)[:80]).replace("\n", "\\n") for step in location)


def _read_dispatch(sent: Mapping[str, Any], found: list[Violation]) -> tuple[Dispatch | None, str]:
    try:
        value = dict(sent) if isinstance(sent, Mapping) else sent
        return Dispatch.from_wire(value), canonical_digest(value)
    except _NOT_CANONICAL as error:
        cause = error if isinstance(error, InputError) else "it has no RFC 8785 form"
        found.append(
            Violation("dispatch_invalid", "", f"cannot be the answer to a dispatch that is not valid: {cause}")
        )
        return None, ""


def open_receipt(receipt: Envelope, trusted_keys: Sequence[str], payload_type: str = PAYLOAD_TYPE) -> bytes:
    """The bytes that a trusted key has signed as this type. Raises EvidenceRejected."""
    try:
        return receipt.open(payload_type, trusted_keys)
    except UntrustedKey:
        cause = "is signed by a key that is not trusted" if trusted_keys else "cannot be checked, as no key is trusted"
        violation = Violation("receipt_untrusted", "receipt", f"{cause}; {_HOW_TO_TRUST}")
    except NotAuthentic as error:
        violation = Violation("receipt_invalid", "receipt", f"is not authentic: {error}")
    raise EvidenceRejected([violation])


def _receipt_mismatches(
    result: dict[str, Any], fields: Sequence[str], invalid: Set[str | int], signed: bytes, nonce: str | None
) -> Iterator[Violation]:
    """Yields nothing only if the result gives exactly the signed bytes. Otherwise it names the fields that differ."""
    valid = [name for name in fields if name not in invalid]
    whole = len(valid) == len(fields) == len(result)
    if whole and _statement(result, nonce) == signed:
        return
    try:
        theirs = dict(json.loads(signed))
    except (TypeError, *_NOT_CANONICAL):
        theirs = {}
    changed = [name for name in valid if name != "receipt" and not _is_signed(name, result[name], theirs, nonce)]
    for name in changed:
        yield Violation("receipt_mismatch", name, "is not what the supervisor signed for this dispatch")
    if whole and not changed:
        yield Violation("receipt_mismatch", "receipt", "signs more than this result, or is not in RFC 8785 form")


def _statement(result: Mapping[str, Any], nonce: str | None) -> bytes | None:
    try:
        return statement(result, nonce)
    except _NOT_CANONICAL:
        return None


def _is_signed(name: str, value: object, theirs: dict[str, Any], nonce: str | None) -> bool:
    try:
        ours = json.loads(statement(dict.fromkeys(_ALL_FIELDS) | {name: value}, nonce))
        return name in theirs and canonical(ours[name]) == canonical(theirs[name])
    except _NOT_CANONICAL:
        return False
