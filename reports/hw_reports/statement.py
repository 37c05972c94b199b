"""The signed report: an in-toto statement in a DSSE envelope."""

import json
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field

from hw_reports import verdict
from hw_reports.evidence import Evidence
from hw_reports.required import Required
from hw_spec.dsse import Envelope, NotAuthentic, PublicKey, SigningKey, decode_base64
from hw_spec.errors import refuse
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

    def follows_from_its_evidence(self) -> bool:
        """Holds for what any release has made. Its blockers may differ from today's, as what is required changes."""
        said, evidence = self.predicate, self.predicate.evidence
        return (
            (self.subject, said.scope) == (_subjects(evidence), _scope(evidence))
            and (said.verdict == "GO") == (not said.blockers)
            and verdict.named_by_every_release(evidence) <= set(said.blockers)
        )

    def sign(self, key: SigningKey) -> bytes:
        return json.dumps(key.sign_to_wire(PAYLOAD_TYPE, self.to_json()), indent=2).encode() + b"\n"

    @classmethod
    def open(cls, path: Path, trusted_keys: list[str]) -> Self:
        """Raises InputError unless it is authentic, and says what its own evidence says.

        With no trusted key, it opens only a report that admits to a one-off key, and such a report is never GO.
        """
        envelope = Envelope.from_json(read_file(path, MAX_BYTES), str(path))
        if not trusted_keys:
            claimed = cls._claimed(envelope, str(path))
            if not claimed.evidence.signed_with_one_off_key:
                message = "is signed with a key that you have not named, as check does with --trusted-key"
                raise refuse("", message, str(path))
            trusted_keys = [claimed.signed_by]
        return cls._verified(envelope, trusted_keys, str(path))

    @classmethod
    def open_from_anyone(cls, path: Path) -> Self:
        """Opens a report with the key that it names itself. Anyone could have made it, so it must decide nothing."""
        envelope = Envelope.from_json(read_file(path, MAX_BYTES), str(path))
        return cls._verified(envelope, [cls._claimed(envelope, str(path)).signed_by], str(path))

    @classmethod
    def _verified(cls, envelope: Envelope, keys: list[str], source: str) -> Self:
        try:
            statement = cls.from_json(envelope.open(PAYLOAD_TYPE, keys), source)
            envelope.open(PAYLOAD_TYPE, [statement.predicate.signed_by])
        except NotAuthentic as error:
            raise refuse("", f"is not authentic: {error}", source) from None
        if not statement.follows_from_its_evidence():
            message = "its verdict or its subjects do not follow from its evidence; it was tampered with"
            raise refuse("", message, source)
        return statement

    @classmethod
    def _claimed(cls, envelope: Envelope, source: str) -> Predicate:
        try:
            payload = decode_base64(envelope.payload)
        except ValueError:
            raise refuse("", "is not authentic: its payload is not base64", source) from None
        return cls.from_json(payload, source).predicate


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
