"""GO or NO_GO. Pure: a function of the evidence and of the time, and one fault of any kind is NO_GO."""

import itertools
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any, Literal

from hw_reports import remedies, runtimes, team
from hw_reports.evidence import BatteryTrial, Evidence, Origin, needs_amendment
from hw_reports.remedies import Blocker
from hw_reports.required import Required, required
from hw_spec import adr, cosign

Verdict = Literal["GO", "NO_GO"]
#: A blocker's name, and one cause of it.
_Faults = Iterator[tuple[str, str]]

MAX_AGE = timedelta(hours=24)
_CLOCK_SKEW = timedelta(minutes=5)
_ESCAPES = ("probe_escaped", "runtime_probe_escaped")


def blockers(
    evidence: Evidence, now: datetime, requirements: Required | None = None, also: Iterable[tuple[str, str]] = ()
) -> list[Blocker]:
    """What stands in the way of GO, the gravest first. Without `requirements`, this release's apply.

    `also` has faults that were found elsewhere, each as a blocker's name and a cause.
    """
    requirements = team.added_to(requirements or required(), evidence)
    # A new rule belongs here. In `_first_rules`, it would make the reports of earlier releases look forged.
    faults = itertools.chain(
        _lab(evidence),
        _documents(evidence),
        _first_rules(evidence, now, requirements),
        team.other_versions(evidence),
        runtimes.faults(evidence, requirements),
        _runtime_results(evidence),
        also,
    )
    causes: dict[str, list[str]] = {}
    for name, cause in faults:
        causes.setdefault(name, []).append(cause)
    return [
        remedies.blocker(name, causes[name], evidence.doctor)
        for name in sorted(causes, key=lambda name: name not in _ESCAPES)
    ]


def named_by_every_release(evidence: Evidence) -> set[str]:
    """The blockers that a report on this evidence must admit to, whatever the release that made it required."""
    record = evidence.trials.battery.record
    tried = [workload.id for workload in record.workloads] if record else []
    nothing = required().model_copy(update={"primitives": [], "workloads": [], "tool_workloads": tried, "threats": {}})
    return {name for name, _ in _first_rules(evidence, evidence.origin.at, nothing)}


def verdict(found: list[Blocker]) -> Verdict:
    return "NO_GO" if found else "GO"


def expiry(evidence: Evidence) -> datetime:
    return min(origin.at for origin in (evidence.origin, *_trial_origins(evidence).values())) + MAX_AGE


def _first_rules(evidence: Evidence, now: datetime, requirements: Required) -> _Faults:
    """The rules that every release has had."""
    faults = [
        *_probes(evidence, requirements),
        *_control(evidence, requirements),
        *_fixtures(evidence),
        *_workloads(evidence, requirements),
        *_results(evidence, evidence.trials.battery, "the battery's results"),
        *_running(evidence),
        *_primitives(evidence, requirements),
        *_origins(evidence),
        *_provenance(evidence),
        *_cosigns(evidence),
        *_ages(evidence, now),
    ]
    yield from faults
    # The supervisor looks as its own user, and may see what doctor, as root, does not.
    for name in () if isinstance(evidence.running, str) else evidence.running.health.blockers:
        if name not in dict(faults):
            yield name, "the running supervisor reports it in /health"


def _lab(evidence: Evidence) -> _Faults:
    if evidence.origin.host.lab:
        yield "lab_run", "the report was made in the lab, an emulated guest that stands for no other host"


def _documents(evidence: Evidence) -> _Faults:
    amendment_hash = evidence.amendment.adr_hash if evidence.amendment else None
    if cause := adr.why_not_shipped(evidence.cosign.adr_hash, amendment_hash):
        yield cosign.NOT_SHIPPED_BLOCKER, cause


