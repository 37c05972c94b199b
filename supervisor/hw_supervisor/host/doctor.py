"""`hw-supervisor doctor`: every host check, for each mode, with the fix."""

import asyncio
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hw_spec.config import SupervisorConfig
from hw_spec.result import Mode
from hw_spec.text import inert
from hw_supervisor import manifests, runtimes
from hw_supervisor.host.findings import EVERY_MODE, Finding, blocking
from hw_supervisor.host.readiness import primitives
from hw_supervisor.mounts import MountPolicy
from hw_supervisor.supervisor import Supervisor


def examine(config: SupervisorConfig) -> list[Finding]:
    """The trial sandbox runs in a temporary root, so a supervisor that is serving is not disturbed."""

    async def try_out(root: str) -> list[Finding]:
        trial = {"mode": "development", "root": root, "manifest": None, "manifest_overlay": None}
        async with Supervisor(config.model_copy(update=trial)) as supervisor:
            return supervisor.readiness.findings

    roots = runtimes.resolve(manifests.load(config), MountPolicy(config.root))
    bound = [Path(bind.source) for root in roots.values() for bind in root.binds]
    with tempfile.TemporaryDirectory(prefix="hw-doctor-") as root:
        tried = asyncio.run(try_out(root))
    findings = {finding.name: finding for finding in tried}
    for finding in primitives(config, bound):
        # What kept the trial from running must stay visible.
        if finding.problem or "development" not in finding.modes or not findings[finding.name].problem:
            findings[finding.name] = finding
    return sorted(findings.values(), key=lambda finding: -len(finding.modes))


def as_json(findings: list[Finding], mode: Mode) -> dict[str, Any]:
    blockers = {each: [finding.name for finding in blocking(findings, each)] for each in EVERY_MODE}
    return {
        "doctorVersion": 1,
        "mode": mode,
        "ready": not blockers[mode],
        "cutover": "NO_GO" if blockers["production"] else "GO",
        "blockers": blockers["production"],
        "modes": {each: {"ready": not names, "blockers": names} for each, names in blockers.items()},
        "checks": [
            dataclasses.asdict(finding) | {"ok": not finding.problem, "fix": finding.problem and finding.fix}
            for finding in findings
        ],
    }


def as_text(findings: list[Finding], mode: Mode) -> str:
    def section(heading: str, modes: tuple[Mode, ...]) -> Iterator[str]:
        yield heading
        for finding in (finding for finding in findings if finding.modes == modes):
            if finding.problem:
                yield f"  FAIL  {finding.name}: {finding.problem}\n        fix: {finding.fix}"
            else:
                yield f"  ok    {finding.requirement}"
        yield ""

    lines: list[str] = []
    for index, each in enumerate(EVERY_MODE):
        count = len(blocking(findings, each))
        verdict = (f"blocked by {count}" if count else "ready") + (" (the mode asked about)" if each == mode else "")
        lines += section(f"{each}{', which also needs the above' if index else ''}: {verdict}", EVERY_MODE[index:])
    return inert("\n".join([*lines, *section("proxy-only operations, in any mode:", ())]).rstrip())
