"""The report as one HTML page, with no script and nothing to fetch."""

import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import jinja2

from hw_reports import files
from hw_reports.required import required
from hw_reports.summary import Summary
from hw_spec.probes import KnockoutRecord, ProbeRecord
from hw_spec.text import inert
from hw_spec.wire import read_file

_WORST_FIRST = ("escaped", "broken", "missing", "skipped", "contained")


@dataclass(frozen=True)
class _Probe:
    id: str
    record: ProbeRecord | None
    control: ProbeRecord | None

    @property
    def outcome(self) -> str:
        return self.record.outcome if self.record else "missing"


def read_knockouts(path: Path) -> list[KnockoutRecord]:
    return [KnockoutRecord.from_json(line, str(path)) for line in read_file(path).splitlines() if line.strip()]


def write(path: Path, summary: Summary, knockouts: list[KnockoutRecord], allure: Path | None) -> None:
    def finalize(value: object) -> object:
        return inert(value) if type(value) is str else value

    environment = jinja2.Environment(
        autoescape=True, finalize=finalize, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    threat_of = required().probes("x86_64")
    html = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8")).render(
        summary=summary,
        evidence=summary.evidence,
        threats=_threats(summary),
        knockouts=[
            (row.wall, *(sorted({threat_of.get(name, name) for name in names}) for names in (row.escaped, row.held)))
            for row in knockouts
        ],
        # Quoting turns a colon into %3A, so the link is always a path.
        allure=allure and quote(os.fsencode(os.path.relpath(allure, path.parent))),
    )
    files.replace(path, html.encode())


def _threats(summary: Summary) -> list[tuple[str, str, list[_Probe]]]:
    """Each threat with its worst outcome and its probes, the worst first."""
    trials = summary.evidence.trials
    confined, control = (
        {probe.id: probe for probe in trial.record.probes} if trial.record else {}
        for trial in (trials.battery, trials.control)
    )
    threats: dict[str, list[_Probe]] = {}
    for name, threat in summary.requirements.probes(summary.evidence.origin.host.machine).items():
        threats.setdefault(threat, []).append(_Probe(name, confined.get(name), control.get(name)))
    rows = [(name, min((p.outcome for p in each), key=_WORST_FIRST.index), each) for name, each in threats.items()]
    return sorted(rows, key=lambda row: _WORST_FIRST.index(row[1]))
