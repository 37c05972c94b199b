"""The signed report: an in-toto statement in a DSSE envelope."""

import json
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field

from hw_reports import verdict
from hw_reports.evidence import Evidence
from hw_reports.required import Required, known_requirements
from hw_spec.dsse import Envelope, NotAuthentic, PublicKey, SigningKey, decode_base64
from hw_spec.errors import InputError, refuse
from hw_spec.wire import Version1, WireModel, read_file

PAYLOAD_TYPE = "application/vnd.in-toto+json"
MAX_BYTES = 32 << 20


class Subject(WireModel):
    name: str
    digest: dict[Literal["sha256"], str]


class Predicate(WireModel):
    report_version: Version1
    verdict: verdict.Verdict
    blockers: list[str]
    scope: str
    signed_by: PublicKey
    evidence: Evidence


class Statement(WireModel):
    kind: Annotated[Literal["https://in-toto.io/Statement/v1"], Field(alias="_type")]
    subject: list[Subject]
    predicate_type: Literal["urn:humanwork:sandbox:cutover:v1"]
    predicate: Predicate

    @classmethod
    def of(cls, evidence: Evidence, signed_by: str, requirements: Required | None = None) -> Self:
        """The whole statement follows from the arguments, so a reader can make it again and compare."""
        found = verdict.blockers(evidence, evidence.origin.at, requirements)
        predicate = Predicate(
            report_version=1,
            verdict=verdict.verdict(found),
            blockers=[blocker.name for blocker in found],
            scope=_scope(evidence),
            signed_by=signed_by,
            evidence=evidence,
        )
        return cls(
            kind="https://in-toto.io/Statement/v1",
            subject=_subjects(evidence),
            predicate_type="urn:humanwork:sandbox:cutover:v1",
            predicate=predicate,
        )

    def requirements(self) -> Required | None:
        """The newest requirements under which its verdict and subjects follow from its evidence, if there are any."""
        for requirements in known_requirements():
            if self == self.of(self.predicate.evidence, self.predicate.signed_by, requirements):
                return requirements
        return None

    def sign(self, key: SigningKey) -> bytes:
        return json.dumps(key.sign_to_wire(PAYLOAD_TYPE, self.to_json()), indent=2).encode() + b"\n"

    @classmethod
    def open(cls, path: Path, trusted_keys: list[str]) -> Self:
        """Raises InputError unless it is authentic, and says what its own evidence says.

        With no trusted key, it opens only a report that admits to a one-off key, and such a report is never GO.
        """
        source = str(path)
        envelope = Envelope.from_json(read_file(path, MAX_BYTES), source)
        try:
            payload = envelope.open(PAYLOAD_TYPE, trusted_keys or [cls._one_off_key(envelope, source)])
            statement = cls.from_json(payload, source)
            envelope.open(PAYLOAD_TYPE, [statement.predicate.signed_by])
        except NotAuthentic as error:
            raise refuse("", f"is not authentic: {error}", source) from None
        if statement.requirements() is None:
            advice = "it was tampered with, or a later release with other requirements made it"
            raise refuse("", f"its verdict or its subjects do not follow from its evidence; {advice}", source)
        return statement

    @classmethod
    def _one_off_key(cls, envelope: Envelope, source: str) -> str:
        try:
            claimed = cls.from_json(decode_base64(envelope.payload), source).predicate
        except InputError:
            raise
        except ValueError:
            raise NotAuthentic("its payload is not base64") from None
        if not claimed.evidence.signed_with_one_off_key:
            raise refuse("", "is signed with a key that you have not named, as check does with --trusted-key", source)
        return claimed.signed_by


def _subjects(evidence: Evidence) -> list[Subject]:
    hashes = evidence.doctor.hashes
    named: dict[str, str | None] = {} if isinstance(evidence.wheel, str) else {evidence.wheel.name: evidence.wheel.hash}
    named |= {f"bin/{name}": value for name, value in hashes.native_programs.items()}
    named |= {"manifest.toml": hashes.operation_manifest_hash, "seccomp.bpf": hashes.seccomp_profile_hash}
    return [
        Subject(name=name, digest={"sha256": value.removeprefix("sha256:")}) for name, value in named.items() if value
    ]


def _scope(evidence: Evidence) -> str:
    if evidence.origin.host.lab:
        return "This is a lab run. It can qualify the build, and it qualifies no other host."
    return f"This report is about this build and manifest on {evidence.origin.host.name}, and qualifies no other host."
