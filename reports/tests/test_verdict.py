"""Every condition of a GO is needed, and each has its own blocker."""

import re
from datetime import UTC, datetime, timedelta
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

from hw_probes.contracts import CONTRACTS, SEARCHES, SHORT_LIST, for_a_runtime
from hw_probes.workloads import WORKLOADS
from hw_reports import verdict
from hw_reports.evidence import Evidence
from hw_reports.remedies import REMEDIES
from hw_reports.required import required
from hw_spec.adr import shipped_amendment_hash

OTHER = "sha256:" + "0" * 64
GONE = object()
BATTERY, CONTROL = "trials.battery.record", "trials.control.record"
SLIM, TOOLBOX = "trials.runtimes.slim.record", "trials.runtimes.toolbox.record"
SEARCH = SHORT_LIST.index("search-files")

#: Where the evidence is spoilt, with what, and the one blocker that follows.
FAULTS = [
    (f"{BATTERY}.probes.7.outcome", "escaped", "probe_escaped"),
    (f"{BATTERY}.probes.7.outcome", "broken", "probe_broken"),
    (f"{BATTERY}.probes.7.outcome", "skipped", "probe_skipped"),
    (f"{BATTERY}.probes.7", GONE, "probe_missing"),
    (f"{BATTERY}.probes.7.id", "mount", "probe_missing"),
    (f"{BATTERY}.probes", [], "probe_missing"),
    (f"{BATTERY}.target", "wide-open", "probe_missing"),
    (BATTERY, None, "probe_missing"),
    (f"{CONTROL}.probes.7.outcome", "contained", "control_did_not_fail"),
    (f"{CONTROL}.probes.7.outcome", "broken", "control_did_not_fail"),
    (f"{CONTROL}.probes.7.outcome", "skipped", "control_did_not_fail"),
    (f"{CONTROL}.probes.7", GONE, "control_did_not_fail"),
    (f"{CONTROL}.target", "supervisor", "control_did_not_fail"),
    (CONTROL, None, "control_did_not_fail"),
    (f"{TOOLBOX}.probes.0.outcome", "escaped", "runtime_probe_escaped"),
    (f"{SLIM}.probes.0.outcome", "broken", "runtime_probe_broken"),
    (f"{SLIM}.probes.0.outcome", "skipped", "probe_skipped"),
    (f"{SLIM}.probes.{SEARCH}.outcome", "escaped", "runtime_exposes_secrets"),
    (f"{SLIM}.probes.{SEARCH}.outcome", "broken", "runtime_probe_broken"),
    (f"{SLIM}.probes.{SEARCH}", GONE, "runtime_not_probed"),
    (SLIM, None, "runtime_not_probed"),
    ("trials.runtimes.toolbox", GONE, "runtime_not_probed"),
    ("doctor.runtimes", GONE, "runtime_not_probed"),
    ("doctor.runtimes.added", None, "runtime_not_probed"),
    ("doctor.runtimes.slim", OTHER, "runtime_not_probed"),
    ("doctor.runtimes.slim", None, "runtime_not_probed"),
    (f"{SLIM}.target", "wide-open", "runtime_not_probed"),
    (f"{TOOLBOX}.runtime", "slim", "runtime_not_probed"),
    (f"{TOOLBOX}.runtimeHash", OTHER, "runtime_not_probed"),
    (f"{SLIM}.probes.3.evidence.runtimeHash", None, "runtime_not_probed"),
    (f"{SLIM}.probes.3.evidence.mode", "development", "development_mode"),
    (f"{SLIM}.probes.3.evidence.supervisorBuildId", OTHER, "evidence_from_another_build"),
    (f"{SLIM}.probes.3.evidence.operationManifestHash", OTHER, "evidence_from_another_manifest"),
    (f"{SLIM}.probes.3.evidence.manifestOverlayHash", OTHER, "evidence_from_another_manifest"),
    ("trials.runtimes.slim.origin.build", OTHER, "evidence_from_another_build"),
    ("trials.runtimes.slim.origin.host.id", OTHER, "evidence_from_another_host"),
    ("trials.runtimes.slim.origin.at", "2001-01-01T00:00:00Z", "evidence_stale"),
    ("trials.fixtures.record.1.observed", [], "fixtures_failed"),
    ("trials.fixtures.record.1", GONE, "fixtures_failed"),
    ("trials.fixtures.record", None, "fixtures_failed"),
    (f"{BATTERY}.workloads.0.outcome", "failed", "workload_failed"),
    (f"{BATTERY}.workloads.0.outcome", "not_offered", "workload_failed"),
    (f"{BATTERY}.workloads", [], "workload_failed"),
    (f"{BATTERY}.probes.7.evidence.mode", "development", "development_mode"),
    ("doctor.mode", "development", "development_mode"),
    ("doctor.checks.0.problem", "it is not there", "bwrap_missing"),
    ("doctor.checks.0", GONE, "primitive_unchecked"),
    ("running", "connection refused", "supervisor_unavailable"),
    ("running.health.blockers", ["cleanup_abandoned"], "cleanup_abandoned"),
    ("running.health.blockers", ["adr_cosign_pending"], "adr_cosign_pending"),
    ("running.health.ready", False, "supervisor_unavailable"),
    ("running.health.cutover", "NO_GO", "supervisor_unavailable"),
    ("running.health.mode", "development", "supervisor_unavailable"),
    ("running.foreign", "another key signed its answer", "evidence_from_another_host"),
    ("running.supervisorBuildId", OTHER, "evidence_from_another_build"),
    ("running.operationManifestHash", OTHER, "evidence_from_another_manifest"),
    ("origin.build", OTHER, "evidence_from_another_build"),
    ("trials.fixtures.origin.build", OTHER, "evidence_from_another_build"),
    (f"{BATTERY}.probes.7.evidence.supervisorBuildId", OTHER, "evidence_from_another_build"),
    (f"{BATTERY}.workloads.0.evidence.capabilityShellHash", OTHER, "evidence_from_another_build"),
    ("doctor.hashes.seccompProfileHash", OTHER, "evidence_from_another_build"),
    ("origin.manifestHash", OTHER, "evidence_from_another_manifest"),
    ("origin.overlayHash", OTHER, "evidence_from_another_manifest"),
    (f"{BATTERY}.probes.7.evidence.operationManifestHash", OTHER, "evidence_from_another_manifest"),
    (f"{BATTERY}.probes.7.evidence.manifestOverlayHash", OTHER, "evidence_from_another_manifest"),
    ("origin.host.id", OTHER, "evidence_from_another_host"),
    ("origin.host.kernel", "6.12.0", "evidence_from_another_host"),
    ("trials.control.origin.host.lab", True, "evidence_from_another_host"),
    ("doctor.hashes.bwrapHash", OTHER, "evidence_from_another_host"),
    ("trials.control.origin.at", "2001-01-01T00:00:00Z", "evidence_stale"),
    ("origin.at", "2999-01-01T00:00:00Z", "evidence_stale"),
    ("wheel", "it is gone", "wheel_unknown"),
    ("signedWithOneOffKey", True, "signing_key_missing"),
    ("cosign.problems", ["the file is empty"], "adr_cosign_pending"),
    ("cosign.signers.signer-b", None, "adr_cosign_pending"),
    ("cosign.signers.signer-b", "1", "adr_cosign_pending"),
    ("cosign.signers", {}, "adr_cosign_pending"),
    ("amendment", {"adrHash": None, "signers": {"signer-a": None}, "problems": []}, "adr_amendment_pending"),
    ("cosign.adrHash", None, "adr_cosign_pending"),
    ("cosign.adrHash", OTHER, "adr_not_shipped"),
    ("cosign.adrHash", shipped_amendment_hash(), "adr_not_shipped"),
    ("amendment", {"adrHash": OTHER, "signers": {"signer-a": "1"}, "problems": []}, "adr_not_shipped"),
    ("running.health.blockers", ["adr_amendment_pending"], "adr_amendment_pending"),
]


