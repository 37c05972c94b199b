"""The checks of a call's answer that no real supervisor gives cause for. The fixtures have the rest."""

import json
from pathlib import Path

import pytest

from hw_probes.fixtures.cases import GONE
from hw_probes.fixtures.derive import edited, paths
from hw_spec.calls import CALL_PAYLOAD_TYPE, CallRequest, call_statement
from hw_spec.chain import Chain, session_violations
from hw_spec.dsse import SigningKey
from hw_spec.hashing import canonical_digest
from hw_spec.policy import Policy
from hw_spec.verifier import EvidenceRejected, audit, violations

CASE = Path(__file__).parents[2] / "evidence-fixtures/accept-v2-session"
DISPATCH, CALLS, RESULT, POLICY = (
    json.loads((CASE / f"{n}.json").read_text()) for n in ("dispatch", "calls", "result", "policy")
)
KEY, OTHER_HASH = SigningKey(), "sha256:" + "0" * 64


def faults(number, edits, policy=None, asked=None, signs=True, dispatch=DISPATCH):
    """Of the answer to that call, as a supervisor with a bug would sign it."""
    trusting = POLICY | {"trustedKeys": [*POLICY["trustedKeys"], KEY.public]} | (policy or {})
    chain = Chain.of(dispatch, Policy.from_wire(trusting))
    for each in CALLS[: number - 1]:
        chain, _ = chain.verify(each["result"], *CallRequest.hashed(each["call"]))
    call, call_hash = CallRequest.hashed(CALLS[number - 1]["call"] | (asked or {}))
    answer = edited(CALLS[number - 1]["result"] | {"callHash": call_hash}, edits)
    if signs:
        answer["receipt"] = KEY.sign_to_wire(CALL_PAYLOAD_TYPE, call_statement(answer, call.nonce))
    try:
        chain.verify(answer, call, call_hash)
    except EvidenceRejected as rejected:
        return {f"{each.code} {each.field}".strip() for each in rejected.violations}
    return set()


@pytest.mark.parametrize(
    ("number", "edits", "options", "found"),
    [
        (1, {}, {}, set()),
        (1, {"opening": None}, {}, {"evidence_missing opening"}),
        (2, {"opening": CALLS[0]["result"]["opening"]}, {}, {"evidence_missing opening"}),
        (1, {"opening.hostUid": 0}, {}, {"host_uid_root opening.hostUid"}),
        (1, {"opening.sandboxBackend": "none"}, {}, {"backend_mismatch opening.sandboxBackend"}),
        (
            1,
            {"opening.landlock.enabled": False, "opening.landlock.abi": 3},
            {},
            {"landlock_not_applied opening.landlock"},
        ),
        (1, {}, {"policy": {"pins": {"bwrapHash": [OTHER_HASH]}}}, {"hash_not_pinned opening.bwrapHash"}),
        (1, {}, {"policy": {"ceilings": {"pidsMax": 8}}}, {"limit_above_policy opening.limits.pidsMax"}),
        (1, {}, {"policy": {"networks": ["proxy-only"]}}, {"network_not_allowed opening.effectiveNetwork"}),
        (1, {}, {"policy": {"allowSessions": False}}, {"session_not_allowed"}),
        (1, {}, {"policy": {"trustedKeys": []}}, {"receipt_untrusted receipt"}),
        (2, {"mode": "production"}, {}, {"mode_mismatch mode"}),
        (2, {"call": "exec"}, {}, {"call_mismatch callHash"}),
        (2, {"callHash": OTHER_HASH}, {}, {"call_mismatch callHash"}),
        (2, {"opId": "other"}, {"asked": {"opId": "other"}}, {"session_mismatch dispatchHash"}),
        (2, {"reason": "timeout"}, {}, {"outcome_inconsistent status"}),
        (2, {"message": "but"}, {}, {"outcome_inconsistent status"}),
        (2, {"exitCode": 1}, {}, {"outcome_inconsistent status"}),
        (2, {"signal": 9}, {}, {"outcome_inconsistent status"}),
        (2, {"stateLost": True}, {}, {"outcome_inconsistent status"}),
        (2, {}, {"asked": {"timeoutMs": 1000}}, {"limit_looser timeoutMs"}),
    ],
)
def test_each_rule(number, edits, options, found):
    assert faults(number, edits, **options) == found


@pytest.mark.parametrize(("idle_ms", "found"), [(1000, set()), (1001, {"limit_looser opening.idleMs"})])
def test_the_idle_limit_is_no_longer_than_the_dispatchs(idle_ms, found):
    dispatch = DISPATCH | {"args": {"idleMs": 1000}}
    head = canonical_digest(dispatch)
    edits = {"dispatchHash": head, "previous": head, "opening.idleMs": idle_ms}
    assert faults(1, edits, asked={"previous": head}, dispatch=dispatch) == found


def test_no_field_of_an_answer_can_be_changed_or_left_out():
    for number in (1, 3):
        for path in paths(CALLS[number - 1]["result"]):
            for value in (GONE, "AAAA", 12345, "\ud800", [[]]):
                assert faults(number, {path: value}, signs=False), (path, value)


def test_an_answer_is_never_taken_for_a_result():
    last = CALLS[-1]["result"]
    assert violations(last, DISPATCH, Policy.from_wire(POLICY))
    with pytest.raises(EvidenceRejected, match="payloadType"):
        audit(last["receipt"], POLICY["trustedKeys"])


@pytest.mark.parametrize("junk", [None, 1, {}, {"call": CALLS[0]["call"]}, {"call": [], "result": CALLS[0]["result"]}])
def test_a_malformed_list_of_calls_is_a_rejection(junk):
    assert session_violations(RESULT, DISPATCH, [junk], Policy.from_wire(POLICY))


@pytest.mark.parametrize(("case", "status"), [("accept-v2-session", 0), ("v2-session-dropped", 1)])
def test_the_command_verifies_a_whole_session(command, case, status):
    options = [
        word
        for name in ("dispatch", "policy", "calls")
        for word in (f"--{name}", CASE.with_name(case) / f"{name}.json")
    ]
    assert command("hw-sandbox", "verify", CASE.with_name(case) / "result.json", *options).returncode == status
