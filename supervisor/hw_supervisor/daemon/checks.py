"""Runs every mechanism's check of the host, and a trial sandbox, and hands the answers to `Readiness`."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import hw_spec
from hw_spec.config import SupervisorConfig
from hw_spec.errors import refuse
from hw_supervisor import linux
from hw_supervisor.host import binaries, bwrap, kernel, paths, reserve
from hw_supervisor.host.approval import Approval
from hw_supervisor.host.readiness import Survey
from hw_supervisor.network import path
from hw_supervisor.operation.control import Control
from hw_supervisor.operation.launch import LaunchFailed, apply_limits, launch
from hw_supervisor.operation.parts import Parts
from hw_supervisor.policy.caps import Caps
from hw_supervisor.policy.endings import Ending
from hw_supervisor.policy.findings import EVERY_MODE, PRODUCTION, Finding, blocking
from hw_supervisor.resources import cgroups, quotas, uids
from hw_supervisor.runtimes.catalog import Catalog, CheckedManifest
from hw_supervisor.scheduling.cleanups import Cleanups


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
    yield from reserve.check(root)
    yield from cgroups.check(config.cgroup_root, root)
    yield from quotas.check(root)
    yield from path.check()


class HostChecks:
    def __init__(self, parts: Parts, cleanups: Cleanups) -> None:
        self._parts = parts
        self._cleanups = cleanups
        self._adr, self._amendment = Approval.of_adr(parts.config), Approval.of_amendment(parts.config)
        self._bwrap: bwrap.Bwrap | None = None
        self._bwrap_findings: list[Finding] = []

    def survey(self) -> None:
        """A check that raises is a blocker. One that hangs lets the last survey grow stale, which is a blocker too."""
        began = time.monotonic()
        try:
            findings, failure = self._inspect(), None
        except Exception as error:
            findings, failure = [], f"{type(error).__name__}: {error}"
        fix = "put back what is missing, or install the release again and restart the supervisor"
        finished = Finding("host_check_failed", EVERY_MODE, "every check of the host can run", failure, fix)
        survey = Survey(began, (*findings, finished), self._bwrap, self._adr.check(), self._amendment.check())
        if not self._parts.readiness.trial and self._may_try(survey):
            self._try()  # so that the host is never ready before its first trial
        self._parts.readiness.publish(survey)

    def try_if_needed(self) -> None:
        if self._parts.readiness.needs_trial and self._may_try(self._parts.readiness.survey):
            self._try()

    def _try(self) -> None:
        parts = self._parts
        parts.readiness.needs_trial = False
        failure = self.trial(parts.current.catalog)
        parts.readiness.needs_trial |= failure is not None
        # A full disk is a blocker of its own, and this one would keep runs from being closed.
        if not (failure and linux.disk_is_full(parts.root.path)):
            parts.readiness.trial = tuple(kernel.explain_launch(failure))

    def trial(self, catalog: Catalog) -> str | None:
        """Takes a sandbox as far as the gate, and never opens it. Returns what went wrong."""
        if (checked := self._bwrap) is None:
            return "bwrap cannot be used"
        box = launch(self._parts, catalog, catalog.default_profile, checked, Control())
        try:
            if isinstance(box, LaunchFailed):
                return str(box.error)
            apply_limits(self._parts, box, Caps(catalog.default_limits, catalog.manifest.workspace))
        except (Ending, OSError, ValueError) as error:
            return str(error)
        finally:
            self._cleanups.discard(box.resources)
        return None

    def can_launch(self) -> bool:
        """As far as the last trial showed."""
        readiness = self._parts.readiness
        return self._may_try(readiness.survey) and not blocking(readiness.trial, self._parts.config.mode)

    def vet(self, checked: CheckedManifest) -> None:
        """Refuses a new manifest that would make a blocker of its own."""
        config, readiness = self._parts.config, self._parts.readiness
        standing = {finding.name for finding in readiness.blockers(self._parts.current.catalog.loaded)}
        findings = [*primitives(config, checked.bound_paths), *readiness.findings(checked.loaded)]
        for finding in blocking(findings, config.mode):
            if finding.name not in standing:
                raise refuse("", str(finding), checked.loaded.source)

    def _may_try(self, survey: Survey) -> bool:
        """Production is tried before its cosign, so that the cosign is then the only thing missing."""
        blockers = blocking(survey.findings, self._parts.config.mode)
        return all(finding.modes == PRODUCTION for finding in blockers)

    def _inspect(self) -> list[Finding]:
        parts, abandoned = self._parts, self._cleanups.abandoned
        if not (self._bwrap and self._bwrap.binary.unchanged()):
            self._bwrap, self._bwrap_findings = bwrap.inspect(parts.config, parts.launcher)
            parts.readiness.needs_trial = True
        parts.compute.prepare()
        changed = [name for name, binary in parts.natives.items() if not binary.unchanged()]
        touched = [digest for digest, image in parts.current.catalog.checked.images.items() if not image.is_intact()]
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
                "image_changed",
                EVERY_MODE,
                "the manifest's images are the ones that were hashed",
                f"{', '.join(touched)} changed" if touched else None,
                "find out what changed it, run hw-supervisor runtime verify, and reload the supervisor",
            ),
            Finding(
                "cleanup_abandoned",
                EVERY_MODE,
                "every failed cleanup succeeded within its TTL",
                f"{abandoned} did not" if abandoned else None,
                "remove the cause that the supervisor's log names, then restart the supervisor, which sweeps",
            ),
            *primitives(parts.config, parts.current.catalog.checked.bound_paths),
        ]
