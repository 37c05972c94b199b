"""`hw-supervisor doctor`: every host check, for each mode, with the fix."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from typing import Any

from hw_spec.config import SupervisorConfig
from hw_spec.doctor import Hashes
from hw_spec.manifest import LoadedManifest
from hw_spec.probes import NOT_PINNED
from hw_spec.result import Mode
from hw_spec.text import inert
from hw_supervisor.daemon.checks import primitives
from hw_supervisor.daemon.supervisor import Supervisor
from hw_supervisor.host import binaries, bwrap
from hw_supervisor.policy.findings import EVERY_MODE, Finding, blocking
from hw_supervisor.runtimes.catalog import CheckedManifest
from hw_supervisor.sandbox import seccomp


@dataclasses.dataclass(frozen=True)
class Examination:
    findings: list[Finding]
    hashes: Hashes
    #: The digest of each runtime's image. The battery's overlay does not count.
    runtimes: dict[str, str | None] = dataclasses.field(default_factory=dict)


def examine(config: SupervisorConfig) -> Examination:
    """The trial sandbox runs in a temporary root, so a supervisor that is serving is not disturbed."""

    def try_out(root: str) -> list[Finding]:
        trial = {"mode": "development", "root": root, "manifest": None, "manifest_overlay": None, "signing_key": None}
        with Supervisor(config.model_copy(update=trial | {"pool_size": 0})) as supervisor:
            return supervisor.parts.readiness.findings(loaded)

    checked = CheckedManifest.read(config)
    loaded = checked.loaded
    with tempfile.TemporaryDirectory(prefix="hw-doctor-") as root:
        tried = try_out(root)
    findings = {finding.name: finding for finding in tried}
    for finding in primitives(config, checked.bound_paths):
        # What kept the trial from running must stay visible.
        if finding.problem or "development" not in finding.modes or not findings.get(finding.name, finding).problem:
            findings[finding.name] = finding
    ordered = sorted(findings.values(), key=lambda finding: -len(finding.modes))
    runtimes = {name: runtime.image for name, runtime in (loaded.without_overlay or loaded.manifest).runtimes.items()}
    return Examination(ordered, _hashes(config, loaded), runtimes)


def _hashes(config: SupervisorConfig, loaded: LoadedManifest) -> Hashes:
    """A finding says why, if the filter or bwrap is missing."""
    seccomp_hash = bwrap_hash = None
    with contextlib.suppress(RuntimeError, OSError, AttributeError):
        seccomp_hash = seccomp.compile_filter().hash
    with contextlib.suppress(OSError):
        bwrap_hash = binaries.Binary.read(bwrap.locate(config)).hash
    return Hashes(
        supervisor_build_id=binaries.build_id(),
        operation_manifest_hash=loaded.hash,
        manifest_overlay_hash=loaded.overlay_hash,
        seccomp_profile_hash=seccomp_hash,
        bwrap_hash=bwrap_hash,
        native_programs={path.name: binaries.Binary.read(path).hash for path in sorted(binaries.NATIVE.iterdir())},
    )


def as_json(examination: Examination, mode: Mode) -> dict[str, Any]:
    """A `hw_spec.doctor.DoctorRecord`."""
    findings = examination.findings
    blockers = {each: [finding.name for finding in blocking(findings, each)] for each in EVERY_MODE}
    cutover = blockers["production"] + ["development_mode"] * (mode == "development")
    return {
        "doctorVersion": 1,
        "mode": mode,
        "ready": not blockers[mode],
        "cutover": "NO_GO" if cutover else "GO",
        "blockers": cutover,
        "modes": {each: {"ready": not names, "blockers": names} for each, names in blockers.items()},
        "checks": [
            dataclasses.asdict(finding) | {"ok": not finding.problem, "fix": finding.problem and finding.fix}
            for finding in findings
        ],
        "hashes": examination.hashes.to_wire(),
        "runtimes": examination.runtimes,
    }


def as_text(examination: Examination, mode: Mode) -> str:
    findings = examination.findings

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
    lines += section("proxy-only operations and some programs, in any mode:", ())
    lines += ["runtimes:", *(f"  {name:12}  {image or NOT_PINNED}" for name, image in examination.runtimes.items())]
    return inert("\n".join(lines))
