"""The latest answers of the host checks. They age, so a checker that hangs closes the host."""

import math
import threading
import time
from dataclasses import dataclass

from hw_spec.manifest import LoadedManifest
from hw_spec.reasons import Reason
from hw_spec.result import Mode
from hw_supervisor.host.approval import Cosigned, check_shipped
from hw_supervisor.host.bwrap import Bwrap
from hw_supervisor.host.reserve import DISK_FULL
from hw_supervisor.policy.endings import Ending
from hw_supervisor.policy.findings import EVERY_MODE, Finding, blocking

_STALE_SECONDS = 10
#: After the whole daemon has been stopped, a new answer is only moments away.
_REFRESH_SECONDS = 3


@dataclass(frozen=True)
class Survey:
    """One pass over the host checks."""

    #: When it began, by time.monotonic.
    began: float
    findings: tuple[Finding, ...]
    bwrap: Bwrap | None
    adr: Cosigned
    amendment: Cosigned

    def is_fresh(self) -> bool:
        return time.monotonic() - self.began <= _STALE_SECONDS


_UNCHECKED = Cosigned(Finding("host_check_failed", EVERY_MODE, "the host is checked", "it has not been", "wait"), None)
_NOT_YET = Survey(-math.inf, (), None, _UNCHECKED, _UNCHECKED)


@dataclass(frozen=True)
class Clearance:
    """The host was fit to serve. The hashes are those of the cosigned documents, and are None outside production."""

    bwrap: Bwrap
    adr_hash: str | None
    amendment_hash: str | None


class Readiness:
    def __init__(self, mode: Mode) -> None:
        self._mode = mode
        self._published = threading.Condition()
        self.survey = _NOT_YET
        #: What the last trial sandbox showed.
        self.trial: tuple[Finding, ...] = ()
        #: Set after a failed launch and when bwrap changes, and cleared by a trial that succeeds.
        self.needs_trial = True

    def publish(self, survey: Survey) -> None:
        with self._published:
            self.survey = survey
            self._published.notify_all()

    def findings(self, manifest: LoadedManifest) -> list[Finding]:
        return self._findings(self.survey, manifest)

    def blockers(self, manifest: LoadedManifest) -> list[Finding]:
        return blocking(self.findings(manifest), self._mode)

    def require(self, manifest: LoadedManifest) -> Clearance:
        """Raises the Ending for a host that is blocked. A full disk is left to admission, which lets runs close."""
        with self._published:
            self._published.wait_for(lambda: self.survey.is_fresh(), _REFRESH_SECONDS)
            survey = self.survey
        blockers = [each for each in blocking(self._findings(survey, manifest), self._mode) if each.name != DISK_FULL]
        if blockers or survey.bwrap is None:
            advice = "".join(f"\n  {finding}" for finding in blockers)
            raise Ending(Reason.HOST_NOT_READY, f"This host cannot run sandboxes in {self._mode} mode:{advice}")
        if self._mode != "production":
            return Clearance(survey.bwrap, None, None)
        return Clearance(survey.bwrap, survey.adr.hash, survey.amendment.hash if manifest.needs_amendment else None)

    def _findings(self, survey: Survey, manifest: LoadedManifest) -> list[Finding]:
        age = Finding(
            "host_check_stale",
            EVERY_MODE,
            "the host checks are recent",
            None if survey.is_fresh() else f"none has finished for {_STALE_SECONDS} s",
            "look for a disk or a mount that hangs, and restart the supervisor if it does not recover",
        )
        amendment = [survey.amendment.finding] if manifest.needs_amendment else []
        shipped = check_shipped(survey.adr, survey.amendment if manifest.needs_amendment else None)
        return [*survey.findings, age, shipped, survey.adr.finding, *amendment, *self.trial]
