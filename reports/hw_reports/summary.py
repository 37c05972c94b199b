"""A report as people and programs read it: judged at a given time, with what else they should know."""

import textwrap
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from hw_reports import runtimes, team, verdict
from hw_reports.demands import Demands
from hw_reports.evidence import Evidence
from hw_reports.remedies import Blocker
from hw_reports.required import Required, required
from hw_reports.statement import Statement
from hw_spec.cosign import CosignStatus
from hw_spec.probes import BatteryRecord
from hw_spec.text import inert

_CAUSES_SHOWN = 5


@dataclass(frozen=True)
class Tally:
    """A count to show, such as "95 of 95 contained". The verdict is never made from these."""

    title: str
    good: int
    total: int
    word: str


@dataclass(frozen=True)
class Summary:
    statement: Statement
    blockers: list[Blocker]

    @classmethod
    def of(cls, statement: Statement, now: datetime, demands: Demands | None = None) -> Self:
        """Judges by this release's requirements. A blocker that the report was signed with stays one."""
        said = statement.predicate
        unmet = list(demands.unmet(said.evidence)) if demands else []
        found = {blocker.name for blocker in verdict.blockers(said.evidence, now)}
        kept = [(name, "the report was signed with this blocker") for name in said.blockers if name not in found]
        return cls(statement, verdict.blockers(said.evidence, now, also=[*kept, *unmet]))

    @property
    def evidence(self) -> Evidence:
        return self.statement.predicate.evidence

    @property
    def requirements(self) -> Required:
        """This release's, and the team's own probes."""
        return team.added_to(required(), self.evidence)

    @property
    def verdict(self) -> verdict.Verdict:
        return verdict.verdict(self.blockers)

    @property
    def expires(self) -> datetime:
        return verdict.expiry(self.evidence)

    @property
    def headline(self) -> str:
        may = "must not" if self.blockers else "may"
        return f"This build {may} take production traffic on {self.evidence.origin.host.name}."

    @property
    def _amendment_hash(self) -> str | None:
        return self.evidence.amendment.adr_hash if self.evidence.amendment else None

    @property
    def notes(self) -> list[str]:
        evidence = self.evidence
        notes = [self.statement.predicate.scope]
        if evidence.signed_with_one_off_key:
            notes.append("No signing key is configured, so it is signed with a one-off key, and can never be GO.")
        as_made = {blocker.name for blocker in verdict.blockers(evidence, evidence.origin.at)}
        if as_made != set(self.statement.predicate.blockers):
            notes.append("A release with other requirements made this report. It is judged by this release's as well.")
        workloads = evidence.trials.battery.record.workloads if evidence.trials.battery.record else []
        if untried := [workload.id for workload in workloads if workload.outcome == "not_offered"]:
            notes.append(f"Not tried, because no sandbox here is offered their tools: {', '.join(untried)}.")
        if own := team.of(evidence):
            notes.append(f"The team's own probes are required too: {', '.join(own)}.")
        if unpinned := [runtime.name for runtime, _ in self.runtimes if not runtime.hash]:
            notes.append(
                f"Not pinned: {', '.join(unpinned)}. A runtime that binds host folders changes with them, as in a "
                "package upgrade, and no evidence shows that."
            )
        return notes

    @property
    def cosigns(self) -> dict[str, CosignStatus]:
        """The cosign of each document that this host needs, by the document's title."""
        documents = {"ADR-022": self.evidence.cosign, "Amendment": self.evidence.amendment}
        return {title: status for title, status in documents.items() if status}

    @property
    def runtimes(self) -> list[tuple[runtimes.Runtime, str]]:
        """Each runtime of the manifest, with the worst outcome inside it."""
        return [(runtime, runtime.outcome(required())) for runtime in runtimes.of(self.evidence)]

    @property
    def tallies(self) -> list[Tally]:
        evidence, wanted = self.evidence, self.requirements
        trials, probes = evidence.trials, wanted.probes(evidence.origin.host.machine)

        def count(record: BatteryRecord | None, outcome: str) -> int:
            return len({p.id for p in record.probes if p.outcome == outcome} & probes.keys()) if record else 0

        checks = [c for c in evidence.doctor.checks if "production" in c.modes and c.modes != ["production"]]
        fixtures = trials.fixtures.record or []
        workloads = Counter(each.outcome for each in (trials.battery.record.workloads if trials.battery.record else ()))
        offered = len(wanted.workloads) + len(wanted.tool_workloads) - workloads["not_offered"]
        inside = [outcome for _, outcome in self.runtimes]
        return [
            Tally("Primitives", sum(check.ok for check in checks), len(checks), "present"),
            Tally("Probes", count(trials.battery.record, "contained"), len(probes), "contained"),
            Tally("Control", count(trials.control.record, "escaped"), len(probes), "escape with no walls"),
            Tally("Runtimes", inside.count("contained"), len(inside), "contain their probes"),
            Tally("Fixtures", sum(case.expected == case.observed for case in fixtures), len(fixtures), "judged right"),
            Tally("Workloads", workloads["passed"], offered, "pass"),
            *(
                Tally(title, len(set(status.signers.values()) - {None}), len(status.signers), "have signed")
                for title, status in self.cosigns.items()
            ),
        ]

    def as_json(self) -> dict[str, Any]:
        return {
            "reportVersion": 1,
            "verdict": self.verdict,
            "blockers": [blocker.name for blocker in self.blockers],
            "details": [blocker.to_wire() for blocker in self.blockers],
            "notes": self.notes,
            "origin": self.evidence.origin.to_wire(),
            "batteryOverlayHash": self.evidence.trials.battery.origin.overlay_hash,
            "runtimes": {
                runtime.name: {"runtimeHash": runtime.hash, "pinned": bool(runtime.hash), "outcome": outcome}
                for runtime, outcome in self.runtimes
            },
            "teamProbes": {name: probe.to_wire() for name, probe in team.of(self.evidence).items()},
            "adrHash": self.evidence.cosign.adr_hash,
            "amendmentHash": self._amendment_hash,
            "signers": self.evidence.cosign.signers,
            "expires": self.expires.isoformat(),
            "signedBy": self.statement.predicate.signed_by,
            "subjects": [subject.to_wire() for subject in self.statement.subject],
        }

    def as_text(self) -> str:
        def wrapped(text: str, first: str = "") -> str:
            # Folding also takes out the line breaks, with which recorded text could pose as a line of ours.
            line = " ".join(inert(text).split())
            return textwrap.fill(line, 110, initial_indent=first, subsequent_indent=" " * len(first) or "  ")

        lines = [wrapped(f"{self.verdict}: {self.headline}"), ""]
        lines += [f"  {t.title:11} {t.good:3} of {t.total:<3} {t.word}" for t in self.tallies]
        if self.runtimes:
            lines += ["", *(wrapped(f"runtime {each.name}: {each.pin}", "  ") for each, _ in self.runtimes)]
        for blocker in self.blockers:
            lines += ["", wrapped(f"{blocker.name}, for {blocker.owner}")]
            lines += [wrapped(cause, "  why: ") for cause in blocker.causes[:_CAUSES_SHOWN]]
            if more := len(blocker.causes[_CAUSES_SHOWN:]):
                lines.append(f"       and {more} more, which the page lists")
            lines.append(wrapped(blocker.remedy, "  fix: "))
        expiry = f"The evidence counts until {self.expires:%Y-%m-%d %H:%M %Z}."
        return "\n".join([*lines, "", *map(wrapped, (*self.notes, expiry))])
