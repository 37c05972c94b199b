"""The verifier, on results that were captured from real runs."""

import base64
import hashlib
import hmac
import json
import pickle
import re
import shutil
import tracemalloc
from functools import cache, reduce
from operator import getitem
from pathlib import Path

import pytest
import rfc8785
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from hw_probes.fixtures.cases import GONE
from hw_probes.fixtures.derive import edited, paths, signed
from hw_spec import receipt
from hw_spec.dsse import SigningKey, key_id
from hw_spec.errors import InputError
from hw_spec.fixtures import judge, judge_all
from hw_spec.policy import Policy
from hw_spec.rules import RULES
from hw_spec.text import inert
from hw_spec.verifier import EvidenceRejected, audit, verify, violations

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "evidence-fixtures"
ACCEPTED = sorted(path.name for path in FIXTURES.glob("accept-*"))
KEY = SigningKey()

ANY_TEXT = st.text(max_size=8) | st.sampled_from(["\ud800", "ok", "off", "denied", "sha256:" + "0" * 64])
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | ANY_TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(ANY_TEXT, inner, max_size=3),
    max_leaves=4,
)


@cache
def case(name):
    result, dispatch = (json.loads((FIXTURES / name / f"{stem}.json").read_bytes()) for stem in ("result", "dispatch"))
    return result, dispatch, Policy.load(FIXTURES / name / "policy.json")


def value_at(result, path):
    return reduce(getitem, (int(step) if step.isdigit() else step for step in path.split(".")), result)


def found(*arguments):
    return {f"{violation.code} {violation.field}" for violation in violations(*arguments)}


def found_when_signed(name, edits):
    result, dispatch, policy = case(name)
    trusting = policy.model_copy(update={"trusted_keys": [KEY.public]})
    return found(signed(edited(result, edits), dispatch.get("nonce"), KEY), dispatch, trusting)


def test_every_fixture_ends_as_it_expects():
    judgements = judge_all(FIXTURES)
    assert [judgement for judgement in judgements if not judgement.passed] == []
    assert sum(bool(judgement.expected) for judgement in judgements) >= max(60, len(judgements) / 2)


def test_every_code_rejects_some_fixture_on_its_own_and_is_in_the_manual():
    source = Path(receipt.__file__).with_name("verifier.py").read_text()
    codes = {rule.code for rule in RULES} | set(re.findall(r'"((?:field|dispatch|receipt)_[a-z]+)"', source))
    alone = {judgement.expected[0].split()[0] for judgement in judge_all(FIXTURES) if len(judgement.expected) == 1}
    assert codes - alone == {"dispatch_invalid"}  # the caller's own mistake, and no evidence
    table = (ROOT / "docs/evidence.md").read_text().partition("## Violations")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)) == codes


def test_a_fixture_that_ends_otherwise_fails_and_so_does_an_empty_folder(tmp_path):
    with pytest.raises(InputError, match="holds no evidence fixtures"):
        judge_all(tmp_path)
    swapped = shutil.copytree(FIXTURES / "uid-root", tmp_path / "case")
    for other in ("accept-success", "key-wrong"):
        shutil.copy(FIXTURES / other / "expected.json", swapped)
        assert not judge(swapped).passed


@settings(max_examples=300)
@given(st.sampled_from(ACCEPTED), st.data(), ANY_JSON)
def test_changing_any_one_field_of_a_good_result_is_rejected(name, data, value):
    result, dispatch, policy = case(name)
    path = data.draw(st.sampled_from(paths(result)))
    old = value_at(result, path)
    assume(old != value or (type(old) is not type(value) and not path.startswith("payload.")))
    with pytest.raises(EvidenceRejected):
        verify(edited(result, {path: value}), dispatch, policy)


@pytest.mark.parametrize("name", ["accept-proxy", "accept-success", "accept-cleanup-retried", "accept-read"])
def test_the_least_change_to_each_field_is_rejected(name):
    result, dispatch, policy = case(name)
    nudges = {bool: lambda v: not v, int: lambda v: v - 1, str: lambda v: v[:-1] + "01"[v.endswith("0")]}
    for path in paths(result):
        if nudge := nudges.get(type(value := value_at(result, path))):
            assert violations(edited(result, {path: nudge(value)}), dispatch, policy), path


@pytest.mark.parametrize("name", ["accept-proxy", "accept-success", "accept-cleanup-retried"])
def test_every_field_must_be_there_with_its_exact_type(name):
    result, dispatch, policy = case(name)
    lookalikes = {bool: int, int: float, str: lambda text: [text], list: lambda _: {}, dict: lambda _: []}
    for path in paths(result):
        if not path[-1].isdigit() or path.endswith(("Base64", "sha256")):
            assert f"field_missing {path}" in found(edited(result, {path: GONE}), dispatch, policy)
        value = value_at(result, path)
        lookalike = False if value is None else lookalikes[type(value)](value)
        assert f"field_invalid {path}" in found(edited(result, {path: lookalike}), dispatch, policy)


