"""Version 1 stays exactly what was released, whatever version 2 gains."""

import hashlib
import json
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic.alias_generators import to_camel

from hw_probes.fixtures.derive import as_version_2, edited, signed
from hw_spec import egress, receipt, schemas
from hw_spec.config import SupervisorConfig
from hw_spec.dsse import SigningKey
from hw_spec.hashing import canonical
from hw_spec.policy import Policy
from hw_spec.reasons import NEW_REASONS, NOT_KEPT, Reason
from hw_spec.result import NEW_FIELDS, Result
from hw_spec.rules import BEFORE_LAUNCH
from hw_spec.verifier import audit, verify, violations
from hw_spec.versions import VERSION_1_FIELDS, in_version

FIXTURES = Path(__file__).parents[2] / "evidence-fixtures"
VERSION_1_CASES = sorted(case for case in FIXTURES.iterdir() if case.is_dir() and "v2-" not in case.name)
KEY = SigningKey()
HASH = "sha256:" + "0" * 64

RELEASED_BY_STATUS = {
    "denied": "host_not_ready unknown_operation handler_missing invalid_args unknown_runtime network_not_allowed "
    "proxy_only_unavailable limit_above_ceiling allowlist_widened executable_not_allowed run_store_lost "
    "specialist_mismatch",
    "timeout": "timeout",
    "cancelled": "cancelled",
    "error": "exit_nonzero signaled executable_not_found exec_failed cwd_not_found artifact_not_found "
    "artifact_too_large artifact_failed browser_step_failed stdio_flood memory_limit pids_limit workspace_limit "
    "workspace_output_limit workspace_logs_limit workspace_too_many_files workspace_too_deep run_store_full "
    "launch_failed seccomp_failed landlock_failed sandbox_died proxy_died host_disk_full cleanup_failed "
    "internal_error interrupted result_expired",
}
RELEASED_REASONS = {reason: status for status, reasons in RELEASED_BY_STATUS.items() for reason in reasons.split()}
RELEASED_EGRESS_REASONS = (
    "host_not_allowed port_not_allowed loopback_address private_address link_local_address metadata_address "
    "reserved_address own_address sni_mismatch bad_client_hello bad_host bad_request bad_response header_too_large "
    "too_many_connections byte_limit idle_timeout name_not_found connect_failed unfinished"
)
#: What lies inside a version 1 result. `in_version` does not look there, so nothing may be added to these.
RELEASED_PARTS = {
    "AppliedLimits": "timeoutMs stdioMaxBytes pidsMax memoryMaxBytes cpuMax workspaceMaxBytes workspaceOutputMaxBytes "
    "workspaceLogsMaxBytes ioMax",
    "Cleanup": "processTreeReaped cgroupKilled cgroupRemoved workspaceTornDown quotaReleased",
    "CleanupRetry": "cause ttlSeconds",
    "DeviceIoRates": "rbps wbps riops wiops major minor",
    "EgressHost": "host port reason connections bytesSent bytesReceived",
    "EgressReport": "allowed refused unlistedConnections bytesSent bytesReceived",
    "Envelope": "payloadType payload signatures",
    "Landlock": "available enabled abi rulesetApplied reason",
    "Output": "path sizeBytes sha256",
    "ProxyEvidence": "configHash cidr hostIp sandboxIp port",
    "Signature": "keyid sig",
    "SkippedOutput": "path reason",
    "Usage": "cpuTimeUs cpuThrottledUs memoryPeakBytes pidsPeak ioReadBytes ioWriteBytes",
}


def case(name):
    """Its result, its dispatch, and its policy, which trusts KEY too."""
    stems = ("result", "dispatch", "policy")
    result, dispatch, policy = (json.loads((FIXTURES / name / f"{stem}.json").read_bytes()) for stem in stems)
    policy["trustedKeys"].append(KEY.public)
    return result, dispatch, Policy.from_wire(policy)


def found(*arguments):
    return {f"{violation.code} {violation.field}" for violation in violations(*arguments)}


def refusal(reason):
    return {"host": "a.test", "port": 443, "reason": reason, "connections": 1, "bytesSent": 0, "bytesReceived": 0}


def test_the_released_fixtures_keep_their_bytes():
    files = sorted((str(path.relative_to(FIXTURES)), path) for each in VERSION_1_CASES for path in each.iterdir())
    whole = hashlib.sha256(b"".join(name.encode() + b"\0" + path.read_bytes() for name, path in files))
    assert len(VERSION_1_CASES) == 172
    assert whole.hexdigest() == "f3d1c80d83bf1fc892c2cda4ffc9ff4adddb04c7e64f0015ab74ba3e1a5fcb99"