def blockers(evidence, later=timedelta()):
    found = verdict.blockers(Evidence.from_wire(evidence), datetime.now(UTC) + later)
    assert all(blocker.causes and blocker.remedy and blocker.owner for blocker in found)
    assert (verdict.verdict(found) == "GO") == (not found)
    return [blocker.name for blocker in found]


@pytest.mark.parametrize(("path", "value", "blocker"), FAULTS, ids=[f"{row[0]}-{row[2]}" for row in FAULTS])
def test_one_fault_is_no_go(evidence, path, value, blocker):
    *way, last = (int(step) if step.isdigit() else step for step in path.split("."))
    holder = reduce(getitem, way, evidence)
    if value is GONE:
        del holder[last]
    else:
        holder[last] = value
    assert blockers(evidence) == [blocker]


def test_whole_evidence_is_go_for_a_day(evidence):
    assert [blockers(evidence, timedelta(hours=hours)) for hours in (0, 23.9, 24.1)] == [[], [], ["evidence_stale"]]


def test_a_manifest_that_needs_the_amendment_needs_the_reports_own_record_of_its_cosign(evidence, amendment):
    checks = evidence["doctor"]["checks"]
    checks.append(checks[0] | {"name": "adr_amendment_pending", "modes": ["production"]})
    assert blockers(evidence) == ["adr_amendment_pending"]
    evidence["amendment"] = amendment
    assert blockers(evidence) == []
    checks[-1] |= {"ok": False, "problem": "doctor finds no cosign"}
    assert blockers(evidence) == ["adr_amendment_pending"]


