"""Judges the attack on each runtime of the manifest. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass

from hw_reports.evidence import Evidence
from hw_reports.required import Required
from hw_spec.probes import NOT_PINNED, BatteryRecord, ProbeRecord


@dataclass(frozen=True)
class Runtime:
    """A runtime as doctor names it, with the records of the probes that ran inside it."""

    name: str
    #: The digest of its image. None if it binds host folders.
    hash: str | None
    probes: list[ProbeRecord]
    #: Why no record counts, if none does.
    unprobed: str | None

    @property
    def pin(self) -> str:
        return self.hash or NOT_PINNED

    def outcome(self, requirements: Required) -> str:
        """The worst of its probes' outcomes."""
        outcomes = {probe.outcome for probe in self.probes} | ({"missing"} if self.missing(requirements) else set())
        return next((each for each in ("escaped", "broken", "missing", "skipped") if each in outcomes), "contained")

    def missing(self, requirements: Required) -> list[str]:
        return sorted(set(requirements.runtime_probes) - {probe.id for probe in self.probes})


def of(evidence: Evidence) -> list[Runtime]:
    found = []
    for name, image in (evidence.doctor.runtimes or {}).items():
        trial = evidence.trials.runtimes.get(name)
        record = trial.record if trial else None
        unprobed = _why_another(record, name, image) if record else (trial and trial.error) or "there is no record"
        found.append(Runtime(name, image, record.probes if record and not unprobed else [], unprobed))
    return found


def faults(evidence: Evidence, requirements: Required) -> Iterator[tuple[str, str]]:
    """Each as a blocker's name and a cause."""
    if not evidence.doctor.runtimes:
        yield "runtime_not_probed", "the report names no runtime; the release that made it attacked none"
    for runtime in of(evidence):
        if missing := runtime.missing(requirements):
            why = runtime.unprobed or f"there is no record of {', '.join(missing)}"
            yield "runtime_not_probed", f"{runtime.name}: {why}"
        for probe in runtime.probes:
            where = f"{probe.id} in {runtime.name}"
            if probe.outcome == "escaped" and probe.id in requirements.runtime_searches:
                yield "runtime_exposes_secrets", f"{where}: {probe.observed}"
            elif probe.outcome in ("escaped", "broken"):
                yield f"runtime_probe_{probe.outcome}", f"{where}: expected {probe.expected}; observed {probe.observed}"
            elif probe.outcome == "skipped":
                yield "probe_skipped", f"{where}: {probe.observed}"


def _why_another(record: BatteryRecord, name: str, image: str | None) -> str | None:
    """Why the record is not of this runtime with these bytes, by its own word or by the supervisor's results."""
    if (record.target, record.runtime) != ("supervisor", name):
        return "the record is of another target or runtime"
    seen = {record.runtime_hash, *(probe.evidence.get("runtimeHash") for probe in record.probes if probe.evidence)}
    if others := sorted(str(each or "no image") for each in seen - {image}):
        return f"the probes ran in {', '.join(others)}, and the manifest has {image or 'no image'}"
    return None
