"""What a team's own probes add to the requirements. Pure."""

from collections.abc import Iterable, Iterator, Mapping

from hw_reports.evidence import Evidence, RequiredProbe
from hw_reports.required import Required
from hw_spec.team_probes import TeamProbe


def required_by(probes: Iterable[TeamProbe]) -> dict[str, RequiredProbe]:
    return {probe.id: RequiredProbe(threat=probe.contract.threat, hash=probe.hash) for probe in probes}


def of(evidence: Evidence) -> dict[str, RequiredProbe]:
    """Those that the report was given, and those that ran. So a report that reuses records cannot drop one."""
    records = filter(None, (evidence.trials.control.record, evidence.trials.battery.record))
    ran = {
        probe.id: RequiredProbe(threat=probe.threat, hash=probe.probe_hash)
        for record in records
        for probe in record.probes
        if probe.probe_hash
    }
    return ran | (evidence.team_probes or {})


def added_to(requirements: Required, evidence: Evidence) -> Required:
    threats = {threat: list(names) for threat, names in requirements.threats.items()}
    for name, probe in of(evidence).items():
        threats.setdefault(probe.threat, []).append(name)
    return requirements.model_copy(update={"threats": threats})


def other_versions(evidence: Evidence) -> Iterator[tuple[str, str]]:
    """A record counts only for the very program and contract that are required."""
    wanted = of(evidence)
    for title, trial in (("battery", evidence.trials.battery), ("control", evidence.trials.control)):
        for probe in trial.record.probes if trial.record else ():
            if probe.id in wanted and probe.probe_hash != (now := wanted[probe.id].hash):
                yield "probe_missing", f"the {title} ran {probe.id} as {probe.probe_hash}, and it is now {now}"


def not_required(evidence: Evidence, demanded: Mapping[str, RequiredProbe]) -> Iterator[tuple[str, str]]:
    """For whoever checks a report against probes of their own."""
    present = of(evidence)
    for name, probe in demanded.items():
        if name not in present:
            yield "probe_missing", f"you demand {name}, and the report was made without it"
        elif present[name].hash != probe.hash:
            yield "probe_missing", f"you demand {name} as {probe.hash}, and the report has {present[name].hash}"
