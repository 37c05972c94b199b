"""Runs every host check, and keeps the latest answers for health and for admission."""

import sys
from collections.abc import Iterator
from pathlib import Path

import hw_spec
from hw_spec.config import SupervisorConfig
from hw_spec.errors import refuse
from hw_spec.reasons import Reason
from hw_spec.service import Health
from hw_supervisor import binaries
from hw_supervisor.catalog import Catalog
from hw_supervisor.endings import Ending
from hw_supervisor.host import bwrap, kernel, paths
from hw_supervisor.host.findings import EVERY_MODE, PRODUCTION, Finding, blocking
from hw_supervisor.network import path
from hw_supervisor.parts import Parts
from hw_supervisor.resources import cgroups, quotas, uids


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


class Readiness:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._mode = parts.config.mode
        self._bwrap_findings: list[Finding] = []
        self._looked: list[Finding] = []
        self._tried: list[Finding] = []
        self._conclusion: tuple[list[Finding], str | None] = [], None
        self.bwrap: bwrap.Bwrap | None = None
        #: Set at the start and after any failed launch, and cleared by a trial that succeeds.
        self.needs_trial = True

    @property
    def findings(self) -> list[Finding]:
        return self._looked + self._tried

    def look(self, cleanups_abandoned: int = 0) -> None:
        """It never raises, which would leave the last answer standing."""
        try:
            findings, failure = self._inspect(cleanups_abandoned), None
        except Exception as error:
            findings, failure = [], f"{type(error).__name__}: {error}"
        fix = "put back what is missing, or install the release again and restart the supervisor"
        finished = Finding("host_check_failed", EVERY_MODE, "every check of the host can run", failure, fix)
        self._looked = [*findings, finished, self._parts.approval.look()]
        self._conclude()

    def _inspect(self, cleanups_abandoned: int) -> list[Finding]:
        parts = self._parts
        if not (self.bwrap and self.bwrap.binary.unchanged()):
            self.bwrap, self._bwrap_findings = bwrap.inspect(parts.config, parts.launcher)
            self.needs_trial = True
        parts.compute.prepare()
        changed = [name for name, binary in parts.natives.items() if not binary.unchanged()]
        return [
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
            *primitives(parts.config, parts.catalog.bound_paths),
        ]

    def may_try(self) -> bool:
        """Production is tried before its cosign, so that the cosign is then the only thing missing."""
        return not [finding for finding in blocking(self._looked, self._mode) if finding.modes != PRODUCTION]

    def can_launch(self) -> bool:
        """As far as the last trial showed."""
        return self.may_try() and not blocking(self._tried, self._mode)

    def tried(self, failure: str | None) -> None:
        self._tried = list(kernel.explain_launch(failure, bwrap.locate(self._parts.config)))
        self.needs_trial = failure is not None
        self._conclude()

    def vet(self, catalog: Catalog) -> None:
        """Refuses a new manifest that would make a blocker of its own."""
        standing = {finding.name for finding in self.blockers()}
        for finding in blocking(primitives(self._parts.config, catalog.bound_paths), self._mode):
            if finding.name not in standing:
                raise refuse("", str(finding), catalog.loaded.source)

    def _conclude(self) -> None:
        """In one assignment, so that no operation pairs one look's blockers with another's ADR."""
        adr_hash = self._parts.approval.adr_hash if self._mode == "production" else None
        self._conclusion = blocking(self.findings, self._mode), adr_hash

    def blockers(self) -> list[Finding]:
        return self._conclusion[0]

    def require(self) -> str | None:
        """Raises the Ending for a host that is blocked. In production, returns the digest of the cosigned ADR."""
        blockers, adr_hash = self._conclusion
        if blockers:
            advice = "".join(f"\n  {finding}" for finding in blockers)
            raise Ending(Reason.HOST_NOT_READY, f"This host cannot run sandboxes in {self._mode} mode:{advice}")
        return adr_hash

    def health(self, cleanups_pending: int, draining: bool) -> Health:
        blockers = [finding.name for finding in blocking(self.findings, "production")]
        blockers += ["development_mode"] * (self._mode == "development") + ["draining"] * draining
        return Health(
            ready=not self.blockers() and not draining,
            mode=self._mode,
            cutover="NO_GO" if blockers else "GO",
            blockers=blockers,
            cleanups_pending=cleanups_pending,
            receipt_key=self._parts.key.public,
        )
