"""Whether ADR-022, or its amendment, is cosigned."""

import time
from dataclasses import dataclass

from hw_spec import adr, cosign
from hw_spec.config import SupervisorConfig
from hw_supervisor.policy.findings import PRODUCTION, Finding

#: A key in allowed_signers can expire while no file changes.
_RECHECK_SECONDS = 60
#: And ssh-keygen can fail for a passing reason, such as a lack of memory.
_RETRY_SECONDS = 5


@dataclass(frozen=True)
class Cosigned:
    finding: Finding
    #: The digest of the document, while it is cosigned.
    hash: str | None
    #: Its digest whether or not it is cosigned. None if it could not be read.
    read_hash: str | None = None


class Approval:
    """Watches the signatures of one document."""

    def __init__(self, places: cosign.Places, blocker: str, requirement: str, remedy: str) -> None:
        self._places = places
        self._blocker, self._requirement, self._remedy = blocker, requirement, remedy
        self._papers: cosign.Papers | None = None
        self._recheck_at = 0.0
        self._last = self._answer("it has not been checked", None)

    @classmethod
    def of_adr(cls, config: SupervisorConfig) -> "Approval":
        return cls(cosign.Places.of(config), cosign.BLOCKER, "ADR-022 is cosigned", cosign.REMEDY)

    @classmethod
    def of_amendment(cls, config: SupervisorConfig) -> "Approval":
        requirement = "the amendment to ADR-022, which this manifest needs, is cosigned"
        return cls(cosign.Places.of_amendment(config), cosign.AMENDMENT_BLOCKER, requirement, cosign.AMENDMENT_REMEDY)

    def check(self) -> Cosigned:
        """Called every second, from one thread. Any error means "not cosigned"."""
        try:
            papers = cosign.Papers.read(self._places)
            if papers != self._papers or time.monotonic() >= self._recheck_at:
                status = cosign.check(papers)
                self._papers = papers
                self._last = self._answer(status.cause, status.adr_hash)
                self._recheck_at = time.monotonic() + (_RECHECK_SECONDS if status.cosigned else _RETRY_SECONDS)
        except Exception as error:
            self._papers, self._last = None, self._answer(f"the check failed: {error!r}", None)
        return self._last

    def _answer(self, problem: str | None, digest: str | None) -> Cosigned:
        finding = Finding(self._blocker, PRODUCTION, self._requirement, problem, self._remedy)
        return Cosigned(finding, None if problem else digest, digest)


def check_shipped(decision: Cosigned, amendment: Cosigned | None) -> Finding:
    """Anyone can write a document and sign it, so only a cosign of the shipped ones counts."""
    problem = adr.why_not_shipped(decision.read_hash, amendment.read_hash if amendment else None)
    requirement = "the ADR is the one that this release ships"
    return Finding(cosign.NOT_SHIPPED_BLOCKER, PRODUCTION, requirement, problem, cosign.NOT_SHIPPED_REMEDY)
