"""Runs every host check, and keeps the latest answers for health and for admission."""

import sys
from collections.abc import Iterator
from pathlib import Path

import hw_spec
from hw_spec.config import SupervisorConfig
from hw_spec.reasons import Reason
from hw_spec.service import Health
from hw_supervisor import binaries
from hw_supervisor.endings import Ending
from hw_supervisor.host import bwrap, kernel, paths
from hw_supervisor.host.findings import EVERY_MODE, PRODUCTION, Finding, blocking
from hw_supervisor.network import path
from hw_supervisor.parts import Parts
from hw_supervisor.resources import cgroups, quotas, uids

_COSIGN = Finding(
    "adr_cosign_pending",
    PRODUCTION,
    "ADR-022 is cosigned",
    "no cosign of ADR-022 is recorded, and this release has no way to record one",
    "prove the host in qualification mode; production stays closed until the ADR's signers have cosigned",
)


def primitives(config: SupervisorConfig, bound: list[Path]) -> Iterator[Finding]:
    """The checks that only look, and need no supervisor."""
    root = Path(config.root).resolve()
    trusted = [
        bwrap.locate(config),
        Path(sys.executable).resolve(),
        Path(hw_spec.__file__).resolve(),
        *(program.resolve() for program in binaries.NATIVE.iterdir()),
        *(Path(name).resolve() for name in (config.manifest, config.manifest_overlay) if name),
    ]
    yield from kernel.check()
    yield from uids.check(range(config.first_uid, config.first_uid + config.uid_count))
    yield from paths.check(root, trusted, bound)
    yield from cgroups.check(config.cgroup_root, root)
    yield from quotas.check(root)
    yield from path.check()
    yield _COSIGN


class Readiness:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._mode = parts.config.mode
        self._bwrap_findings: list[Finding] = []
        self._looked: list[Finding] = []
        self._tried: list[Finding] = []
        self.bwrap: bwrap.Bwrap | None = None
        #: Set at the start and after any failed launch, and cleared by a trial that succeeds.
        self.needs_trial = True

    @property
    def findings(self) -> list[Finding]:
        return self._looked + self._tried

    def look(self, cleanups_abandoned: int = 0) -> None:
        parts = self._parts
        if not (self.bwrap and self.bwrap.binary.unchanged()):
            self.bwrap, self._bwrap_findings = bwrap.inspect(parts.config, parts.launcher)
            self.needs_trial = True
        parts.compute.prepare()
        changed = [name for name, binary in parts.natives.items() if not binary.unchanged()]
        self._looked = [
            *self._bwrap_findings,
            Finding(
                "seccomp_unavailable",
                EVERY_MODE,
                "the seccomp filter compiles",
                parts.seccomp if isinstance(parts.seccomp, str) else None,
                "sudo apt-get install libseccomp2 (2.5.4 or later), then restart the supervisor",
            ),
            Finding(
                "native_program_changed",
                EVERY_MODE,
                "the native programs are the ones that were hashed",
                f"{', '.join(changed)} changed under {parts.root.runtime}" if changed else None,
                "find out what changed it, then restart the supervisor",
            ),
            Finding(
                "cleanup_abandoned",
                EVERY_MODE,
                "every failed cleanup succeeded within its TTL",
                f"{cleanups_abandoned} did not" if cleanups_abandoned else None,
                "remove the cause that the supervisor's log names, then restart the supervisor, which sweeps",
            ),
            *primitives(parts.config, parts.bound_paths),
        ]

    def may_try(self) -> bool:
        """Production is tried before its cosign, so that the cosign is then the only thing missing."""
        return not [finding for finding in blocking(self._looked, self._mode) if finding is not _COSIGN]

    def tried(self, failure: str | None) -> None:
        self._tried = list(kernel.explain_launch(failure, bwrap.locate(self._parts.config)))
        self.needs_trial = failure is not None

    def blockers(self) -> list[Finding]:
        return blocking(self.findings, self._mode)

    def require(self) -> None:
        if blockers := self.blockers():
            advice = "".join(f"\n  {finding}" for finding in blockers)
            raise Ending(Reason.HOST_NOT_READY, f"This host cannot run sandboxes in {self._mode} mode:{advice}")

    def health(self, cleanups_pending: int) -> Health:
        blockers = [finding.name for finding in blocking(self.findings, "production")]
        if self._mode == "development":
            blockers.append("development_mode")
        return Health(
            ready=not self.blockers(),
            mode=self._mode,
            cutover="NO_GO" if blockers else "GO",
            blockers=blockers,
            cleanups_pending=cleanups_pending,
        )