def test_version_1_has_the_released_fields_at_every_depth():
    assert case("accept-success")[0].keys() == VERSION_1_FIELDS
    definitions = json.loads(schemas.documents()["result.json"])["$defs"]
    for name, fields in RELEASED_PARTS.items():
        assert list(definitions[name]["properties"]) == fields.split()


def test_every_reason_is_released_or_maps_to_one_that_is():
    assert {reason.value: reason.status for reason in Reason if reason not in NEW_REASONS} == RELEASED_REASONS
    assert set(NEW_REASONS.values()) <= RELEASED_REASONS.keys()
    new, released = egress.NEW_EGRESS_REASONS, set(RELEASED_EGRESS_REASONS.split())
    assert set(get_args(egress.EgressRefusal)) - new.keys() == released
    assert set(new.values()) <= released


def test_the_new_reasons_mean_what_the_manual_says():
    assert (Reason.RUN_STORE_DAMAGED.status, NEW_REASONS["run_store_damaged"]) == ("denied", "run_store_lost")
    assert (Reason.HOST_OUT_OF_MEMORY.status, NEW_REASONS["host_out_of_memory"]) == ("error", "sandbox_died")
    assert (Reason.INPUT_DAMAGED.status, NEW_REASONS["input_damaged"]) == ("error", "artifact_failed")
    assert Reason.RUN_STORE_DAMAGED not in NOT_KEPT


@pytest.mark.parametrize("name", ["accept-denied", "accept-timeout", "accept-exit-nonzero"])
@pytest.mark.parametrize("reason", NEW_REASONS)
def test_a_new_reason_is_accepted_in_version_1_exactly_when_it_is_in_version_2(name, reason):
    """The three cases have no sandbox, a sandbox, and an exit code."""
    old, dispatch, policy = case(name)
    new = as_version_2({"result": old, "dispatch": dispatch, "key": KEY.public}, KEY)
    result = new["result"] | {"status": Reason(reason).status, "reason": reason, "message": "the detail"}
    in_2 = found(signed(result, dispatch["nonce"], KEY), new["dispatch"], policy)

    mapped = in_version(result | {"dispatchHash": old["dispatchHash"]}, 1)
    assert found(signed(mapped, dispatch["nonce"], KEY), dispatch, policy) == in_2
    assert (mapped["status"], mapped["message"]) == (RELEASED_REASONS[mapped["reason"]], f"{reason}: the detail")
    if name == "accept-timeout" or (name == "accept-denied" and reason in BEFORE_LAUNCH):
        assert in_2 == set()

    unmapped = signed(mapped | {"reason": reason}, dispatch["nonce"], KEY)
    assert found(unmapped, dispatch, policy) == {"field_invalid reason"} | (in_2 if name == "accept-denied" else set())


def test_a_new_egress_reason_is_mapped_in_version_1_and_rejected_there(monkeypatch):
    """There is none yet, so a released one plays the part."""
    monkeypatch.setitem(egress.NEW_EGRESS_REASONS, "sni_mismatch", "host_not_allowed")
    result, dispatch, policy = case("accept-proxy")
    result = edited(result, {"egress.refused": [refusal("bad_host"), refusal("sni_mismatch")]})
    unmapped = signed(result, dispatch["nonce"], KEY)
    assert found(unmapped, dispatch, policy) == {"field_invalid egress.refused.1.reason"}
    jsonschema = pytest.importorskip("jsonschema")
    schema = jsonschema.Draft202012Validator(json.loads(schemas.documents()["result.json"]))
    assert not schema.is_valid(unmapped)

    failed = {"status": "error", "reason": "exit_nonzero", "exitCode": 1, "message": "it exited 1"}
    for edits, message in (({}, None), (failed, "it exited 1 (the proxy's exact reasons: sni_mismatch)")):
        mapped = signed(in_version(result | edits, 1), dispatch["nonce"], KEY)
        verified = verify(mapped, dispatch, policy)
        assert [host.reason for host in verified.egress.refused] == ["bad_host", "host_not_allowed"]
        assert (verified.message, schema.is_valid(mapped)) == (message, True)
    assert result["egress"]["refused"][1]["reason"] == "sni_mismatch"


