"""What whoever checks a report demands of it, beyond GO: the host, wheel, signers and probes that they mean."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from hw_reports import team
from hw_reports.evidence import Evidence, RequiredProbe
from hw_spec import team_probes
from hw_spec.adr import SIGNER
from hw_spec.errors import refuse
from hw_spec.text import quoted

_DIGEST = re.compile(r"(?:sha256:)?([0-9a-f]{64})")
_SIGNER = re.compile(rf"(?:({SIGNER})=)?(SHA256:[A-Za-z0-9+/]{{43}})")


class Signer(NamedTuple):
    #: None if the key may have signed under any of the document's names.
    name: str | None
    fingerprint: str

    def covers(self, signed: "Signer") -> bool:
        return self.fingerprint == signed.fingerprint and self.name in (None, signed.name)


@dataclass(frozen=True)
class Demands:
    #: A name, or an id.
    host: str | None
    wheel_hash: str | None
    signers: tuple[Signer, ...]
    probes: dict[str, RequiredProbe]

    @classmethod
    def parse(cls, host: str | None, wheel_digest: str | None, signers: list[str], probes: list[str]) -> Self:
        """An empty value is refused, and never taken for no demand: it is what a pipeline's unset variable gives."""
        if host is not None and not host.strip():
            raise refuse("--host", "is empty; give the host's name, as uname -n prints it, or its id")
        return cls(
            host and host.strip(),
            None if wheel_digest is None else _parse_digest(wheel_digest),
            tuple(map(_parse_signer, signers)),
            team.required_by(team_probes.load(map(team_probes.folder_of, probes))),
        )

    def unmet(self, evidence: Evidence) -> Iterator[tuple[str, str]]:
        """Each demand that the evidence does not meet, as a blocker's name and a cause."""
        host = evidence.origin.host
        # A host chooses its own name, so a name must not pass for an id.
        if self.host and self.host != (host.id if self.host.startswith("sha256:") else host.name):
            yield "host_not_expected", f"the report is of {host.name} ({host.id}), and you demand {self.host}"
        wheel_hash = "unknown" if isinstance(evidence.wheel, str) else evidence.wheel.hash
        if self.wheel_hash and self.wheel_hash != wheel_hash:
            yield "wheel_not_expected", f"the report's wheel is {wheel_hash}, and you demand {self.wheel_hash}"
        yield from team.not_required(evidence, self.probes)
        if self.signers:
            yield from (("signer_not_expected", cause) for cause in self._other_signers(evidence))

    def _other_signers(self, evidence: Evidence) -> Iterator[str]:
        documents = filter(None, (evidence.cosign, evidence.amendment))
        signed = [Signer(name, key) for document in documents for name, key in document.signers.items() if key]
        for each in signed:
            if not any(demanded.covers(each) for demanded in self.signers):
                yield f"{each.name} signed with {each.fingerprint}, which no --signer gives for that name"
        for demanded in self.signers:
            if not any(map(demanded.covers, signed)):
                yield f"you demand {demanded.fingerprint}, and {demanded.name or 'a signer'} did not sign with it"


def _parse_digest(given: str) -> str:
    if not (match := _DIGEST.fullmatch(given.strip().lower())):
        raise refuse("--wheel-digest", f"{quoted(given)} is no SHA-256; give the 64 hex digits that sha256sum prints")
    return f"sha256:{match[1]}"


def _parse_signer(given: str) -> Signer:
    if not (match := _SIGNER.fullmatch(given.strip())):
        fix = "give SHA256:... as ssh-keygen -l -f KEY.pub prints it, or NAME=SHA256:..."
        raise refuse("--signer", f"{quoted(given)} is no fingerprint; {fix}")
    return Signer(match[1], match[2])