@settings(max_examples=200)
@given(st.sampled_from(ACCEPTED), st.data())
def test_no_json_makes_it_raise_anything_else(name, data):
    *documents, policy = case(name)
    for index in data.draw(st.lists(st.sampled_from([0, 0, 0, 1]), min_size=1, max_size=5)):
        path = data.draw(st.sampled_from([*paths(documents[index]), "\ud800", "\x1b[2J"]))
        documents[index] = edited(documents[index], {path: data.draw(ANY_JSON)})
    try:
        verify(*documents, policy)
    except EvidenceRejected as rejected:
        said = str(rejected)
    else:
        said = ""
    assert inert(said).replace("\n", "") == said


@given(ANY_JSON)
@example({"\ud800": "\ud800"})
def test_a_stray_value_is_a_rejection_wherever_it_lands(value):
    assume(value is not None)
    assert_rejected_everywhere(value)


def test_so_is_one_that_is_too_deep_or_too_long_to_print():
    assert_rejected_everywhere(reduce(lambda inner, _: {"a": inner}, range(5000), {}))
    assert_rejected_everywhere({"a": 10**5000})


def assert_rejected_everywhere(value):
    result, dispatch, policy = case("accept-success")
    assert violations(value, dispatch, policy)
    assert violations(result | {"payload": value}, dispatch, policy)
    assert "dispatch_invalid " in found(result, value, policy)
    assert violations(result, dispatch | {"op": "named", "args": {"a": value}}, policy)
    with pytest.raises(EvidenceRejected):
        audit(value, policy.trusted_keys)


def test_a_rejection_lists_everything_and_carries_no_output():
    result, dispatch, policy = case("accept-success")
    broken = dict.fromkeys(result, 0.5) | {"stdout": "s3cret", "stderr": ["s3cret"]}
    with pytest.raises(EvidenceRejected, match=f"and {len(result) - 21} more") as caught:
        verify(broken, dispatch, policy)
    assert {violation.field for violation in caught.value.violations} == result.keys() - {"stdout"}
    assert b"s3cret" not in pickle.dumps(caught.value)
    assert pickle.loads(pickle.dumps(caught.value)).violations == caught.value.violations


CROWD = dict.fromkeys(map(str, range(20_000)), 0)


@pytest.mark.parametrize(
    "edits",
    [
        *({path: [{}] * 20_000} for path in ("outputs", "skippedOutputs", "unenforced", "limits.ioMax")),
        *({path: [CROWD]} for path in ("outputs", "egress.allowed", "receipt.signatures")),
        *({path: CROWD} for path in ("usage", "limits", "proxy", "receipt")),
        CROWD,
    ],
    ids=lambda edits: next(iter(edits)),
)
def test_faults_in_bulk_cost_no_more_than_a_few(edits):
    result, dispatch, policy = case("accept-proxy")
    hostile = result | CROWD if edits is CROWD else edited(result, edits)
    violations(hostile, dispatch, policy)  # builds the models
    tracemalloc.start()
    try:
        assert len(violations(hostile, dispatch, policy)) == 100
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_long_list_is_accepted_if_every_item_is_sound():
    many = case("accept-success")[0]["outputs"] * 500
    assert found_when_signed("accept-success", {"outputs": many}) == set()
    spoilt = [*many, many[0] | {"sizeBytes": True}]
    assert found_when_signed("accept-success", {"outputs": spoilt}) == {f"field_invalid outputs.{len(many)}.sizeBytes"}


def test_a_policy_with_no_key_accepts_nothing_and_says_how_to_add_one():
    with pytest.raises(EvidenceRejected, match=r"no key is trusted; run `hw-supervisor key`.*trustedKeys"):
        verify(*case("key-none"))


def test_an_honest_denial_is_accepted_as_a_denial():
    pending = verify(*case("accept-cosign-pending"))
    assert (pending.status, pending.reason, pending.adr_hash, pending.limits) == (
        "denied",
        "host_not_ready",
        None,
        None,
    )


