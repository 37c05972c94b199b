"""Whether ADR-022 is cosigned, as the supervisor sees it."""

import time

from hw_spec import cosign
from hw_spec.config import SupervisorConfig
from hw_supervisor.host.findings import PRODUCTION, Finding

#: A key in allowed_signers can expire while no file changes.
_RECHECK_SECONDS = 60
#: And ssh-keygen can fail for a passing reason, such as a lack of memory.
_RETRY_SECONDS = 5


class Approval:
    def __init__(self, config: SupervisorConfig) -> None:
        self._places = cosign.Places.of(config)
        self._papers: cosign.Papers | None = None
        self._recheck_at = 0.0
        self._problem: str | None = "it has not been checked"
        #: The digest of the ADR, while it is cosigned.
        self.adr_hash: str | None = None

    def look(self) -> Finding:
        """Called every second, from one thread. It never raises, which would leave the last answer standing."""
        try:
            papers = cosign.Papers.read(self._places)
            if papers != self._papers or time.monotonic() >= self._recheck_at:
                status = cosign.check(papers)
                self._papers, self._problem = papers, status.cause
                self.adr_hash = status.adr_hash if status.cosigned else None
                self._recheck_at = time.monotonic() + (_RECHECK_SECONDS if status.cosigned else _RETRY_SECONDS)
        except Exception as error:
            self._papers, self._problem, self.adr_hash = None, f"the check failed: {error!r}", None
        return Finding("adr_cosign_pending", PRODUCTION, "ADR-022 is cosigned", self._problem, cosign.REMEDY)