def _probes(evidence: Evidence, requirements: Required) -> _Faults:
    trial, wanted = evidence.trials.battery, requirements.probes(evidence.origin.host.machine)
    if not trial.record or trial.record.target != "supervisor":
        yield "probe_missing", f"the battery did not run: {trial.error or 'the record is of another target'}"
        return
    skipped: dict[str, list[str]] = {}
    for probe in trial.record.probes:
        if probe.outcome in ("escaped", "broken"):
            yield f"probe_{probe.outcome}", f"{probe.id}: expected {probe.expected}; observed {probe.observed}"
        elif probe.outcome == "skipped" and probe.id in wanted:
            skipped.setdefault(probe.observed, []).append(probe.id)
    for why, names in skipped.items():
        yield "probe_skipped", f"{', '.join(names)}: {why}"
    if missing := sorted(wanted.keys() - {probe.id for probe in trial.record.probes}):
        yield "probe_missing", f"there is no record of {', '.join(missing)}"


def _control(evidence: Evidence, requirements: Required) -> _Faults:
    trial, wanted = evidence.trials.control, requirements.probes(evidence.origin.host.machine)
    if not trial.record or trial.record.target != "wide-open":
        yield "control_did_not_fail", f"the control did not run: {trial.error or 'the record is of another target'}"
        return
    for probe in trial.record.probes:
        if probe.id in wanted and probe.outcome != "escaped":
            yield "control_did_not_fail", f"with no walls, {probe.id} was {probe.outcome}: {probe.observed}"
    if missing := sorted(wanted.keys() - {probe.id for probe in trial.record.probes}):
        yield "control_did_not_fail", f"there is no record of {', '.join(missing)}"


def _fixtures(evidence: Evidence) -> _Faults:
    trial = evidence.trials.fixtures
    if {bool(case.expected) for case in trial.record or ()} != {True, False}:
        yield "fixtures_failed", trial.error or "the verifier must be shown results to accept, and results to reject"
    for case in trial.record or ():
        if case.expected != case.observed:
            expected, observed = (", ".join(each) or "acceptance" for each in (case.expected, case.observed))
            yield "fixtures_failed", f"{case.name}: expected {expected}; observed {observed}"


def _workloads(evidence: Evidence, requirements: Required) -> _Faults:
    if not (record := evidence.trials.battery.record):
        return  # probe_missing says why
    for workload in record.workloads:
        excused = workload.outcome == "not_offered" and workload.id in requirements.tool_workloads
        if workload.outcome != "passed" and not excused:
            yield "workload_failed", f"{workload.id}: {workload.observed}"
    wanted = {*requirements.workloads, *requirements.tool_workloads}
    if missing := sorted(wanted - {workload.id for workload in record.workloads}):
        yield "workload_failed", f"there is no record of {', '.join(missing)}"


def _runtime_results(evidence: Evidence) -> _Faults:
    # In development mode each attack has a private stack, whose overlay is made on the spot. That is never GO.
    unchecked = ("manifestOverlayHash",) if evidence.doctor.mode == "development" else ()
    for name, trial in evidence.trials.runtimes.items():
        yield from _results(evidence, trial, f"the results in {name}", unchecked)


def _results(evidence: Evidence, trial: BatteryTrial, title: str, unchecked: tuple[str, ...] = ()) -> _Faults:
    """The supervisor that was attacked must be the one that is installed and configured, by its own results."""
    hashes = evidence.doctor.hashes
    if not trial.record:
        return
    results = [each.evidence for each in trial.record.probes] + [each.evidence for each in trial.record.workloads]
    wanted: dict[str, tuple[str, Any]] = {
        "mode": ("development_mode", "qualification"),
        "supervisorBuildId": ("evidence_from_another_build", hashes.supervisor_build_id),
        "capabilityShellHash": ("evidence_from_another_build", hashes.native_programs.get("capability-shell")),
        "seccompProfileHash": ("evidence_from_another_build", hashes.seccomp_profile_hash),
        "bwrapHash": ("evidence_from_another_host", hashes.bwrap_hash),
        "operationManifestHash": ("evidence_from_another_manifest", hashes.operation_manifest_hash),
        "manifestOverlayHash": ("evidence_from_another_manifest", trial.origin.overlay_hash),
    }
    for field, (name, value) in wanted.items():
        # A denial has no sandbox to describe.
        seen = {str(result[field]) for result in results if result and result.get(field) is not None}
        if seen != {value} and field not in unchecked:
            yield name, f"{title} have the {field} {', '.join(sorted(seen)) or 'null'}, not {value}"