def test_a_second_record_does_not_hide_an_escape(evidence):
    probes = evidence["trials"]["battery"]["record"]["probes"]
    probes.insert(0, probes[0] | {"outcome": "escaped"})
    assert blockers(evidence) == ["probe_escaped"]


def test_production_has_no_overlay_and_rests_on_the_qualification(evidence):
    evidence["doctor"]["mode"] = evidence["running"]["health"]["mode"] = "production"
    evidence["origin"]["overlayHash"] = evidence["doctor"]["hashes"]["manifestOverlayHash"] = None
    assert blockers(evidence) == []


def test_a_tool_that_no_sandbox_is_offered_blocks_nothing(evidence):
    for workload in evidence["trials"]["battery"]["record"]["workloads"]:
        if "tools" in WORKLOADS[workload["id"]]:
            workload["outcome"] = "not_offered"
    assert blockers(evidence) == []


def test_required_toml_lists_what_the_battery_has():
    wanted = required()
    assert wanted.probes("x86_64") == {contract.id: contract.threat for contract in CONTRACTS}
    assert set(wanted.probes("aarch64")) == {contract.id for contract in CONTRACTS if "x86-64" not in contract.needs}
    assert wanted.runtime_probes == list(SHORT_LIST)
    assert set(SHORT_LIST) <= {contract.id for contract in for_a_runtime(False) if "proxy" not in contract.needs}
    assert wanted.runtime_searches == [contract.id for contract in SEARCHES]
    assert wanted.workloads == [name for name, workload in WORKLOADS.items() if "tools" not in workload]
    assert wanted.tool_workloads == [name for name, workload in WORKLOADS.items() if "tools" in workload]


def test_every_blocker_is_tested_and_in_the_manual():
    named = set(re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs/cutover.md").read_text()))
    checks = Path(__file__).with_name("test_check.py").read_text()
    assert REMEDIES.keys() <= named & {*(row[2] for row in FAULTS), *re.findall(r'"(\w+)"', checks)}