def test_in_version_reads_no_bulk_field_and_changes_nothing_that_it_is_given():
    result, spool = case("accept-v2-store-damaged")[0], object()
    del result["receipt"]
    result |= dict.fromkeys(("stdout", "payload", "outputs"), spool)
    before = dict(result)
    assert in_version(result, 2) == before
    old = in_version(result, 1)
    assert (old.keys(), old["stdout"], old["schemaVersion"]) == (VERSION_1_FIELDS - {"receipt"}, spool, 1)
    assert result == before
    with pytest.raises(ValueError, match="there is no schemaVersion 3"):
        in_version(result, 3)


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.glob("accept-*")))
def test_a_result_is_written_again_as_it_was_read(name):
    wire = case(name)[0]
    result = Result.from_wire(wire)
    assert result.to_wire() == result.model_dump(mode="json") == wire
    assert json.loads(result.to_json()) == wire
    assert result.to_json() == result.model_dump_json().encode()


def test_a_version_1_result_that_a_program_builds_is_written_as_version_1():
    fields = {
        name: value for name, value in Result.from_wire(case("accept-denied")[0]) if to_camel(name) not in NEW_FIELDS
    }
    for reason in Reason:
        result = Result(**fields | {"status": reason.status, "reason": reason})
        for wire in (result.to_wire(), json.loads(result.to_json())):
            assert (wire.keys(), RELEASED_REASONS[wire["reason"]]) == (VERSION_1_FIELDS, wire["status"])
    assert result.model_dump(by_alias=False).keys() == fields.keys()
    assert result.model_dump(include={"op_id"}) == {"opId": result.op_id}
    assert Result.model_json_schema(mode="serialization")["properties"].keys() == {*VERSION_1_FIELDS, *NEW_FIELDS}


@pytest.mark.parametrize("value", [None, HASH, 5, {"a": []}])
@pytest.mark.parametrize("field", NEW_FIELDS)
def test_a_new_field_is_unknown_in_version_1_whatever_it_holds(field, value):
    result, dispatch, policy = case("accept-success")
    assert found(signed(result | {field: value}, dispatch["nonce"], KEY), dispatch, policy) == {
        f"field_unknown {field}"
    }


def test_the_receipt_of_version_2_signs_every_field_and_opens_for_an_auditor():
    result, _, policy = case("accept-v2-amended")
    statement = audit(result["receipt"], policy.trusted_keys)
    assert statement.keys() == result.keys() - {"receipt"}
    assert (statement["schemaVersion"], statement["amendmentHash"]) == (2, result["amendmentHash"])


def test_a_file_gets_a_new_key_only_if_it_was_given_one():
    released = {"policyVersion", "mode", "trustedKeys", "adrHash", "pins", "ceilings", "networks", "requireLandlock"}
    for policy in (Policy(policy_version=1), Policy(policy_version=1, min_schema_version=1)):
        for written in (policy.to_wire(), json.loads(policy.to_json()), json.loads(policy.model_dump_json())):
            assert written.keys() == released
    strict = Policy(policy_version=1).model_copy(update={"min_schema_version": 2, "amendment_hash": HASH})
    again = Policy.from_json(strict.to_json())
    assert (again.min_schema_version, again.amendment_hash) == (2, HASH)
    assert not [key for key in SupervisorConfig().to_wire() if "amendment" in key]
    assert SupervisorConfig(amendment="/a.md").to_wire()["amendment"] == "/a.md"


@given(st.text(), st.integers(1, 9), st.sampled_from([None, "nonce"]))
def test_a_field_has_the_same_seal_however_it_is_cut(text, size, nonce):
    form = canonical(text)
    pieces = (form[start : start + size] for start in range(0, len(form), size))
    assert receipt.seal_pieces("stdout", pieces, nonce) == receipt.seal("stdout", text, nonce)


def test_a_statement_can_be_made_from_fields_that_lie_in_files(tmp_path):
    result, dispatch, policy = case("accept-cleanup-retried")
    spooled = {name: tmp_path / name for name in receipt.SEALED if result[name] is not None}
    for name, path in spooled.items():
        path.write_bytes(canonical(result[name]))

    def seal(name, value, nonce):
        if isinstance(value, Path):
            return receipt.seal_pieces(name, [value.read_bytes()], nonce)
        return receipt.seal(name, value, nonce)

    unsigned = {name: value for name, value in (result | spooled).items() if name != "receipt"}
    statement = receipt.statement(unsigned, dispatch["nonce"], seal=seal)
    assert statement == Result.from_wire(result).receipt.open(receipt.PAYLOAD_TYPE, policy.trusted_keys)