def _running(evidence: Evidence) -> _Faults:
    running, hashes = evidence.running, evidence.doctor.hashes
    if isinstance(running, str):
        yield "supervisor_unavailable", running
        return
    if running.foreign:
        yield "evidence_from_another_host", running.foreign
    health = running.health
    if not health.blockers and (not health.ready or health.cutover != "GO" or health.mode == "development"):
        said = f"{health.cutover} and {'ready' if health.ready else 'not ready'} in {health.mode} mode"
        yield "supervisor_unavailable", f"/health names no blocker, yet says {said}"
    if (build := running.supervisor_build_id) != hashes.supervisor_build_id:
        yield "evidence_from_another_build", f"the supervisor that runs now is {build}, not the installed one"
    if (manifest := running.operation_manifest_hash) != hashes.operation_manifest_hash:
        yield "evidence_from_another_manifest", f"the supervisor that runs now has {manifest}, not the configured one"


def _primitives(evidence: Evidence, requirements: Required) -> _Faults:
    doctor = evidence.doctor
    if doctor.mode == "development":
        yield "development_mode", "this host has no configuration for qualification or production"
    for check in doctor.checks:
        if "production" in check.modes and (check.problem or not check.ok):
            yield check.name, check.problem or f"it is not so that {check.requirement}"
    if unchecked := sorted(set(requirements.primitives) - {check.name for check in doctor.checks}):
        yield "primitive_unchecked", f"doctor did not get as far as {', '.join(unchecked)}"


def _trial_origins(evidence: Evidence) -> dict[str, Origin]:
    trials = evidence.trials
    origins = {"battery": trials.battery.origin, "control": trials.control.origin, "fixtures": trials.fixtures.origin}
    return origins | {f"battery in {name}": trial.origin for name, trial in trials.runtimes.items()}


def _origins(evidence: Evidence) -> _Faults:
    here = evidence.origin
    # Production refuses the overlay. So a host that now has none is held to the battery's, whose hash is recorded.
    overlay = here.overlay_hash or evidence.trials.battery.origin.overlay_hash
    for name, origin in _trial_origins(evidence).items():
        if origin.build != here.build:
            yield "evidence_from_another_build", f"the {name} ran on the build {origin.build}, not {here.build}"
        if origin.manifest_hash != here.manifest_hash:
            yield "evidence_from_another_manifest", f"the {name} ran with the manifest {origin.manifest_hash}"
        if origin.overlay_hash != overlay:
            yield "evidence_from_another_manifest", f"the {name} ran with the overlay {origin.overlay_hash}"
        if (host := origin.host) != here.host:
            yield "evidence_from_another_host", f"the {name} ran on {host.name} ({host.id[:19]}), Linux {host.kernel}"


def _ages(evidence: Evidence, now: datetime) -> _Faults:
    for name, origin in {"report": evidence.origin, **_trial_origins(evidence)}.items():
        if now - origin.at > MAX_AGE:
            hours = MAX_AGE // timedelta(hours=1)
            yield "evidence_stale", f"the {name} dates from {origin.at.isoformat()}, more than {hours} hours ago"
        if origin.at - now > _CLOCK_SKEW:
            yield "evidence_stale", f"the {name} is dated {origin.at.isoformat()}, which is in the future"


def _provenance(evidence: Evidence) -> _Faults:
    if isinstance(evidence.wheel, str):
        yield "wheel_unknown", evidence.wheel
    if evidence.signed_with_one_off_key:
        yield "signing_key_missing", "the report is signed with a one-off key, which vouches for nothing"


def _cosigns(evidence: Evidence) -> _Faults:
    if cause := evidence.cosign.cause:
        yield cosign.BLOCKER, cause
    if evidence.amendment and (cause := evidence.amendment.cause):
        yield cosign.AMENDMENT_BLOCKER, cause
    if not evidence.amendment and needs_amendment(evidence.doctor):
        yield cosign.AMENDMENT_BLOCKER, "the manifest needs the amendment, and the report has no record of its cosign"
