"""What changed between two reports. Times, and what a probe printed, differ on every run and are left out."""

import itertools
from collections.abc import Callable, Iterable, Mapping

from hw_reports import runtimes, team
from hw_reports.evidence import BatteryTrial, Evidence
from hw_reports.statement import Statement
from hw_reports.summary import Summary
from hw_spec.text import inert
from hw_spec.wire import WireModel

#: What a report says under one heading, by name. None is the same as no entry.
_Facts = Mapping[str, str | None]


class Change(WireModel):
    section: str
    name: str
    #: Null for what one of the reports does not have.
    old: str | None
    new: str | None


def between(old: Statement, new: Statement) -> list[Change]:
    before, after = _facts(old), _facts(new)
    return [
        Change(section=section, name=name, old=before[section].get(name), new=after[section].get(name))
        for section in before
        for name in {**before[section], **after[section]}
        if before[section].get(name) != after[section].get(name)
    ]


def as_text(changes: list[Change]) -> str:
    lines = []
    for section, grouped in itertools.groupby(changes, key=lambda change: change.section):
        lines.append(section)
        for change in grouped:
            old, new = ("(none)" if value is None else value for value in (change.old, change.new))
            # With a line break, recorded text could pose as a line of ours.
            lines.append("  " + " ".join(inert(f"{change.name}: {old} -> {new}").split()))
    return "\n".join(lines) or "Nothing changed."


def _facts(statement: Statement) -> dict[str, _Facts]:
    evidence = statement.predicate.evidence
    # Judged as of its own time, since an older report's age is no change.
    summary = Summary.of(statement, evidence.origin.at)
    return {
        "report": {"verdict": summary.verdict, "signed by": statement.predicate.signed_by},
        "blockers": {blocker.name: "blocks" for blocker in summary.blockers},
        **{section: describe(evidence) for section, describe in _SECTIONS.items()},
    }


def _build(evidence: Evidence) -> _Facts:
    hashes = evidence.doctor.hashes
    return {
        "wheel": None if isinstance(evidence.wheel, str) else f"{evidence.wheel.name} {evidence.wheel.hash}",
        "installed files": evidence.origin.build,
        "supervisor": hashes.supervisor_build_id,
        "seccomp profile": hashes.seccomp_profile_hash,
        **{f"bin/{name}": value for name, value in hashes.native_programs.items()},
    }


def _manifest(evidence: Evidence) -> _Facts:
    return {
        "manifest": evidence.origin.manifest_hash,
        "overlay": evidence.origin.overlay_hash,
        "battery's overlay": evidence.trials.battery.origin.overlay_hash,
    }


def _runtimes(evidence: Evidence) -> _Facts:
    named = runtimes.of(evidence)
    outcomes = _joined((f"{probe.id} in {each.name}", probe.outcome) for each in named for probe in each.probes)
    worse = {name: outcome for name, outcome in outcomes.items() if outcome != "contained"}
    return {**{each.name: each.pin for each in named}, **worse, **_profiles(evidence)}


def _profiles(evidence: Evidence) -> _Facts:
    """A profile covers the mounts of a sandbox that ran, also where a runtime has no digest."""
    record = evidence.trials.battery.record
    if not record:
        return {}
    results = [("profile of the workloads", each.evidence) for each in record.workloads]
    results += [("profiles of the probes", each.evidence) for each in record.probes]
    return _joined(
        [(name, str(seen)) for name, result in results if result and (seen := result.get("sandboxProfileHash"))]
        + [("no tools for", each.id) for each in record.workloads if each.outcome == "not_offered"]
    )


def _kernel(evidence: Evidence) -> _Facts:
    return {"release": evidence.origin.host.kernel, "machine": evidence.origin.host.machine}


def _host(evidence: Evidence) -> _Facts:
    host, doctor = evidence.origin.host, evidence.doctor
    return {"name": host.name, "id": host.id, "mode": doctor.mode, "bubblewrap": doctor.hashes.bwrap_hash}


def _cosigns(evidence: Evidence) -> _Facts:
    facts: dict[str, str | None] = {}
    for title, status in (("ADR", evidence.cosign), ("amendment", evidence.amendment)):
        if status:
            facts |= {title: status.adr_hash} | {f"{title}, {name}": key for name, key in status.signers.items()}
    return facts


def _probes(trial: BatteryTrial) -> _Facts:
    return _joined((probe.id, probe.outcome) for probe in (trial.record.probes if trial.record else ()))


def _workloads(evidence: Evidence) -> _Facts:
    record = evidence.trials.battery.record
    return _joined((workload.id, workload.outcome) for workload in (record.workloads if record else ()))


def _fixtures(evidence: Evidence) -> _Facts:
    cases = evidence.trials.fixtures.record or ()
    return _joined((case.name, "judged right" if case.expected == case.observed else "misjudged") for case in cases)


def _joined(pairs: Iterable[tuple[str, str]]) -> _Facts:
    """All the values of each name, so that a second record of a probe cannot hide the first."""
    values: dict[str, set[str]] = {}
    for name, value in pairs:
        values.setdefault(name, set()).add(value)
    return {name: ", ".join(sorted(each)) for name, each in values.items()}


_SECTIONS: dict[str, Callable[[Evidence], _Facts]] = {
    "build": _build,
    "manifest": _manifest,
    "runtimes": _runtimes,
    "kernel": _kernel,
    "host": _host,
    "cosigns": _cosigns,
    "probes": lambda evidence: _probes(evidence.trials.battery),
    "team's probes": lambda evidence: {name: probe.hash for name, probe in team.of(evidence).items()},
    "control": lambda evidence: _probes(evidence.trials.control),
    "workloads": _workloads,
    "fixtures": _fixtures,
}