@pytest.mark.parametrize(
    ("name", "edits", "expected"),
    [
        ("accept-denied", {"status": "error", "reason": "launch_failed"}, set()),
        ("accept-denied", {"status": "error", "reason": "interrupted"}, set()),
        ("accept-denied", {"adrHash": "sha256:" + "0" * 64}, {"adr_mismatch adrHash"}),
        ("accept-denied", {"exitCode": 0}, {"outcome_inconsistent exitCode", "output_without_sandbox exitCode"}),
        ("accept-success", {"cleanup.cgroupKilled": True}, set()),
        ("accept-success", {"cleanupRetry": {"cause": "busy", "ttlSeconds": 1}}, {"cleanup_incomplete cleanupRetry"}),
        (
            "accept-success",
            {"status": "error", "reason": "cleanup_failed", "message": "."},
            {"cleanup_incomplete cleanupRetry"},
        ),
        ("accept-success", {"limits.cpuMax": "200000 400000"}, set()),
        ("accept-timeout", {"status": "error", "reason": "signaled"}, {"outcome_inconsistent signal"}),
        ("accept-proxy", {"proxy.cidr": "169.254.128.0/29"}, {"proxy_inconsistent proxy"}),
        ("accept-proxy", {"proxy.cidr": "nonsense"}, {"proxy_inconsistent proxy"}),
        ("accept-qualification", {"manifestOverlayHash": "sha256:" + "0" * 64}, set()),
        ("accept-qualification", {"unenforced": ["hostUid"]}, {"not_enforced unenforced"}),
    ],
)
def test_what_a_supervisor_may_and_may_not_sign(name, edits, expected):
    assert found_when_signed(name, edits) == expected


def test_each_limit_is_held_to_the_dispatch_and_to_the_policy():
    result, dispatch, policy = case("accept-strictest-policy")
    trusting = policy.model_copy(update={"trusted_keys": [KEY.public]})
    for name, asked in dispatch["limits"].items():
        if name == "ioMax":
            disk = result["limits"]["ioMax"][0]
            looser = [[disk, disk | {rate: most + 1}] for rate, most in asked.items()]
        else:
            looser = ["100001 100000" if name == "cpuMax" else asked + 1]
        for value in looser:
            loosened = signed(edited(result, {f"limits.{name}": value}), dispatch["nonce"], KEY)
            expected = {f"limit_looser limits.{name}", f"limit_above_policy limits.{name}"}
            assert found(loosened, dispatch, trusting) == expected


def test_nothing_that_a_program_leaves_is_accepted_without_a_sandbox():
    left = {"stdout": "a", "stderr": "a", "stdoutBase64": "/w==", "stderrBase64": "/w==", "payload": {}}
    left |= {"exitCode": 1, "signal": 9, "outputs": case("accept-success")[0]["outputs"]}
    left |= {"skippedOutputs": [{"path": "a", "reason": "symlink"}]}
    for name, value in left.items():
        failed = {"status": "error", "reason": "launch_failed", name: value}
        assert found_when_signed("accept-denied", failed) == {f"output_without_sandbox {name}"}


def test_a_kernel_without_landlock_is_accepted_unless_the_policy_requires_it():
    result, dispatch, policy = case("policy-landlock")
    assert verify(result, dispatch, policy.model_copy(update={"require_landlock": False})).landlock.abi is None


def test_a_receipt_that_signs_more_than_the_result_is_rejected():
    result, dispatch, policy = case("accept-success")
    longer = signed(result | {"degraded": True}, dispatch["nonce"], KEY)["receipt"]
    trusting = policy.model_copy(update={"trusted_keys": [KEY.public]})
    assert found(result | {"receipt": longer}, dispatch, trusting) == {"receipt_mismatch receipt"}


def test_an_auditor_needs_only_the_receipt_and_learns_no_output():
    result, _, policy = case("accept-success")
    statement = audit(result["receipt"], iter(policy.trusted_keys))
    assert (statement["status"], statement["limits"]) == ("ok", result["limits"])
    for secret in ("answer.txt", "Grüße", result["outputs"][0]["sha256"]):
        assert secret in str(result)
        assert secret not in str(statement)
    with pytest.raises(EvidenceRejected, match="receipt_untrusted"):
        audit(result["receipt"], [KEY.public])
    with pytest.raises(EvidenceRejected, match="receipt_invalid"):
        audit(result["receipt"] | {"payload": "e30="}, policy.trusted_keys)


def test_a_receipt_is_what_the_manual_says_to_libraries_that_we_did_not_write():
    dsse, signer = (pytest.importorskip(f"securesystemslib.{name}") for name in ("dsse", "signer"))
    result, dispatch, policy = case("accept-success")
    (trusted,) = policy.trusted_keys
    public = {"public": base64.b64decode(trusted.removeprefix("ed25519:")).hex()}
    envelope = dsse.Envelope.from_dict(edited(result["receipt"], {}))
    assert envelope.verify([signer.SSlibKey(key_id(trusted), "ed25519", "ed25519", public)], 1)
    statement = json.loads(envelope.payload)
    assert rfc8785.dumps(statement) == envelope.payload
    assert (
        statement["stdout"]
        == "hmac-sha256:" + hmac.new(dispatch["nonce"].encode(), b'stdout:"42\\n"', hashlib.sha256).hexdigest()
    )
